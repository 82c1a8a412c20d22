"""The `declare_inputs` decorator, which validates and sanitizes the arguments of a layer's `call`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_align.backend.trace_mode import Function, TraceMode, is_mode_active, trace_mode_scope
from keras_align.layers.input_shapes import (
    BATCH_AXIS,
    Axes,
    ShapePattern,
    get_batch_shape,
    get_first_tensor,
    is_mask_name,
    match_shapes,
)
from keras_align.ops.masking import expand_mask, merge_masks, sanitize_padding, zero_padding
from keras_align.types import Nest, Tensor

_DERIVED_MASK_PATTERN = ShapePattern(alternatives=(), dtype="bool")
_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class InputDeclaration:
    """The shape patterns of one `call` method.

    Args:
        call: The undecorated method.
        pattern_texts: The pattern of each tensor argument.
    """

    def __init__(self, call: Callable[..., Any], pattern_texts: dict[str, str]) -> None:
        self.parameter_names = list(inspect.signature(call).parameters)[1:]
        unknown_names = pattern_texts.keys() - {*self.parameter_names, "mask"}
        if unknown_names:
            raise TypeError(f"`{call.__qualname__}` has no parameters named {sorted(unknown_names)}.")
        self.first_name = self.parameter_names[0]
        self.first_mask_name = f"{self.first_name}_mask"
        self.patterns = {name: ShapePattern.parse(text) for name, text in pattern_texts.items()}
        for name in pattern_texts:
            if f"{name}_mask" in self.parameter_names or name == self.first_name:
                self.patterns.setdefault(f"{name}_mask", _DERIVED_MASK_PATTERN)
        first_axes = {name: self._get_first_axes(name) for name in self.patterns}
        self._batched_names = [name for name, axes in first_axes.items() if axes <= {BATCH_AXIS, f"{BATCH_AXIS}?"}]
        # `call` itself broadcasts an argument whose first axis is `B?`.
        self._broadcast_names = [name for name, axes in first_axes.items() if axes == {BATCH_AXIS}]

    def resolve_first_mask(self, arguments: dict[str, Any]) -> None:
        """Moves `arguments["mask"]` to the first input's named mask, unless that is set."""
        mask = get_first_tensor(arguments.pop("mask", None))
        if mask is None or arguments.get(self.first_mask_name) is not None:
            return
        # `TimeDistributed` passes a mask with fewer axes if whole sequences are masked.
        first_input = get_first_tensor(arguments[self.first_name])
        mask_rank = len(first_input.shape) - 1
        mask_pattern = self.patterns.get(self.first_mask_name)
        if mask_pattern is _DERIVED_MASK_PATTERN and 0 < len(mask.shape) < mask_rank:
            prefix_axes = tuple(f"axis{index}" for index in range(len(mask.shape)))
            input_axes = tuple(f"axis{index}" for index in range(mask_rank + 1))
            patterns = {self.first_name: ShapePattern((input_axes,), None), "mask": ShapePattern((prefix_axes,), None)}
            match_shapes(patterns, {self.first_name: first_input, "mask": mask})
            mask = ops.broadcast_to(expand_mask(mask, mask_rank), ops.shape(first_input)[:-1])
        arguments[self.first_mask_name] = mask

    def broadcast_batch_axis(self, arguments: dict[str, Any]) -> None:
        """Broadcasts each argument of the static batch size 1 to the batch size of the others."""
        tensors = {name: get_first_tensor(arguments.get(name)) for name in self._batched_names}
        shared_names = [name for name in self._broadcast_names if get_batch_shape(tensors[name]) == (1,)]
        batched_tensors = [tensor for tensor in tensors.values() if get_batch_shape(tensor) not in ((), (1,))]
        if not shared_names or not batched_tensors:
            return
        match_shapes(self.patterns, arguments, broadcast_batch=True)  # so that an error names the original shapes
        batch_size = ops.shape(ops.convert_to_tensor(batched_tensors[0]))[0]

        def broadcast_tensor(tensor: Tensor) -> Tensor:
            if get_batch_shape(tensor) != (1,):
                return tensor
            return ops.take(tensor, ops.zeros((batch_size,), "int32"), axis=0)

        for name in shared_names:
            arguments[name] = tree.map_structure(broadcast_tensor, arguments[name])

    def sanitize_inputs(self, arguments: dict[str, Any], matched_axes: dict[str, Axes]) -> bool:
        """Sanitizes each float input under the masks of its leading axes. Returns whether any mask applied."""
        padding_mask_names = {f"{name}_mask" for name in self.patterns}
        padding_masks = {name: axes for name, axes in matched_axes.items() if name in padding_mask_names}
        is_sanitized = False
        for name, axes in matched_axes.items():
            if is_mask_name(name) or not keras.backend.is_float_dtype(get_first_tensor(arguments[name]).dtype):
                continue
            # A mask over the batch axis alone applies only to its own input.
            masks = [
                expand_mask(get_first_tensor(arguments[mask_name]), len(axes))
                for mask_name, mask_axes in padding_masks.items()
                if axes[: len(mask_axes)] == mask_axes and (len(mask_axes) > 1 or mask_name == f"{name}_mask")
            ]
            if masks:
                sanitize = sanitize_padding if name == self.first_name else zero_padding
                arguments[name] = _map_first_tensor(sanitize, arguments[name], merge_masks(*masks))
                is_sanitized = True
        return is_sanitized

    def _get_first_axes(self, name: str) -> set[str]:
        alternatives = self.patterns[name].alternatives or self.patterns[name.removesuffix("_mask")].alternatives
        return {axes[0] if axes else "" for axes in alternatives}


def declare_inputs(**pattern_texts: str) -> Callable[[Function], Function]:
    """Decorates a layer's `call` with shape validation, mask resolution and sanitizing; see `Layer`.

    Args:
        **pattern_texts: The shape pattern of each tensor argument, such as `memory="B S Dm"`.

    Returns:
        The decorator. The decorated method also accepts Keras's `mask` argument.
    """

    def decorate(call: Any) -> Any:
        declaration = InputDeclaration(call, pattern_texts)
        signature = inspect.signature(call)
        if "mask" not in signature.parameters:
            mask_parameter = inspect.Parameter("mask", inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters = sorted([*signature.parameters.values(), mask_parameter], key=lambda item: item.kind)
            signature = signature.replace(parameters=parameters)

        @functools.wraps(call)
        def checked_call(self: Any, *args: Any, **kwargs: Any) -> Nest:
            arguments = dict(zip(declaration.parameter_names, args, strict=False), **kwargs)
            declaration.resolve_first_mask(arguments)
            declaration.broadcast_batch_axis(arguments)
            matched_axes = match_shapes(declaration.patterns, arguments)
            is_sanitized = not is_mode_active(TraceMode.SANITIZED) and declaration.sanitize_inputs(
                arguments, matched_axes
            )
            if "mask" in declaration.parameter_names:
                arguments["mask"] = arguments.get(declaration.first_mask_name)
            if declaration.first_mask_name not in declaration.parameter_names:
                arguments.pop(declaration.first_mask_name, None)
            if not is_sanitized:
                return call(self, **arguments)
            with trace_mode_scope(TraceMode.SANITIZED):
                return call(self, **arguments)

        vars(checked_call).update(__signature__=signature, input_declaration=declaration)
        return checked_call

    return decorate


def has_only_named_mask(call: Callable[..., Any]) -> bool:
    """Returns whether `call` has a `<name>_mask` parameter for its first input, but cannot receive `mask`."""
    parameters = list(inspect.signature(call).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    are_all_named = all(parameter.kind in _NAMED_KINDS for parameter in parameters)
    return bool(names) and are_all_named and f"{names[0]}_mask" in names and "mask" not in names


def synchronize_masks(signature: inspect.Signature, arguments: dict[str, Any], positional_count: int) -> dict[str, Any]:
    """Returns the keyword argument that makes `mask` and the first input's `<name>_mask` equal, if one is explicit.

    Keras propagates only `mask`, and would fill the other argument with the implicit mask.

    Args:
        signature: The signature of `call`, including `self`.
        arguments: The call arguments by name.
        positional_count: How many of them were passed positionally.
    """
    parameters = list(signature.parameters.values())[1:]
    first_name = parameters[0].name
    mask_name = f"{first_name}_mask"
    keyword_names = [parameter.name for parameter in parameters[positional_count:]]
    if arguments.get(mask_name) is not None:
        accepts_mask = "mask" in keyword_names or parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
        return {"mask": arguments[mask_name]} if accepts_mask else {}
    mask: Tensor = arguments.get("mask")
    first_input: Tensor = arguments.get(first_name)
    if mask_name not in keyword_names or not hasattr(mask, "shape") or not hasattr(first_input, "shape"):
        return {}
    # `resolve_first_mask` broadcasts a mask of lower rank.
    return {mask_name: mask} if len(mask.shape) == len(first_input.shape) - 1 else {}


def _map_first_tensor(function: Callable[[Tensor, Tensor], Tensor], value: Nest, mask: Tensor) -> Nest:
    first_tensor, *other_tensors = tree.flatten(value)
    return tree.pack_sequence_as(value, [function(first_tensor, mask), *other_tensors])
