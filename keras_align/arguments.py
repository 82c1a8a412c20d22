"""Argument validation. It does not import Keras, so every part of the package can use it."""

from collections.abc import Collection

from keras_align.errors import UserError


def require_positive(**arguments: int | None) -> None:
    """Raises `UserError` for a size below 1. `None` stands for a size that is derived later."""
    for name, value in arguments.items():
        if value is not None:
            require_range(name, value, minimum=1)


def require_range(
    name: str,
    value: float,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> None:
    """Raises `UserError` unless `value` is within every given bound. NaN is within none.

    Args:
        name: The argument's name, for the message.
        value: The argument's value.
        minimum: Inclusive lower bound.
        maximum: Inclusive upper bound.
        above: Exclusive lower bound.
        below: Exclusive upper bound.
    """
    conditions = {}
    if minimum is not None:
        conditions[f"at least {minimum}"] = value >= minimum
    if above is not None:
        conditions[f"above {above}"] = value > above
    if maximum is not None:
        conditions[f"at most {maximum}"] = value <= maximum
    if below is not None:
        conditions[f"below {below}"] = value < below
    if not all(conditions.values()):
        raise UserError(f"`{name}` must be {' and '.join(conditions)}. Received: {name}={value}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raises `UserError` unless `value` is one of `choices`."""
    if value not in tuple(choices):
        raise UserError(f"`{name}` must be one of {', '.join(map(str, choices))}. Received: {name}={value!r}")
