"""Shape patterns of call arguments, and their validation. `Layer` documents the syntax."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from keras import tree

from keras_align.errors import UserError
from keras_align.types import Shape

Axes = tuple[str, ...]

ANY_AXES = "..."
BATCH_AXIS = "B"
_BROADCASTABLE_SUFFIX = "?"


class ShapePattern(NamedTuple):
    """The accepted shapes of one call argument."""

    alternatives: tuple[Axes, ...]  # empty for a mask that has the leading axes of its input
    dtype: str | None  # for shape inference; `None` is the layer's compute dtype

    @classmethod
    def parse(cls, text: str) -> "ShapePattern":
        """Parses a pattern such as `"B T D | B D"` or `"B T: int32"`."""
        shapes, _, dtype = text.partition(":")
        alternatives = tuple(tuple(shape.split()) for shape in shapes.split("|"))
        return cls(alternatives, dtype.strip() or None)


def is_mask_name(name: str) -> bool:
    """Returns whether the call argument `name` is a mask."""
    return name == "mask" or name.endswith("_mask")


def get_first_tensor(value: Any) -> Any:
    """Returns `value`, or its first leaf if it is nested, as a memory with initial states is."""
    if value is None or hasattr(value, "shape"):
        return value
    return next(iter(tree.flatten(value)), None)


def get_batch_shape(value: Any) -> Shape:
    """Returns the static size of axis 0 as a tuple, which is empty if `value` is not a tensor with such an axis."""
    return () if not hasattr(value, "shape") or _has_unknown_rank(value) else tuple(value.shape)[:1]


def match_shapes(
    patterns: Mapping[str, ShapePattern], arguments: Mapping[str, Any], broadcast_batch: bool = False
) -> dict[str, Axes]:
    """Validates the static shapes of `arguments`.

    Args:
        patterns: The pattern of each argument. Masks follow the inputs that they belong to.
        arguments: The call arguments by name. `None` values are skipped.
        broadcast_batch: Whether a batch size of 1 matches any other.

    Returns:
        The axis names of each argument that was validated.

    Raises:
        UserError: A rank matches no alternative, or two axes of the same name differ in size.
    """
    matched_axes: dict[str, Axes] = {}
    known_sizes: dict[str, tuple[int, str]] = {}
    for name, pattern in patterns.items():
        tensor = get_first_tensor(arguments.get(name))
        if not hasattr(tensor, "shape") or _has_unknown_rank(tensor):
            continue
        shape = tuple(tensor.shape)
        alternatives = pattern.alternatives
        if not alternatives:
            input_name = name.removesuffix("_mask")
            if input_name not in matched_axes:
                continue
            alternatives = (matched_axes[input_name][:-1],)
        axes = _select_axes(name, shape, alternatives)
        _bind_sizes(name, shape, axes, known_sizes, broadcast_batch)
        matched_axes[name] = axes
    return matched_axes


def require_shapes(**arguments: tuple[Any, str]) -> None:
    """Validates `name=(tensor, pattern)` pairs, for patterns that depend on a layer's configuration or inputs."""
    patterns = {name: ShapePattern.parse(text) for name, (_, text) in arguments.items()}
    match_shapes(patterns, {name: tensor for name, (tensor, _) in arguments.items()})


def _has_unknown_rank(tensor: Any) -> bool:
    return getattr(tensor.shape, "rank", 0) is None


def _select_axes(name: str, shape: Shape, alternatives: tuple[Axes, ...]) -> Axes:
    for axes in alternatives:
        if axes[:1] == (ANY_AXES,) and len(shape) >= len(axes) - 1:
            leading_count = len(shape) - len(axes) + 1
            return (*(f"axis{index}" for index in range(leading_count)), *axes[1:])
        if len(axes) == len(shape):
            return axes
    expected = " or ".join(map(_format_axes, alternatives))
    raise UserError(f"`{name}` must have shape {expected}. Received: {name}.shape={shape}")


def _bind_sizes(
    name: str, shape: Shape, axes: Axes, known_sizes: dict[str, tuple[int, str]], broadcast_batch: bool
) -> None:
    for axis, size in zip(axes, shape, strict=True):
        is_broadcastable = axis.endswith(_BROADCASTABLE_SUFFIX) or (broadcast_batch and axis == BATCH_AXIS)
        if not isinstance(size, int) or (size == 1 and is_broadcastable):
            continue
        axis_name = axis.removesuffix(_BROADCASTABLE_SUFFIX)
        if axis_name.isdigit():
            expected_size = int(axis_name)
            condition = ""
        else:
            expected_size, source_name = known_sizes.setdefault(axis_name, (size, name))
            condition = f" with {axis_name}={expected_size}, as in `{source_name}`"
        if size != expected_size:
            raise UserError(f"`{name}` must have shape {_format_axes(axes)}{condition}. Received: {name}.shape={shape}")


def _format_axes(axes: Axes) -> str:
    return f"({', '.join(axes).replace(_BROADCASTABLE_SUFFIX, ' or 1')})"
