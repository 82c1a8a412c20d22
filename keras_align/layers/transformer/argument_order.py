"""Detects size arguments in KerasHub's order, which is the reverse of this library's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from keras_align.errors import UserError

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def reject_swapped_sizes(constructor: Constructor) -> Constructor:
    """Decorates a constructor whose first two arguments are a head count and `intermediate_dim`.

    Only positional arguments are checked. Keywords are unambiguous, so saved configs load whatever their sizes.
    """
    signature = inspect.signature(constructor)
    count_name = list(signature.parameters)[1]

    @functools.wraps(constructor)
    def checked_constructor(self: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) >= 2 and args[0] > args[1] > 0:
            raise UserError(
                f"The argument order of `{type(self).__name__}` is ({count_name}, intermediate_dim), the reverse of "
                "KerasHub's. Swap the arguments, or pass them by keyword if these sizes are intended. "
                f"Received: {count_name}={args[0]}, intermediate_dim={args[1]}"
            )
        constructor(self, *args, **kwargs)

    vars(checked_constructor).update(__signature__=signature)  # Keras reads it without following `__wrapped__`.
    return cast(Constructor, checked_constructor)
