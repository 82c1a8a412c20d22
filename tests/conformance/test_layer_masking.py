"""Padding never reaches an unpadded output, whether the mask is implicit or explicit. Runs on any Keras backend."""

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.conformance import TARGET_LENGTH, make_padded_ids
from support.conformance.gradients import compute_valid_loss, get_differentiable_inputs
from support.conformance.inputs import INPUT_KINDS, SOURCE_IDS, TARGET_IDS, compute_valid_mask
from support.conformance.layer_case import to_arrays
from support.conformance.parametrize import parametrize_layers, requires_tensorflow

EXTREME_FLOATS = [-1e10, np.inf, np.nan]
EXTREME_INTEGERS = [10**6, -(10**6)]


def run_on_ids(case, target_ids, source_ids):
    return case.call(case.layer, case.make_inputs(target_ids, source_ids), case.make_masks(target_ids, source_ids))


def repad_row(ids, row, padding_length):
    return np.pad(ids[row][ids[row] > 0], (0, padding_length))[None]


def assert_row_is_independent(case, row, target_padding_length, source_padding_length):
    target_ids = repad_row(TARGET_IDS, row, target_padding_length)
    source_ids = repad_row(SOURCE_IDS, row, source_padding_length)
    actual = case.select_valid(run_on_ids(case, target_ids, source_ids), target_ids, source_ids)
    expected_row = [output[[row]] for output in case.expected_outputs]
    expected = case.select_valid(expected_row, TARGET_IDS[[row]], SOURCE_IDS[[row]])
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-6, equal_nan=False)


@parametrize_layers()
def test_padded_batch_equals_unpadded_rows(case):
    for row in (0, 1):  # The first has a padded source, and the second a padded target.
        assert_row_is_independent(case, row, 0, 0)


@parametrize_layers(expensive=True)
@settings(max_examples=4 if keras.backend.backend() == "tensorflow" else 1)
@given(row=st.integers(0, 2), target_padding_length=st.integers(0, 3), source_padding_length=st.integers(0, 3))
@example(row=2, target_padding_length=0, source_padding_length=3)
def test_output_is_independent_of_padding_length(case, row, target_padding_length, source_padding_length):
    assert_row_is_independent(case, row, target_padding_length, source_padding_length)


def call_and_pool(case, inputs, masks, explicit):
    """Returns the layer's output sequence, and its mean by a stock layer that reads the Keras mask."""
    sequence = case.call(case.layer, inputs, masks, explicit)
    return sequence, keras.layers.GlobalAveragePooling1D()(sequence)


def assert_mean_excludes_padding(case, sequence, means):
    case.assert_expected_outputs(sequence)
    rows = zip(case.expected_outputs[0], TARGET_IDS, strict=True)
    np.testing.assert_allclose(to_arrays(means)[0], [row[ids > 0].mean(axis=0) for row, ids in rows], atol=1e-5)


@parametrize_layers(lambda case: case.output_axes == ("BT",))
def test_mask_reaches_next_layer_in_eager_call(case):
    for explicit in case.mask_modes:
        assert_mean_excludes_padding(case, *call_and_pool(case, case.make_inputs(), case.make_masks(), explicit))


@parametrize_layers(lambda case: case.output_axes == ("BT",), expensive=True)
def test_mask_reaches_next_layer_in_functional_model(case):
    for explicit in case.mask_modes:
        symbolic_inputs = case.create_symbolic_inputs()
        model = keras.Model(keras.tree.flatten(symbolic_inputs), call_and_pool(case, *symbolic_inputs, explicit))
        assert_mean_excludes_padding(case, *model(case.make_model_inputs()))


def make_extreme_inputs(case):
    """Returns the default inputs with extreme values at every padded position. Tokens define their own padding."""
    inputs = case.make_inputs()
    for name, kind in case.arguments.items():
        if kind is INPUT_KINDS["tokens"]:
            continue
        is_padding = ~compute_valid_mask(kind.axes)
        for array in keras.tree.flatten(inputs[name]):
            extreme_values = EXTREME_FLOATS if array.dtype.kind == "f" else EXTREME_INTEGERS
            position_values = np.resize(extreme_values, is_padding.sum())
            array[is_padding] = position_values.reshape(-1, *[1] * (array.ndim - is_padding.ndim))
    return inputs


@parametrize_layers(lambda case: case.make_masks())
def test_extreme_masked_values_do_not_change_outputs(case):
    for explicit in case.mask_modes:
        case.assert_expected_outputs(case.call(case.layer, make_extreme_inputs(case), case.make_masks(), explicit))


@pytest.mark.integration
@requires_tensorflow
@parametrize_layers(lambda case: case.make_masks())
def test_extreme_masked_values_do_not_change_gradients(case):
    import tensorflow as tf

    def compute_gradients(arrays):
        inputs = keras.tree.map_structure(tf.constant, arrays)
        sources = get_differentiable_inputs(case, inputs) + [weight.value for weight in case.layer.trainable_weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = case.call(case.layer, inputs, case.make_masks())
            loss = compute_valid_loss(case, outputs) + sum(case.layer.losses)
        return [tf.convert_to_tensor(x) for x in tape.gradient(loss, sources, unconnected_gradients="zero")]

    expected_gradients = compute_gradients(case.make_inputs())
    for actual, expected in zip(compute_gradients(make_extreme_inputs(case)), expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5, equal_nan=False)


@parametrize_layers(lambda case: case.causal)
def test_later_positions_do_not_change_earlier_outputs(case):
    changed_ids = TARGET_IDS.copy()
    changed_ids[0, 3:] = make_padded_ids([2], TARGET_LENGTH - 3, seed=9)  # The first row has no padding.
    original_output = case.expected_outputs[0][0]
    changed_output = to_arrays(run_on_ids(case, changed_ids, SOURCE_IDS))[0][0]
    np.testing.assert_allclose(changed_output[:3], original_output[:3], atol=1e-5)
    assert not np.allclose(changed_output[3:], original_output[3:], atol=1e-5)


@parametrize_layers(lambda case: case.scores)
def test_attention_scores_cover_only_unmasked_keys(case):
    outputs = case.call(case.layer, case.make_inputs(), case.make_masks(), return_attention_scores=True)
    output, scores = to_arrays(outputs)
    np.testing.assert_allclose(output, case.expected_outputs[0], atol=1e-5)
    key_ids = SOURCE_IDS if len(case.arguments) > 1 else TARGET_IDS
    assert scores.shape[-1] == key_ids.shape[1]
    assert scores.any() == (case.scores != "zeros")
    for row_scores, row_key_ids, row_query_ids in zip(scores, key_ids, TARGET_IDS, strict=True):
        assert not row_scores[..., row_key_ids == 0].any()
        valid_scores = row_scores if case.output_axes[0] == "B" else row_scores[..., row_query_ids > 0, :]
        assert (valid_scores >= 0).all()
        assert (valid_scores.sum(-1) <= 1 + 1e-5).all()
        if case.scores == "softmax":
            np.testing.assert_allclose(valid_scores.sum(-1), 1, atol=1e-5)
