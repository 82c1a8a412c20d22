"""An unusual shape gives the right result, or an error that names the argument and its shape."""

import inspect

import keras
import numpy as np
import pytest

import keras_align as ka
from support.conformance.inputs import SOURCE_IDS, TARGET_IDS
from support.conformance.layer_case import attach_mask, to_arrays
from support.conformance.parametrize import parametrize_layers

# The batch size equals the cases' `num_heads`, so a mask that is aligned with the heads axis would broadcast silently.
BATCH_SIZE = 2
IDS = (TARGET_IDS[:BATCH_SIZE], SOURCE_IDS[:BATCH_SIZE])


def call_or_reject(call, unusual_arguments):
    """Returns the outputs of `call()`, or `None` if it raises a `ValueError` that names an unusual argument's shape."""
    try:
        return to_arrays(call())
    except ValueError as error:
        message = str(error).split("Arguments received by")[0]  # Keras appends every argument's shape to any error.
        assert any(
            name in message and str(array.shape) in message
            for name, value in unusual_arguments.items()
            for array in keras.tree.flatten(value)
        ), message
        return None


def get_expected_outputs(case):
    return [output[:BATCH_SIZE] for output in case.expected_outputs]


def assert_valid_outputs_equal(case, outputs, expected_outputs):
    assert [output.shape for output in outputs] == [output.shape for output in expected_outputs]
    actual = case.select_valid(outputs, *IDS)
    np.testing.assert_allclose(actual, case.select_valid(expected_outputs, *IDS), atol=1e-5, rtol=1e-6)


def insert_heads_axis(array):
    return np.stack([array] * BATCH_SIZE, axis=1)


def call_with_wrong_rank(case, unusual_inputs):
    """Calls a new layer, which sees the shapes in `build`, and then the built one, whose result it returns."""
    inputs = {**case.make_inputs(*IDS), **unusual_inputs}
    masks = case.make_masks(*IDS)
    # An implicit mask would have the rank of its own tensor, so an unusual input gets only an explicit one.
    masks = {name: masks[name] for name in masks if name in case.explicit_mask_arguments or name not in unusual_inputs}
    unusual_arguments = {**unusual_inputs, **{f"{name}_mask": masks[name] for name in unusual_inputs if name in masks}}
    call_or_reject(lambda: case.call(case.create_layer(), inputs, masks, explicit=True), unusual_arguments)
    return call_or_reject(lambda: case.call(case.layer, inputs, masks, explicit=True), unusual_arguments)


@parametrize_layers()
def test_extra_input_axis_is_a_batch_axis_or_an_error(case):
    inputs = case.make_inputs(*IDS)
    if "vector" in case.input_kinds:  # With an extra axis it is a valid sequence of queries.
        del inputs["query"]
    name_groups = {(name,) for name in inputs} | {tuple(inputs)}
    for names in sorted(name_groups):
        unusual_inputs = {name: keras.tree.map_structure(insert_heads_axis, inputs[name]) for name in names}
        outputs = call_with_wrong_rank(case, unusual_inputs)
        if outputs is not None:
            for head in range(BATCH_SIZE):
                assert_valid_outputs_equal(case, [output[:, head] for output in outputs], get_expected_outputs(case))


@parametrize_layers()
def test_missing_input_axis_is_the_first_position_or_an_error(case):
    for name, value in case.make_inputs(*IDS).items():
        outputs = call_with_wrong_rank(case, {name: keras.tree.map_structure(lambda array: array[:, 0], value)})
        if outputs is not None:
            expected = get_expected_outputs(case)[0][:, 0]
            assert outputs[0].shape == expected.shape, name
            np.testing.assert_allclose(outputs[0], expected, atol=1e-5, err_msg=name)


@parametrize_layers(lambda case: len(case.arguments) > 1)
def test_input_of_batch_size_one_is_broadcast(case):
    inputs = case.make_inputs(*IDS)
    masks = case.make_masks(*IDS)

    def call_with_rows(name, rows):
        def select_rows(arrays):
            if arrays.get(name) is None:
                return arrays
            return {**arrays, name: keras.tree.map_structure(lambda array: array[rows], arrays[name])}

        return case.call(case.layer, select_rows(inputs), select_rows(masks))

    for name in inputs:
        expected_outputs = to_arrays(call_with_rows(name, [0] * BATCH_SIZE))
        for output, expected in zip(to_arrays(call_with_rows(name, [0])), expected_outputs, strict=True):
            np.testing.assert_allclose(output, expected, atol=1e-5, err_msg=name)


@parametrize_layers(lambda case: case.explicit_mask_arguments)
def test_padding_mask_of_another_shape_is_applied_or_an_error(case):
    inputs = case.make_inputs(*IDS)
    masks = case.make_masks(*IDS)
    for name in case.explicit_mask_arguments:
        mask = masks[name]
        too_long_mask = np.pad(mask, [(0, 0), (0, 1)])
        for unusual_mask in (mask[:, None], mask[:, None, None], mask[..., None], too_long_mask):
            call_masks = {**masks, name: unusual_mask}
            outputs = call_or_reject(
                lambda call_masks=call_masks: case.call(case.layer, inputs, call_masks, explicit=True),
                {f"{name}_mask": unusual_mask},
            )
            if outputs is not None:
                assert_valid_outputs_equal(case, outputs, get_expected_outputs(case))


@parametrize_layers(lambda case: "attention_mask" in case.call_parameters and case.output_axes == ("BT",))
def test_attention_mask_of_another_shape_is_applied_or_an_error(case):
    def call_with(attention_mask):
        attention_mask = keras.ops.convert_to_tensor(attention_mask)
        return case.call(case.layer, case.make_inputs(*IDS), case.make_masks(*IDS), attention_mask=attention_mask)

    masks_memory = len(case.arguments) > 1 and case.layer_class is not ka.layers.UniversalTransformerBlock
    key_length = (SOURCE_IDS if masks_memory else TARGET_IDS).shape[1]
    key_mask = np.arange(key_length) != np.array([[1], [2]])  # Each row hides a different key.
    full_mask = np.repeat(key_mask[:, None], TARGET_IDS.shape[1], axis=1)
    expected_outputs = to_arrays(call_with(full_mask))
    assert not np.allclose(expected_outputs[0], get_expected_outputs(case)[0], atol=1e-5)
    for mask in (
        key_mask,
        key_mask[:, None],
        key_mask[:, None, None],
        full_mask[:, None],
        insert_heads_axis(full_mask),
    ):
        outputs = call_or_reject(lambda mask=mask: call_with(mask), {"attention_mask": mask})
        if outputs is not None:
            assert_valid_outputs_equal(case, outputs, expected_outputs)


def has_inferable_shape(case):
    return "steps" not in case.call_options  # `compute_output_shape` takes only the shapes of tensors.


def compute_output_shape(case, layer, inputs):
    """Passes the shapes as Keras does: by `<argument>_shape` name, or in order if the names differ."""
    shapes = {
        f"{name}_shape": tuple(tuple(x.shape) for x in value) if isinstance(value, tuple) else tuple(value.shape)
        for name, value in inputs.items()
    }
    if case.keyword_kinds:
        return layer.compute_output_shape(**shapes)
    parameters = inspect.signature(layer.compute_output_shape).parameters
    named_shapes = {name: shape for name, shape in shapes.items() if name in parameters}
    return layer.compute_output_shape(**named_shapes) if named_shapes else layer.compute_output_shape(*shapes.values())


@parametrize_layers(has_inferable_shape, expensive=True)
def test_compute_output_shape_of_an_unbuilt_layer_equals_the_output_shape(case):
    output_shape = compute_output_shape(case, case.create_layer(), case.make_inputs())
    assert tuple(output_shape) == case.expected_outputs[0].shape


@pytest.mark.integration
@parametrize_layers(has_inferable_shape)
def test_compute_output_shape_keeps_dynamic_axes(case):
    static_shape = case.expected_outputs[0].shape
    dynamic_axis_count = len(case.output_axes[0])
    dynamic_shape = (None,) * dynamic_axis_count + static_shape[dynamic_axis_count:]
    symbolic_inputs, _ = case.create_symbolic_inputs()
    assert tuple(compute_output_shape(case, case.layer, symbolic_inputs)) == dynamic_shape


# `TimeDistributed` passes its mask to the wrapped layer, but warns that its own output has none.
@pytest.mark.filterwarnings("ignore:Layer 'time_distributed.*was passed an input with a mask")
@parametrize_layers(lambda case: len(case.arguments) == 1 and not case.call_options)
def test_time_distributed_equals_one_call_per_timestep(case):
    def stack_timesteps(array):
        return np.stack([array, array[::-1]], axis=1)

    (name,) = case.arguments
    timesteps = stack_timesteps(case.make_inputs()[name])
    model_inputs = [timesteps, *map(stack_timesteps, case.make_masks().values())]
    symbolic_inputs = [keras.Input(array.shape[1:], dtype=array.dtype.name) for array in model_inputs]
    x = attach_mask(*symbolic_inputs) if case.arguments[name].has_mask else symbolic_inputs[0]
    layer = case.create_layer()
    model = keras.Model(symbolic_inputs, keras.layers.TimeDistributed(layer)(x))
    layer.set_weights(case.layer.get_weights())

    (output,) = to_arrays(model(model_inputs))
    assert model.output.shape == (None, *output.shape[1:])
    case.assert_expected_outputs(output[:, 0])
    case.assert_expected_outputs(output[::-1, 1])
