"""A layer configuration under test, and the ways to call it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from support.conformance.inputs import (
    INPUT_KINDS,
    SOURCE_IDS,
    TARGET_IDS,
    AttachMask,
    compute_valid_mask,
    create_id_inputs,
)


def to_arrays(outputs):
    """Flattens a nest of tensors to a list of float32 arrays."""
    return [ops.convert_to_numpy(ops.cast(output, "float32")) for output in keras.tree.flatten(outputs)]


@dataclasses.dataclass(frozen=True, eq=False)
class LayerCase:
    """One configuration of a public layer.

    Attributes:
        name: The test id.
        create_layer: Returns a new, unbuilt layer.
        input_kinds: The key in `INPUT_KINDS` of each positional call argument.
        keyword_kinds: The key in `INPUT_KINDS` of each tensor argument that is passed by name.
        call_options: Keyword arguments of every call.
        output_axes: For each output, the batch axis and the padded axes that follow it.
        scores: What `return_attention_scores` returns: "softmax" if each valid row sums to 1, "at_most_one" if it
            may sum to less, "zeros" for a decoder without attention, or `None` if the layer has no such argument.
        causal: Whether an output position depends only on the target positions up to it.
        representative: Whether `make test` runs the expensive checks on it. `make test-all` runs them on every case.
        scales_gradient: Whether its gradient deliberately differs from the derivative of its output.
    """

    name: str
    create_layer: Callable[[], keras.Layer]
    input_kinds: tuple[str, ...] = ("x",)
    call_options: dict = dataclasses.field(default_factory=dict)
    output_axes: tuple[str, ...] = ("BT",)
    scores: str | None = None
    causal: bool = False
    representative: bool = False
    scales_gradient: bool = False
    keyword_kinds: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return self.name

    @functools.cached_property
    def layer_class(self):
        return type(self.create_layer())

    @functools.cached_property
    def call_parameters(self):
        return list(inspect.signature(self.layer_class.call).parameters)[1:]

    @functools.cached_property
    def arguments(self):
        """Maps the name of each tensor argument to its `InputKind`."""
        kinds = dict(zip(self.call_parameters, self.input_kinds, strict=False), **self.keyword_kinds)
        return {name: INPUT_KINDS[kind] for name, kind in kinds.items()}

    @functools.cached_property
    def explicit_mask_arguments(self):
        """The names of the masked arguments that have a `<name>_mask` parameter."""
        masked_names = [name for name, kind in self.arguments.items() if kind.has_mask]
        return [name for name in masked_names if f"{name}_mask" in self.call_parameters]

    @property
    def mask_modes(self):
        """The values of `explicit` that make `call` behave differently."""
        return (False, True) if self.explicit_mask_arguments else (False,)

    @functools.cached_property
    def layer(self):
        """A built layer that the tests share. They must leave its weights unchanged."""
        return self.build_layer()

    @functools.cached_property
    def expected_outputs(self):
        """The eager outputs of `layer` for the default ids, with implicit masks."""
        return to_arrays(self.call(self.layer, self.make_inputs(), self.make_masks()))

    def build_layer(self):
        """Returns a new built layer. Its weights are the same every time."""
        keras.utils.set_random_seed(0)
        layer = self.create_layer()
        self.call(layer, self.make_inputs(), self.make_masks())
        return layer

    def make_inputs(self, target_ids=TARGET_IDS, source_ids=SOURCE_IDS):
        """Returns NumPy inputs by argument name."""
        inputs = {name: kind.make(target_ids, source_ids) for name, kind in self.arguments.items()}
        return keras.tree.map_structure(lambda tensor: np.array(ops.convert_to_numpy(tensor)), inputs)

    def make_masks(self, target_ids=TARGET_IDS, source_ids=SOURCE_IDS):
        """Returns the padding mask of each masked argument, by argument name."""
        return {
            name: compute_valid_mask(kind.axes, target_ids, source_ids)
            for name, kind in self.arguments.items()
            if kind.has_mask
        }

    def call(self, layer, inputs, masks, explicit=False, **call_options):
        """Calls `layer`. Masks are implicit, or with `explicit` passed as `<name>_mask` wherever that exists."""
        arguments = {}
        for name in self.arguments:
            argument = keras.tree.map_structure(_convert_array, inputs[name])
            if name in masks and explicit and name in self.explicit_mask_arguments:
                call_options[f"{name}_mask"] = _convert_array(masks[name])
            elif name in masks:
                argument = keras.tree.map_structure(functools.partial(attach_mask, mask=masks[name]), argument)
            arguments[name] = argument
        return self._call_layer(layer, arguments, call_options)

    def _call_layer(self, layer, arguments, call_options):
        positional_arguments = [value for name, value in arguments.items() if name not in self.keyword_kinds]
        keyword_arguments = {name: arguments[name] for name in self.keyword_kinds}
        return layer(*positional_arguments, **keyword_arguments, **self.call_options, **call_options)

    def create_symbolic_inputs(self):
        """Returns `keras.Input`s for `make_inputs` and `make_masks`, with dynamic batch and sequence axes."""

        def create_input(array, axes):
            dynamic_axes = (None,) * len(axes)
            return keras.Input(batch_shape=dynamic_axes + array.shape[len(axes) :], dtype=array.dtype.name)

        return tuple(
            {
                name: keras.tree.map_structure(functools.partial(create_input, axes=self.arguments[name].axes), value)
                for name, value in arrays.items()
            }
            for arrays in (self.make_inputs(), self.make_masks())
        )

    def build_model(self, layer, explicit=False, **call_options):
        """Returns a functional model around `layer` alone, which takes `make_model_inputs()`."""
        inputs, masks = self.create_symbolic_inputs()
        outputs = self.call(layer, inputs, masks, explicit, **call_options)
        return keras.Model(keras.tree.flatten([inputs, masks]), outputs)

    def make_model_inputs(self, target_ids=TARGET_IDS, source_ids=SOURCE_IDS):
        return keras.tree.flatten([self.make_inputs(target_ids, source_ids), self.make_masks(target_ids, source_ids)])

    def call_on_ids(self, target_ids, source_ids, **call_options):
        """Calls a new layer as a user would, on stock embeddings of symbolic ids with `mask_zero=True`."""
        arguments = {name: kind.make(target_ids, source_ids) for name, kind in self.arguments.items()}
        return self._call_layer(self.create_layer(), arguments, call_options)

    def build_id_model(self):
        """Returns a functional model from `[target_ids, source_ids]` to the layer's outputs."""
        keras.utils.set_random_seed(0)
        id_inputs = create_id_inputs()
        return keras.Model(list(id_inputs), self.call_on_ids(*id_inputs))

    def select_valid(self, outputs, target_ids=TARGET_IDS, source_ids=SOURCE_IDS):
        """Returns the output values at unpadded positions, as one flat array."""
        valid_values = [
            output[compute_valid_mask(axes, target_ids, source_ids)].ravel()
            for output, axes in zip(to_arrays(outputs), self.output_axes, strict=True)
        ]
        return np.concatenate(valid_values)

    def assert_expected_outputs(self, outputs):
        """Asserts that `outputs` has the shapes of `expected_outputs`, and its values at unpadded positions."""
        assert [output.shape for output in to_arrays(outputs)] == [output.shape for output in self.expected_outputs]
        expected = self.select_valid(self.expected_outputs)
        np.testing.assert_allclose(self.select_valid(outputs), expected, atol=1e-5, rtol=1e-6, equal_nan=False)


def attach_mask(values, mask):
    return AttachMask()([_convert_array(values), _convert_array(mask)])


def _convert_array(value):
    return ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value
