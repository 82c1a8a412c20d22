"""The base class of every layer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from keras_align.backend.trace_mode import TraceMode, disable_autograph, trace_mode_scope
from keras_align.layers.call_inputs import InputDeclaration, declare_inputs, has_only_named_mask, synchronize_masks
from keras_align.layers.config import ConstructorCall, accepts_argument, get_constructor_arguments
from keras_align.layers.dense import create_dense
from keras_align.layers.input_shapes import is_mask_name, match_shapes
from keras_align.types import Nest, Shape, Tensor

__all__ = ["Layer", "declare_inputs", "register"]

register = keras.saving.register_keras_serializable(package="keras_align")


class Layer(keras.layers.Layer):
    """Provides shape validation, masking, shape inference and serialization.

    A layer declares the shapes of its tensor arguments on `call`:

        @declare_inputs(x="B T D", memory="B S Dm", attention_mask="T? S? | B? T? S?")
        def call(self, x, memory=None, x_mask=None, memory_mask=None, attention_mask=None, training=None): ...

    **Shape patterns.** `|` separates alternatives of different rank. Axes of the same name must have the same static
    size, a number is a fixed size, `B?` also accepts size 1, and a leading `...` accepts any number of axes. The suffix
    `: int32` marks an integer input for `compute_output_shape`. The mask `<name>_mask` has the axes of `<name>` without
    the last one, unless it has a pattern too. Of a nested argument, only the first tensor is validated and sanitized.
    A mismatch raises a `UserError` that names the argument and its shape, before `build` runs. For a pattern that
    depends on the configuration, `call` uses `input_shapes.require_shapes`. An input or padding mask whose axis `B` has
    the static size 1, such as a learned query, is broadcast to the batch size of the others before `call` runs.

    **Mask resolution.** The decorator adds Keras's `mask` argument and passes it on as the first input's
    `<name>_mask`, so `call` needs no `mask` parameter. An explicit mask replaces an implicit one. Either becomes the
    `previous_mask` of `compute_mask`, which by default attaches it to the first output. A layer whose output has other
    axes than its first input overrides `compute_mask`.

    **Sanitizing.** A padding mask applies to every float input whose leading axes have the same names. Masked
    positions of the first input go through `sanitize_padding`: they are finite and bounded, but not zero. Those of the
    other inputs are zero. Either way `call` may project them and weight them by zero, and gradients stay finite.
    Sanitized tensors carry no implicit mask, so `call` passes masks to sublayers explicitly. Only the outermost masked
    layer sanitizes, and nothing does within a `step` method. Any other method that receives a user's tensor, such as
    `start` or `project_memory`, calls `zero_padding` itself.

    **Shape inference.** `compute_output_shape` and `compute_output_spec` trace `call`.

    **Serialization.** `get_config` reads each constructor argument from the attribute of the same name. A user's
    subclass is saved with the arguments that it was created with.

    Args:
        **kwargs: Arguments of `keras.layers.Layer`, such as `name` and `dtype`.
    """

    _constructor_call: ConstructorCall

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        object.__setattr__(layer, "_constructor_call", ConstructorCall(args, kwargs))
        return layer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.isfunction(vars(cls).get("step")):
            cls.step = _skip_sanitizing(cls.step)
        if inspect.isfunction(vars(cls).get("call")) and has_only_named_mask(cls.call):
            cls.call = declare_inputs()(cls.call)  # lets a user's override propagate its explicit mask

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    @disable_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        for name, value in kwargs.items():
            if is_mask_name(name) and isinstance(value, list) and isinstance(tree.flatten(value)[0], int | float):
                kwargs[name] = np.asarray(value)
        signature = _get_signature(type(self).call)
        names = list(signature.parameters)[1:]
        arguments = dict(zip(names, args, strict=False), **kwargs)
        declaration = self._get_input_declaration()
        if declaration is not None and not self.built:
            match_shapes(declaration.patterns, arguments, broadcast_batch=True)
        kwargs.update(synchronize_masks(signature, arguments, positional_count=len(args)))
        if not kwargs and "mask" in names[len(args) :] and args and isinstance(args[0], keras.KerasTensor):
            # Without keyword arguments, Keras records the operation behind the implicit mask in the functional graph.
            # When a config without that operation is loaded, its generated name can collide with a stored name.
            kwargs["mask"] = None
        return super().__call__(*args, **kwargs)

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> Nest:
        """Returns the first input's mask as the boolean mask of the first output."""
        return tree.map_structure(_cast_to_bool, previous_mask)

    def compute_output_shape(self, *shapes: Shape, **named_shapes: Shape) -> Nest:
        """Computes the output shape. Builds the layer if necessary.

        Args:
            *shapes: The shapes of the tensor arguments of `call`, in order.
            **named_shapes: Further shapes, as `<argument>_shape`.

        Returns:
            The shape of each output of `call`, with `None` for each dynamic axis.
        """
        names = list(_get_signature(type(self).call).parameters)[1:]
        if "input_shape" in named_shapes:
            shapes = (named_shapes.pop("input_shape"),)
        input_shapes = dict(zip(names, shapes, strict=False))
        input_shapes.update({name.removesuffix("_shape"): shape for name, shape in named_shapes.items()})
        inputs = {
            name: self._create_placeholder(name, shape) for name, shape in input_shapes.items() if shape is not None
        }
        if not self.built:
            self._build_from_placeholders(inputs)
        return tree.map_structure(lambda output: tuple(output.shape), self._trace_output_spec(**inputs))

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        """Returns the symbolic outputs for the symbolic arguments of `call`."""
        if type(self).compute_output_shape is not Layer.compute_output_shape:
            return super().compute_output_spec(*args, **kwargs)
        return self._trace_output_spec(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Returns the serialized constructor arguments."""
        base_config = super().get_config()
        arguments = get_constructor_arguments(self, self._constructor_call)
        layer_arguments = {name: value for name, value in arguments.items() if name not in base_config}
        config = {name: value for name, value in base_config.items() if accepts_argument(type(self), name)}
        return {**config, **keras.saving.serialize_keras_object(layer_arguments)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates a layer from the result of `get_config`."""
        return cls(**{name: keras.saving.deserialize_keras_object(value) for name, value in config.items()})

    def build_dense(self, input_width: int, units: int, name: str, **kwargs: Any) -> keras.layers.Dense:
        """Creates a `Dense` sublayer with this layer's dtype policy.

        Args:
            input_width: The size of the input's last axis.
            units: The size of the output's last axis.
            name: The sublayer's name.
            **kwargs: Further arguments of `keras.layers.Dense`.

        Returns:
            The built sublayer.
        """
        return create_dense(input_width, units, name=name, dtype=self.dtype_policy, **kwargs)

    def _get_input_declaration(self) -> InputDeclaration | None:
        return getattr(type(self).call, "input_declaration", None)

    def _create_placeholder(self, name: str, shape: Shape) -> Nest:
        declaration = self._get_input_declaration()
        pattern = declaration.patterns.get(name) if declaration else None
        default_dtype = "bool" if is_mask_name(name) else self.compute_dtype
        dtype = pattern.dtype if pattern and pattern.dtype else default_dtype
        return tree.map_shape_structure(lambda leaf_shape: keras.KerasTensor(leaf_shape, dtype), shape)

    def _build_from_placeholders(self, inputs: dict[str, Nest]) -> None:
        declaration = self._get_input_declaration()
        if declaration is not None:
            match_shapes(declaration.patterns, inputs, broadcast_batch=True)
        shapes = {f"{name}_shape": tree.map_structure(lambda x: x.shape, value) for name, value in inputs.items()}
        build_names = inspect.signature(self.build).parameters
        if len(build_names) == 1:
            self.build(next(iter(shapes.values())))
        else:
            self.build(**{name: shape for name, shape in shapes.items() if name in build_names})

    def _trace_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = tree.map_structure(_clear_sparse_flag, (args, kwargs))
        # `keras.layers.Layer` would call `compute_output_shape`, which loses dtypes and optional outputs.
        with trace_mode_scope(TraceMode.SHAPE_INFERENCE):
            return keras.Operation.compute_output_spec(self, *args, **kwargs)


@functools.cache
def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _skip_sanitizing(step: Callable[..., Nest]) -> Callable[..., Nest]:
    """A decoding step reads only embeddings and the memory that `start` has sanitized."""

    @functools.wraps(step)
    def sanitized_step(*args: Any, **kwargs: Any) -> Nest:
        with trace_mode_scope(TraceMode.SANITIZED):
            return step(*args, **kwargs)

    return sanitized_step


def _cast_to_bool(mask: Tensor | None) -> Tensor | None:
    if mask is None or keras.backend.standardize_dtype(mask.dtype) == "bool":
        return mask
    return ops.cast(mask, "bool")


def _clear_sparse_flag(value: Any) -> Any:
    # Keras 3.15 marks the symbolic result of `x * 2` as sparse, and would trace `call` on a sparse tensor.
    if isinstance(value, keras.KerasTensor) and value.sparse:
        return keras.KerasTensor(value.shape, value.dtype)
    return value
