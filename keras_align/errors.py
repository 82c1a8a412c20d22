"""The exceptions that callers can act on."""

from keras_align.runtime.errors import InvalidItemsError, UserError

__all__ = ["ExportError", "InvalidItemsError", "UserError"]


class ExportError(UserError):
    """A model could not be converted, or its export does not match Keras."""
