"""`fit` and `evaluate` with the built-in loss on JAX and torch, compared with a TensorFlow subprocess."""

import functools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.data import EncodedCorpus, date_pairs
from support.conformance import VOCABULARY_SIZE, ModelCase, collect_model_cases, make_padded_ids
from support.loopback import start_process

BACKEND = keras.backend.backend()
pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("fit-on-backends")]
other_backends_only = pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow is the reference.")
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="Only JAX compiles per shape and simulates devices.")


class StockEncoderCase(ModelCase):
    """An encoder of Keras's layers, with regularizers and moving statistics. Its convolution reads the padding."""

    def build_model(self, **_):
        source = keras.Input((None,), dtype="int32", name="source")
        x = keras.layers.Embedding(VOCABULARY_SIZE, 8, embeddings_regularizer="l2")(source)
        x = keras.layers.Conv1D(8, 3, padding="same", activity_regularizer="l1")(x)
        encoder = keras.Model(source, keras.layers.BatchNormalization(momentum=0.5)(x))
        blocks = [ka.layers.TransformerDecoderBlock(2, 8, dropout=0.0)]
        embedding = ka.layers.TokenEmbedding(VOCABULARY_SIZE, 8)
        return ka.Seq2Seq(encoder, ka.layers.TransformerDecoder(embedding, blocks, None, dropout=0.0))


TRANSFORMER = ModelCase("transformer")
ADAPTIVE = ModelCase("universal", {"adaptive": True, "ponder_penalty": 1.0, "max_steps": 3})
STOCK_ENCODER = StockEncoderCase("stock-encoder")
CASES = {str(case): case for case in [*collect_model_cases(), ADAPTIVE, STOCK_ENCODER] if case.exported}


def build_model(case, optimizer=None, **options):
    model = case.build_model(dropout=0.0, num_layers=1, **options)
    accuracy = keras.metrics.SparseCategoricalAccuracy
    # Unlike Adam, SGD preserves the scale of a gradient.
    model.compile(optimizer or keras.optimizers.SGD(0.1), metrics=[accuracy("a")], weighted_metrics=[accuracy("b")])
    return model


def make_batch(case, model, source_lengths=(4, 2, 3, 1), target_lengths=(6, 5, 1, 2), seed=0):
    """Returns `(inputs, labels, weights)`. The weights are per token for an even `seed`, and else per sentence."""
    labels = make_padded_ids(target_lengths, max(target_lengths), seed + 1)
    target = np.where(labels > 0, np.insert(labels[:, :-1], 0, 1, axis=1), 0)
    inputs = {**case.make_source(model, source_lengths, max(source_lengths), seed), "target": target}
    weights = np.random.default_rng(seed).uniform(0.5, 2, len(labels) if seed % 2 else labels.shape)
    return inputs, labels, weights.astype("float32")


def flatten_weights(model):
    return np.concatenate([array.ravel() for array in model.get_weights()])


def train_and_evaluate(model, batch):
    """Returns the logs of one update and of the evaluation after it, and the weights."""
    inputs, labels, weights = batch
    history = model.fit(inputs, labels, sample_weight=weights, validation_data=batch, shuffle=False, verbose=0).history
    return np.array([history[name][0] for name in sorted(history)]), flatten_weights(model)


def record_tensorflow(directory, *names):
    for name in names:
        model = build_model(CASES[name])
        model.run_eagerly = True  # tracing would take longer than the step
        model.save_weights(f"{directory}/{name}.weights.h5")
        logs, weights = train_and_evaluate(model, make_batch(CASES[name], model))
        np.savez(f"{directory}/{name}.npz", logs=logs, weights=weights)


@pytest.fixture(scope="module")
def recording_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tensorflow")
    tests = [
        item
        for item in request.session.items
        if getattr(item, "function", None) is test_update_and_logs_equal_tensorflow
    ]
    names = [item.callspec.params["name"] for item in tests]
    assert start_process(record_tensorflow, directory, *names, KERAS_BACKEND="tensorflow").wait() == 0
    return directory


@other_backends_only
@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.parametrize("name", CASES)
def test_update_and_logs_equal_tensorflow(name, recording_directory):
    model = build_model(CASES[name])
    model.load_weights(recording_directory / f"{name}.weights.h5")
    initial_weights = flatten_weights(model)
    logs, weights = train_and_evaluate(model, make_batch(CASES[name], model))
    expected = np.load(recording_directory / f"{name}.npz")
    assert np.abs(expected["weights"] - initial_weights).max() > 1e-3
    np.testing.assert_allclose(weights, expected["weights"], atol=2e-5)
    np.testing.assert_allclose(logs, expected["logs"], rtol=1e-4)


def compute_update(model, batches):
    initial_weights = flatten_weights(model)
    model.fit((batch for batch in batches), steps_per_epoch=len(batches), shuffle=False, verbose=0)
    return flatten_weights(model) - initial_weights


@functools.cache
def compute_float32_update(seed):
    model = build_model(TRANSFORMER)
    return compute_update(model, [make_batch(TRANSFORMER, model, seed=seed)])


@other_backends_only
def test_gradient_accumulation_averages_the_updates():
    model = build_model(TRANSFORMER, keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    update = compute_update(model, [make_batch(TRANSFORMER, model, seed=seed) for seed in (0, 1)])
    np.testing.assert_allclose(update, (compute_float32_update(0) + compute_float32_update(1)) / 2, atol=1e-6)


@other_backends_only
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 0.05), ("mixed_bfloat16", 0.2)])
def test_mixed_precision_approximates_float32(policy, tolerance, request):
    expected = compute_float32_update(0)
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    keras.config.set_dtype_policy(policy)
    optimizer = keras.optimizers.SGD(0.1)
    is_scaled = policy == "mixed_float16"
    model = build_model(TRANSFORMER, keras.optimizers.LossScaleOptimizer(optimizer, 256.0) if is_scaled else optimizer)
    batch = make_batch(TRANSFORMER, model)
    assert np.linalg.norm(compute_update(model, [batch]) - expected) < tolerance * np.linalg.norm(expected)
    if is_scaled:
        model.optimizer.dynamic_scale.assign(2.0**40)
        assert not compute_update(model, [batch]).any()
        assert model.optimizer.dynamic_scale.numpy() == 2.0**39


@other_backends_only
def test_dropout_differs_between_steps_and_is_off_in_evaluation():
    model = TRANSFORMER.build_model(num_layers=1, dropout=0.5)
    model.compile(keras.optimizers.SGD(0.0))
    inputs, labels, _ = make_batch(TRANSFORMER, model)
    data = (list(inputs.values()), labels)
    history = model.fit(*data, validation_data=data, epochs=3, shuffle=False, verbose=0).history
    assert len(set(history["loss"])) == 3
    assert len(set(history["val_loss"])) == 1


@jax_only
@pytest.mark.parametrize(("case", "expected_trace_count"), [(ADAPTIVE, 3), (STOCK_ENCODER, 4)], ids=str)
def test_ragged_batches_share_shapes_and_keep_their_results(case, expected_trace_count, monkeypatch):
    model = build_model(case)
    lengths = [(3, 3), (3, 4), (3, 5), (3, 6), (4, 7), (4, 5)]
    batches = [make_batch(case, model, (1, 2, 2, 1, s), (t, 1, 2, 3, 1), seed=2 * t) for s, t in lengths]
    traces = []
    compute_features = model.features
    monkeypatch.setattr(model, "features", lambda *x, **kwargs: traces.append(None) or compute_features(*x, **kwargs))
    logs = [model.test_on_batch(*batch) for batch in batches]
    assert len(traces) == expected_trace_count
    model.make_test_function(force=True)  # its first shape is not padded
    np.testing.assert_allclose(logs[-1], model.test_on_batch(*batches[-1]), rtol=1e-5)


@jax_only
def test_shapes_are_bounded_or_reported():
    import jax

    from keras_align.models.train_step.jax_padding import PaddingStepFunction

    model = TRANSFORMER.build_model(num_layers=1)

    def count_shapes(can_pad_source):
        function = PaddingStepFunction(lambda _, batches: next(batches)[0][0].shape, model, can_pad_source)
        arrays = (jax.device_put(np.ones((2048 // size, size), "int32")) for size in range(8, 129))
        return len({function(None, iter([([ids, ids], ids)])) for ids in arrays})

    assert count_shapes(can_pad_source=True) <= 20
    with pytest.warns(UserWarning, match="static_shapes=True"):
        assert count_shapes(can_pad_source=False) == 121


def compare_with_simulated_devices():
    pairs = [(" ".join([s] * (1 + row % 2)), " ".join([t] * (1 + row % 4))) for row, (s, t) in enumerate(date_pairs(7))]
    tokenizer = ka.Tokenizer.learn((sentence for pair in pairs for sentence in pair), 300)
    results = []
    for distribution in (None, keras.distribution.DataParallel()):
        keras.distribution.set_distribution(distribution)
        model = build_model(ADAPTIVE, vocabulary=tokenizer)
        history = model.fit(EncodedCorpus(pairs, tokenizer).dataset(), epochs=2, shuffle=False, verbose=0).history
        results.append((list(history.values()), flatten_weights(model)))
    assert len(model.weights[0].value.sharding.device_set) == 4
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@jax_only
def test_data_parallel_equals_one_device_with_uneven_padding():
    """Seven rows of different lengths are split among four devices."""
    assert start_process(compare_with_simulated_devices, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4").wait() == 0


def compare_with_two_processes(rank, store_path):
    import torch

    model = build_model(ADAPTIVE)
    batch = make_batch(ADAPTIVE, model)
    expected = compute_update(model, [batch])
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=int(rank), world_size=2)
    rows = slice(2 * int(rank), 2 * int(rank) + 2)
    update = compute_update(build_model(ADAPTIVE), [keras.tree.map_structure(lambda x: x[rows], batch)])
    torch.distributed.destroy_process_group()
    np.testing.assert_allclose(update, expected, atol=2e-5)


@pytest.mark.skipif(BACKEND != "torch" or keras.__version__.startswith("3.15."), reason="Needs Keras's torch DDP.")
def test_two_torch_processes_equal_one_with_uneven_padding(tmp_path, request):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "KERAS_TORCH_DEVICE": "cpu"}
    processes = [start_process(compare_with_two_processes, rank, tmp_path / "store", **environment) for rank in (0, 1)]
    request.addfinalizer(lambda: [process.kill() for process in processes])
    assert [process.wait(timeout=600) for process in processes] == [0, 0]


def test_metrics_ignore_padding_rows_if_bos_is_the_padding_id():
    model = build_model(TRANSFORMER).with_changes(special_ids=ka.SpecialIds(pad=0, start=0, end=2))
    metric = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), metrics=[metric])
    source, target, labels = np.int32([[[5, 6, 2], [0, 0, 0]], [[0, 7, 0], [0, 0, 0]], [[7, 2, 0], [0, 0, 0]]])
    logits = keras.ops.convert_to_numpy(model([source, target]))[0, :2]
    expected = np.mean(np.logaddexp.reduce(logits, axis=1) - logits[[0, 1], [7, 2]])
    _, value = model.train_on_batch([source, target], labels)
    assert value == pytest.approx(expected, abs=1e-4)


@other_backends_only
def test_trainer_names_the_alternatives(tmp_path):
    with pytest.raises(ka.UserError, match=f"Set KERAS_BACKEND=tensorflow.*model.fit.*backend={BACKEND}"):
        ka.training.train_translator("transformer", date_pairs(8), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="`make test-jax` and `make test-torch` run the whole module.")
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_adaptive_model_passes_on_backend(backend):
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_update_and_logs_equal_tensorflow[{ADAPTIVE}]"]
    process = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:]
