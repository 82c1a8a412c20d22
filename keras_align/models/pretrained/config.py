"""Typed access to a checkpoint's JSON settings."""

from collections.abc import Mapping
from typing import Any, TypeVar

from keras_align.errors import UserError

Value = TypeVar("Value")

# transformers' name of each activation, and its name in `FeedForward`.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Config:
    """The settings in one file. A setting that is `null` counts as absent.

    Args:
        values: The parsed JSON object.
        file_name: Names the file in error messages.
    """

    def __init__(self, values: Mapping[str, Any], file_name: str) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.file_name = file_name

    def get(self, name: str, default: Value) -> Value:
        """Returns the setting `name`, which must have the type of `default`. An integer counts as a float."""
        value = self.values.get(name, default)
        if isinstance(default, float) and type(value) is int:
            value = float(value)
        if type(value) is not type(default):
            raise UserError(
                f"`{name}` in {self.file_name} must be of type {type(default).__name__}. Received: {name}={value!r}"
            )
        return value

    def require_default(self, name: str, default: Any) -> None:
        """Raises `UserError` if the setting `name` differs from `default`, its only supported value."""
        if self.values.get(name, default) != default:
            raise UserError(
                f"Only {name}={default!r} is supported in {self.file_name}. Received: {name}={self.values[name]!r}"
            )

    def convert_activation(self, name: str, activation: str) -> str:
        """Returns the `FeedForward` name of `activation`, which comes from the setting `name`."""
        if activation not in _ACTIVATIONS:
            raise UserError(
                f"The activation in `{name}` of {self.file_name} must be one of {', '.join(_ACTIVATIONS)}. "
                f"Received: {activation!r}"
            )
        return _ACTIVATIONS[activation]
