"""The built-in architectures under XLA, several replicas and mixed precision."""

import functools
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_align as ka
from keras_align.data import EncodedCorpus
from keras_align.data.dates import date_pairs
from keras_align.training import TrainingOptions, load_run, train_translator
from keras_align.training.step import DistributedStep, compile_for_training
from keras_align.training.workers import WorkerGroup
from support.conformance import VOCABULARY_SIZE, collect_model_cases, make_padded_ids
from support.loopback import run_two_workers, start_process
from support.toy_task import assert_same_weights, make_toy_task, send_signal_at_batch, train_toy

pytestmark = pytest.mark.slow

SIZES = {"width": 8, "num_layers": 1, "intermediate_dim": 8, "num_heads": 2, "dropout": 0.0}
# Even and odd rows, and therefore the two replicas, have very different amounts of padding.
PAIRS = [
    (" ".join([source] * (1 + row % 2)), " ".join([target] * (1 + 3 * (row % 2))))
    for row, (source, target) in enumerate(date_pairs(7))
]
MODELS = {name: (name, {}) for name in ka.models.TRANSLATORS}
MODELS["adaptive"] = ("universal", {"adaptive": True, "ponder_penalty": 1.0, "max_steps": 3})


@functools.cache
def get_tokenizer():
    return ka.Tokenizer.learn((sentence for pair in PAIRS for sentence in pair), 300)


def build_compiled_model(name):
    """Compiles with SGD, which unlike Adam preserves a gradient's scale. Every gradient here exceeds the clip norm."""
    keras.utils.set_random_seed(0)
    architecture, options = MODELS[name]
    model = ka.models.build(architecture, get_tokenizer(), ka.models.Size(**SIZES), **options)
    model.compile(keras.optimizers.SGD(1.0, global_clipnorm=0.5))
    model.optimizer.build(model.trainable_weights)
    return model


def flatten_weights(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.weights])


def compute_updated_weights(name, **options):
    options = TrainingOptions(**options)
    workers = WorkerGroup(options.strategy)
    with workers.strategy.scope():
        model = build_compiled_model(name)
    initial_weights = flatten_weights(model)
    DistributedStep(model, EncodedCorpus(PAIRS, get_tokenizer()), options, workers)(np.arange(len(PAIRS)), 0)
    assert np.linalg.norm(flatten_weights(model) - initial_weights) == pytest.approx(0.5, rel=0.05)
    return flatten_weights(model)


get_reference_weights = functools.cache(compute_updated_weights)


def assert_matches_plain_step(name, weights):
    print(f"{name}: largest difference {np.abs(weights - get_reference_weights(name)).max():.1e}")
    np.testing.assert_allclose(weights, get_reference_weights(name), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_xla_matches_the_plain_step(name):
    assert_matches_plain_step(name, compute_updated_weights(name, jit_compile=True))


def test_fit_compiles_monotonic_attention_with_dropout():
    embedding = ka.layers.TokenEmbedding(get_tokenizer().vocabulary_size, 8)
    source = keras.Input((None,), dtype="int32")
    encoder = keras.Model(source, ka.layers.RecurrentEncoder(4, "lstm")(embedding(source)))
    attention = ka.layers.MonotonicAttention(ka.layers.BahdanauAttention(8))
    decoder = ka.layers.AttentionDecoder(embedding, keras.layers.LSTMCell(8, dropout=0.1), attention)
    model = ka.Seq2Seq(encoder, decoder)
    model.compile(keras.optimizers.Adam(0.03), jit_compile=True)
    dataset = EncodedCorpus(PAIRS, get_tokenizer()).dataset()
    losses = model.fit(dataset, epochs=20, shuffle=False, verbose=0).history["loss"]
    assert model.jit_compile
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("case", [case for case in collect_model_cases() if case.exported], ids=str)
@pytest.mark.parametrize("options", [{"precision": "mixed_bfloat16"}, {"jit_compile": True}], ids=str)
def test_loss_is_unchanged_by_mixed_precision_and_xla(case, options):
    keras.utils.set_random_seed(0)
    case_options = {name: value() if callable(value) else value for name, value in case.options.items()}
    model = ka.models.build(case.builder, VOCABULARY_SIZE, ka.models.Size(**SIZES), **case_options)
    inputs = (*case.make_source(model, [7, 2, 4], 7).values(), make_padded_ids([5, 3, 1], 5))
    labels = make_padded_ids([5, 3, 1], 5, 1)
    compile_for_training(model)
    expected_loss = model.test_on_batch(inputs, labels)
    examples = SimpleNamespace(batch=lambda rows: (inputs, labels))
    loss, _ = DistributedStep(model, examples, TrainingOptions(**options), WorkerGroup())(np.arange(3), 0)
    assert loss == pytest.approx(expected_loss, rel=0.02 if "precision" in options else 1e-4)


def test_more_cpu_shards_than_rows_match_the_plain_step(monkeypatch):
    get_reference_weights("rnn")  # cached before the patch
    monkeypatch.setattr("keras_align.training.step.get_cpu_shard_count", lambda: len(PAIRS) + 1)
    assert_matches_plain_step("rnn", compute_updated_weights("rnn"))


def test_xla_differentiates_soft_dtw():
    layer = ka.layers.SoftDTW()
    inputs = tf.random.stateless_normal((2, 5, 4), (0, 0))

    def compute_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            cost, alignment = layer(x, x[:, :3] ** 2, return_alignment=True, training=True)
            objective = cost + alignment[:, 1, 1]
        return tape.gradient(objective, x)

    compiled = tf.function(compute_gradient, autograph=False, jit_compile=True)
    np.testing.assert_allclose(compute_gradient(inputs), compiled(inputs), atol=1e-4)


def run_worker(worker_index, directory):
    weights = {name: compute_updated_weights(name, strategy="multi-worker") for name in MODELS}
    weights["xla"] = compute_updated_weights("luong", strategy="multi-worker", jit_compile=True)
    np.savez(Path(directory) / worker_index, **weights)
    task = make_toy_task(dropout=0.0)
    train_toy(Path(directory) / "float16", task, strategy="multi-worker", precision="mixed_float16")


@pytest.fixture(scope="module")
def worker_output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workers")
    assert run_two_workers(run_worker, directory) == [0, 0]
    return directory


@pytest.mark.xdist_group("two_workers")
@pytest.mark.parametrize("name", [*MODELS, "xla"])
def test_two_workers_match_the_plain_step(worker_output_directory, name):
    chief_weights = np.load(worker_output_directory / "0.npz")[name]
    np.testing.assert_array_equal(np.load(worker_output_directory / "1.npz")[name], chief_weights)
    assert_matches_plain_step("luong" if name == "xla" else name, chief_weights)


@pytest.mark.xdist_group("two_workers")
def test_two_workers_train_in_float16(worker_output_directory, tmp_path):
    expected_model = train_toy(tmp_path, make_toy_task(dropout=0.0))
    assert_same_weights(load_run(worker_output_directory / "float16"), expected_model, atol=0.01)


def run_until_second_worker_is_killed(worker_index, run_directory):
    task = make_toy_task(0.0, send_signal_at_batch(3, signal.SIGKILL)) if worker_index == "1" else make_toy_task(0.0)
    with pytest.raises(ConnectionError, match="Another worker"):
        train_toy(run_directory, task, strategy="multi-worker", checkpoint_seconds=1e-9)
    os._exit(0)


def test_chief_stops_when_a_worker_is_killed_and_one_process_can_resume(tmp_path):
    assert run_two_workers(run_until_second_worker_is_killed, tmp_path / "run") == [0, -signal.SIGKILL]
    resumed_model = train_toy(tmp_path / "run", make_toy_task(dropout=0.0), resume=True)
    assert_same_weights(resumed_model, train_toy(tmp_path / "single", make_toy_task(dropout=0.0)), atol=1e-5)


def train_on_two_logical_devices(run_directory):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    weights = compute_updated_weights("transformer", strategy=strategy, jit_compile=True)
    assert_matches_plain_step("transformer", weights)
    options = TrainingOptions(epochs=4, strategy=strategy, average=50)
    model = train_translator("weighted", PAIRS, run_directory, PAIRS[:2], options, 300, **{**SIZES, "dropout": 0.1})
    assert len(model.translate(["4 July 1976"])) == 1


def test_mirrored_replicas_update_validate_and_save(tmp_path):
    assert start_process(train_on_two_logical_devices, tmp_path).wait() == 0


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_every_precision_learns_dates(precision, tmp_path):
    pairs = date_pairs(8500)
    options = TrainingOptions(epochs=8, batch_tokens=640, learning_rate=5e-3, precision=precision)
    sizes = {"width": 64, "num_layers": 1, "intermediate_dim": 128, "dropout": 0.0}
    model = train_translator("transformer", pairs[:8000], tmp_path, None, options, 400, verbose=False, **sizes)
    sources, references = zip(*pairs[8000:], strict=True)
    correct_count = sum(map(str.__eq__, model.translate(sources), references))
    print(f"{precision}: {correct_count} of {len(references)} unseen dates")
    assert correct_count >= 495
