"""Most tests verify the Keras model itself, with an injected error, in place of a converted file."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_align as ka
from keras_align.exporting.functions import ForwardFunction, GenerationFunction
from keras_align.exporting.generation_verification import GenerationVerifier
from keras_align.exporting.onnx import passes as onnx_passes
from keras_align.exporting.samples import standardize_sample
from keras_align.exporting.verification import ForwardVerifier
from keras_align.runtime.sessions import LiteRTSession
from support.export_models import build_classifier

pytestmark = pytest.mark.integration


def verify_with_error(model, inject_error, quantize=None, sample=None):
    """Verifies a model with one output, which `inject_error(output, *inputs)` replaces."""
    function = ForwardFunction(model)
    verifier = ForwardVerifier(function, None if sample is None else standardize_sample(function, sample))

    def run(inputs):
        outputs = function.compute_reference(inputs, use_graph=True).outputs
        return {name: inject_error(output, *inputs.values()) for name, output in outputs.items()}

    verifier.verify(run, quantize)


def record_inputs(model, sample=None):
    """Returns the input arrays of each batch on which a float32 export is verified."""
    batches = []

    def record(output, *inputs):
        batches.append(inputs)
        return output

    verify_with_error(model, record, sample=sample)
    return batches


def create_id_input(name):
    return keras.Input((None,), dtype="int32", name=name)


def build_linear_model(units=4, loss=None, activation=None):
    keras.utils.set_random_seed(0)
    x = keras.Input((8,))
    model = keras.Model(x, keras.layers.Dense(units, activation, name="y")(4 * x))
    if loss is not None:
        model.compile(loss=loss)
    return model


class CustomLookup(keras.layers.Layer):
    def build(self, input_shape):
        self.table = self.add_weight((70, 2))

    def call(self, ids):
        return tf.nn.embedding_lookup(self.table.value, ids)


def test_ids_cover_the_table_that_each_input_reaches():
    inner_ids = create_id_input("inner")
    nested = keras.Model(inner_ids, keras.Sequential([keras.layers.Embedding(5000, 2)])(inner_ids))
    inputs = [create_id_input(name) for name in "abcd"] + [keras.Input((None,), name="float_ids")]
    embedded = [
        nested(inputs[0]),
        ka.layers.TokenEmbedding(300, 2)(inputs[1]) + keras.layers.Embedding(40, 2)(inputs[1]),
        CustomLookup()(inputs[2]),
        keras.ops.one_hot(inputs[3], 9),
        keras.layers.Embedding(25, 2)(inputs[4]),
    ]
    batches = record_inputs(keras.Model(inputs, sum(keras.ops.sum(x, axis=(1, 2)) for x in embedded)))
    for index, table_size in enumerate([5000, 40, 70, 9, 25]):
        ids = np.concatenate([batch[index].ravel() for batch in batches])
        assert ids.min() >= 0
        assert 0.8 * table_size < ids.max() < table_size
        np.testing.assert_array_equal(ids, ids.round())


@pytest.mark.slow
def test_keras_hub_backbone_gets_ids_masks_and_its_longest_input():
    import keras_hub

    backbone = keras_hub.models.DistilBertBackbone(900, 1, 2, 8, 8, max_sequence_length=200)
    batches = record_inputs(backbone)
    masks, ids = zip(*batches, strict=True)
    assert 800 < max(x.max() for x in ids) < 900
    assert max(x.shape[1] for x in ids) == 200
    assert all(mask[:, 0].all() and (np.diff(mask) <= 0).all() for mask in masks)
    assert not all(mask.all() for mask in masks)


def test_rows_are_padded_with_the_pad_id_and_never_empty():
    ids = create_id_input("ids")
    batches = record_inputs(keras.Model(ids, ka.layers.TokenEmbedding(30, 2, pad_id=5)(ids)))
    masks = [batch[0] != 5 for batch in batches]
    assert all(mask[:, 0].all() and (mask[:, :-1] >= mask[:, 1:]).all() for mask in masks)
    assert not all(mask.all() for mask in masks)


@pytest.mark.parametrize("with_sample", [False, True])
def test_lengths_differ_only_on_independent_axes(with_sample):
    query = keras.Input((None, 4), name="query")
    memory = keras.Input((None, 4), name="memory")
    mask = keras.Input((None,), dtype="bool", name="mask")
    model = keras.Model([query, memory, mask], ka.layers.LuongAttention()(query, memory, memory_mask=mask))
    sample = [np.ones((2, 5, 4)), np.ones((2, 5, 4)), np.ones((2, 5), bool)] if with_sample else None
    batches = record_inputs(model, sample=sample)
    lengths = [tuple(x.shape[1] for x in batch) for batch in batches]
    assert all(memory_length == mask_length for _, memory_length, mask_length in lengths)
    assert any(query_length != memory_length < 100 for query_length, memory_length, _ in lengths)
    assert np.max(lengths, axis=0).tolist() == [1000, 1000, 1000]
    assert not all(batch[2].all() for batch in batches)


@pytest.mark.parametrize("max_length", [4, 300])
def test_longest_input_is_the_model_limit(max_length):
    x = keras.Input((None, 4))
    batches = record_inputs(keras.Model(x, ka.layers.LearnedPositions(max_length)(x)))
    assert max(batch[0].shape[1] for batch in batches) == max_length


@pytest.mark.parametrize("sample", [None, np.ones((2, 4), "int32")], ids=["random", "sample"])
@pytest.mark.parametrize(
    "is_wrong",
    [lambda ids: ids > 50, lambda ids: ids == 0, lambda ids: np.indices(ids.shape)[1] > 900],
    ids=["large ids", "padding", "late positions"],
)
def test_error_on_a_subset_of_inputs_is_detected(is_wrong, sample):
    ids = create_id_input("ids")
    model = keras.Model(ids, keras.layers.Embedding(100, 2, mask_zero=True, name="y")(ids))
    with pytest.raises(ka.ExportError, match="output 'y' differs"):
        verify_with_error(model, lambda y, ids: y + 0.01 * is_wrong(ids)[..., None], sample=sample)


def test_synthetic_sample_contains_no_user_data():
    x = keras.Input((None, 2), name="x")
    model = keras.Model(x, keras.layers.Conv1D(2, 13)(x))
    verifier = ForwardVerifier(ForwardFunction(model), {"x": np.full((2, 20, 2), 1234.0, "float32")})
    (values,) = verifier.get_synthetic_sample().values()
    assert values.shape == (1, 20, 2)
    assert 1234.0 not in values


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_nan_rows_of_keras_neither_fail_nor_pass_the_verification(quantize):
    x = keras.Input((1,))
    model = keras.Model(x, keras.ops.sqrt(x))
    verify_with_error(model, lambda y, x: np.nan_to_num(y), quantize)
    for inject_error in (lambda y, x: y + 1, lambda y, x: y * np.nan):
        with pytest.raises(ka.ExportError, match="differs from Keras"):
            verify_with_error(model, inject_error, quantize)
    with pytest.raises(ka.ExportError, match=r"NaN for every input.*`sample=`"):
        ForwardVerifier(ForwardFunction(keras.Model(x, keras.ops.sqrt(x - 100))))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_masked_logits_do_not_loosen_the_tolerance(quantize):
    x = keras.Input((6,))
    model = keras.Model(x, keras.ops.where(x > 0, x, -1e9))
    verify_with_error(model, lambda y, x: y, quantize)
    for inject_error in (lambda y, x: y + 1, lambda y, x: np.maximum(y, 0)):
        with pytest.raises(ka.ExportError, match="output"):
            verify_with_error(model, inject_error, quantize)


def test_quantized_verification_ignores_masked_positions():
    ids = create_id_input("ids")
    model = keras.Model(ids, keras.layers.Embedding(100, 2, mask_zero=True)(ids))
    verify_with_error(model, lambda y, ids: y + (ids == 0)[..., None], "int8")
    with pytest.raises(ka.ExportError, match="relative RMS error"):
        verify_with_error(model, lambda y, ids: y + (ids != 0)[..., None], "int8")


def test_logits_are_verified_by_their_probabilities_and_decisions(caplog):
    def shift_logits(y, x):
        return y + 1.0  # an error of about 20% that changes no probability

    verify_with_error(build_linear_model(loss="categorical_crossentropy"), shift_logits, "int8")
    assert "verified as class logits" not in caplog.text
    verify_with_error(build_linear_model(), shift_logits, "int8")
    assert "verified as class logits" in caplog.text
    for regression_model in (build_linear_model(loss="mse"), build_linear_model(units=1)):
        with pytest.raises(ka.ExportError, match="relative RMS error"):
            verify_with_error(regression_model, shift_logits, "int8")


def test_changed_probabilities_are_rejected_although_the_logit_error_is_small():
    model = build_linear_model(loss="categorical_crossentropy")
    model.layers[-1].bias.assign(np.full(4, 1000.0))
    with pytest.raises(ka.ExportError, match="total variation distance"):
        verify_with_error(model, lambda y, x: y[:, ::-1], "int8")


def test_common_offset_of_logits_does_not_hide_their_error():
    linear_model = build_linear_model()
    linear_model.get_layer("y").bias.assign(np.full(4, -200.0))
    verify_with_error(linear_model, lambda y, x: y + 0.01, "int8")
    with pytest.raises(ka.ExportError, match="total variation distance"):
        verify_with_error(linear_model, lambda y, x: y + np.float32([3, -3, 3, -3]), "int8")


def test_changed_decisions_are_rejected_although_the_probabilities_are_close():
    model = build_linear_model()
    model.layers[-1].kernel.assign(1e-3 * model.layers[-1].kernel)
    model.layers[-1].bias.assign(np.full(4, 0.05))
    with pytest.raises(ka.ExportError, match="selects another class"):
        verify_with_error(model, lambda y, x: y[:, ::-1], "int8")


def test_changed_decisions_are_accepted_only_at_near_ties():
    def verify_reversed_margins(margin):
        """Reverses the decision in a fifth of the rows, whose two logits differ by `margin`."""
        sample = np.tile(np.array([[margin, 0], [3, 0], [0, 3], [3, 0], [0, 3]], "float32"), (8, 1))
        # The shift changes no probability, but raises the raw error above the tolerance.
        verify_with_error(model, lambda y, x: np.where(x[:, :1] == margin, -y, y) + 0.3, "int8", sample)

    x = keras.Input((2,))
    model = keras.Model(x, keras.layers.Dense(2, kernel_initializer="identity")(x))
    verify_reversed_margins(0.125)
    with pytest.raises(ka.ExportError, match=r"selects another class.*`tolerance=`.*`sample=`"):
        verify_reversed_margins(0.25)


def test_quantized_integer_output_is_verified_by_agreement():
    x = keras.Input((None, 50))
    model = keras.Model(x, keras.ops.top_k(x, 1)[1] + 1000)

    def change_one_element(y, x):
        changed = y.copy()
        changed.flat[0] = 0
        return changed

    verify_with_error(model, change_one_element, "int8")
    with pytest.raises(ka.ExportError, match=r"differs from Keras in (\d+) of \1 elements"):
        verify_with_error(model, lambda y, x: y + 1, "int8")


def test_float16_file_with_rounded_position_frequencies_is_rejected(tmp_path):
    function = ForwardFunction(build_classifier(width=64))
    weights = function.model.get_weights()

    @tf.function(input_signature=list(function.input_specs.values()), autograph=False)
    def run(words):
        return function.call_with_weights({"Words": words}, [tf.constant(weight) for weight in weights])

    # The converter's own float16 mode rounds every constant, not only the trained weights.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([run.get_concrete_function()], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16]
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    with pytest.raises(ka.ExportError, match=r"long inputs of shapes \{'Words': \(1, 1000\)\}"):
        ForwardVerifier(function).verify(LiteRTSession(tmp_path / "model.tflite"), "float16")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_search_is_verified_on_a_long_source(quantize):
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 20, width=8, num_layers=1, num_heads=2)
    function = GenerationFunction(model, ka.SearchOptions(beam_size=1))

    def run(inputs):
        outputs = function.compute_reference(inputs).outputs
        is_long = inputs["source"].shape[1] == 1000 and inputs["source"][0, -1] != 0
        # Averaged with the short batches, this error per token would be within the int8 tolerance.
        return {**outputs, "log_probs": outputs["log_probs"] - 0.3 * is_long * np.maximum(outputs["lengths"], 4)}

    with pytest.raises(ka.ExportError, match=r"output 'log_probs'.*for long inputs"):
        GenerationVerifier(function).verify(run, quantize)


@pytest.mark.parametrize(
    ("is_seq2seq", "quantize"),
    [(False, None), (False, "int8"), (True, None), pytest.param(True, "int8", marks=pytest.mark.slow)],
)
def test_conversion_with_incorrect_outputs_is_rejected(tmp_path, monkeypatch, is_seq2seq, quantize):
    simplify = onnx_passes.simplify

    def replace_softmax_and_simplify(model, *options):
        for node in model.graph.all_nodes():
            if node.op_type == "Softmax":
                node.op_type = "Sigmoid"
                node.attributes.clear()
        simplify(model, *options)

    monkeypatch.setattr(onnx_passes, "simplify", replace_softmax_and_simplify)
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 20, width=8, num_layers=1, num_heads=2) if is_seq2seq else build_classifier()
    with pytest.raises(ka.ExportError, match="output 'log_probs'" if is_seq2seq else "output '(topic|block)'"):
        ka.export(model, tmp_path, ["onnx"], quantize=quantize)
    assert not os.listdir(tmp_path)
