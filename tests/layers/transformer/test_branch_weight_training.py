"""How the branch weights κ and α of `MultiBranchAttention` train."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.callbacks import SimplexSchedule
from keras_align.errors import UserError

pytestmark = pytest.mark.integration

X, Y = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype("float32")
TOKEN_IDS = np.array([[3, 4, 5], [6, 7, 8], [5, 3, 7], [8, 4, 6]], "int32")
STEPS_PER_EPOCH = 2
# On TensorFlow a few eager steps cost less than tracing one.
RUN_EAGERLY = keras.backend.backend() == "tensorflow"


def build_model(optimizer, run_eagerly=RUN_EAGERLY, **options):
    keras.utils.set_random_seed(0)
    x = keras.Input((5, 6))
    model = keras.Model(x, ka.layers.MultiBranchAttention(3, 9, dropout=0.0, **options)(x))
    model.compile(optimizer, "mse", run_eagerly=run_eagerly)
    return model


def build_translator(learning_rate, **options):
    keras.utils.set_random_seed(0)
    model = ka.models.build("weighted", 9, width=8, num_layers=1, intermediate_dim=8, dropout=0.0, **options)
    model.compile(keras.optimizers.SGD(learning_rate), run_eagerly=True)
    return model


def get_branch_weights(model):
    return np.array([weight.numpy() for weight in model.weights if weight.name in ("kappa", "alpha")])


class BranchWeightRecorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.values = []

    def on_train_batch_end(self, batch, logs=None):
        self.values.append(get_branch_weights(self.model))


def fit_and_record(model, step_count, *callbacks):
    """Returns κ and α after each step."""
    recorder = BranchWeightRecorder()
    data = ((TOKEN_IDS, TOKEN_IDS), TOKEN_IDS) if isinstance(model, ka.Seq2Seq) else (X, Y)
    epochs = step_count // STEPS_PER_EPOCH
    model.fit(*data, batch_size=2, epochs=epochs, shuffle=False, verbose=0, callbacks=[*callbacks, recorder])
    return np.array(recorder.values)


def assert_on_simplex(weights):
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)


def assert_frozen_after(history, step_index, model):
    """Asserts that the step at `step_index` is the last that changes the weights, bit for bit."""
    assert (history[step_index] != history[step_index - 1]).any()
    for later_weights in [*history[step_index + 1 :], get_branch_weights(model)]:
        assert later_weights.tobytes() == history[step_index].tobytes()


@pytest.mark.parametrize(
    "create_optimizer",
    [
        pytest.param(lambda: keras.optimizers.SGD(1.0, 0.9, clipnorm=1.0), id="sgd"),
        pytest.param(lambda: keras.optimizers.Lion(0.3, weight_decay=0.5), id="lion", marks=pytest.mark.slow),
    ],
)
def test_large_updates_stay_on_the_simplex_before_and_after_reloading(create_optimizer, tmp_path):
    model = build_model(create_optimizer())
    assert_on_simplex(get_branch_weights(model))
    history = fit_and_record(model, 20)
    assert_on_simplex(history)
    assert (history == 0).any()

    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(get_branch_weights(loaded_model), history[-1])
    assert_on_simplex(fit_and_record(loaded_model, 4))


def test_schedule_scales_the_rate_and_freezes_despite_momentum():
    model = build_model(keras.optimizers.SGD(0.02, momentum=0.9), False, relative_rate=5.0, freeze_last=0.4)
    initial_weights = get_branch_weights(model)
    other_weights = []
    record_other_weight = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: other_weights.append(model.get_weights()[-3])
    )
    history = fit_and_record(model, 10, SimplexSchedule(), record_other_weight)
    assert_on_simplex(history)
    assert np.abs(history[0] - initial_weights).max() > 1e-4
    np.testing.assert_allclose(history[0], fit_and_record(build_model(keras.optimizers.SGD(5 * 0.02)), 2)[0], atol=1e-6)
    assert_frozen_after(history, 5, model)
    assert (other_weights[-1] != other_weights[-2]).any()

    with pytest.raises(UserError, match="SimplexSchedule"):  # The compiled step must not outlive its schedule.
        fit_and_record(model, 2)


@pytest.mark.parametrize("options", [{"relative_rate": 0.5}, {"freeze_last": 0.5}], ids=str)
def test_options_without_a_schedule_raise(options):
    with pytest.raises(UserError, match=r"callbacks=\[ka.callbacks.SimplexSchedule\(\)\].*=0.5"):
        fit_and_record(build_model("sgd", **options), 2)


def test_seq2seq_fit_applies_the_options_exactly_once():
    expected = fit_and_record(build_translator(0.25 * 0.1, relative_rate=1.0, freeze_last=0.0), 2)[0]
    for callbacks in ([], [SimplexSchedule()]):
        model = build_translator(0.1, relative_rate=0.25, freeze_last=0.5)
        initial_weights = get_branch_weights(model)
        history = fit_and_record(model, 4, *callbacks)
        np.testing.assert_allclose(history[0] - initial_weights, expected - initial_weights, rtol=0.01, atol=2e-7)
        assert_frozen_after(history, 1, model)


def test_seq2seq_update_outside_fit_warns_and_stays_on_the_simplex():
    model = build_translator(0.1)
    with pytest.warns(UserWarning, match="SimplexSchedule"):
        model.train_on_batch((TOKEN_IDS, TOKEN_IDS), TOKEN_IDS)
    assert_on_simplex(get_branch_weights(model))


@pytest.mark.parametrize(
    "learning_rate", [0.001, keras.optimizers.schedules.ExponentialDecay(0.03, 1, 0.5)], ids=["low", "high"]
)
def test_absolute_rate_equals_an_optimizer_at_that_rate(learning_rate):
    expected = fit_and_record(build_model(keras.optimizers.SGD(learning_rate)), 2)[0]
    model = build_model(keras.optimizers.SGD(0.01))
    initial_weights = get_branch_weights(model)
    actual = fit_and_record(model, 2, SimplexSchedule(learning_rate))[0]
    np.testing.assert_allclose(actual - initial_weights, expected - initial_weights, rtol=0.01, atol=1e-7)


def test_moving_average_ends_on_the_simplex():
    model = build_model(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5))
    fit_and_record(model, 6, SimplexSchedule())
    assert_on_simplex(get_branch_weights(model))


def test_freezing_within_a_first_epoch_of_unknown_length_raises():
    model = build_model("sgd", freeze_last=0.5)
    with pytest.raises(UserError, match="steps_per_epoch"):
        model.fit(((X, Y) for _ in range(3)), verbose=0, shuffle=False, callbacks=[SimplexSchedule()])


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_freezing_in_a_later_epoch_uses_the_measured_epoch_length():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(1).filter(lambda x, y: True)  # Unknown cardinality.
    model = build_model("sgd", freeze_last=0.25)
    recorder = BranchWeightRecorder()
    model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=[SimplexSchedule(), recorder])
    assert len(recorder.values) == 8
    assert_frozen_after(recorder.values, 5, model)


def test_trainer_freezes_the_end_of_its_run(tmp_path, monkeypatch):
    history = []
    after_update = SimplexSchedule.after_update

    def record_after_update(schedule):
        after_update(schedule)
        history.append(get_branch_weights(schedule.model))

    monkeypatch.setattr(SimplexSchedule, "after_update", record_after_update)
    pairs = [("a small dog", "ein kleiner Hund"), ("a cat", "eine Katze")]
    options = ka.training.TrainingOptions(epochs=8)
    sizes = {"width": 8, "num_layers": 1, "intermediate_dim": 8}
    model = ka.training.train_translator("weighted", pairs, tmp_path, None, options, freeze_last=0.5, **sizes)
    assert_on_simplex(np.array(history))
    assert len(history) == 8
    assert_frozen_after(history, 3, model)


@pytest.mark.slow
def test_schedule_works_on_jax():
    test_id = f"{__file__}::{test_schedule_scales_the_rate_and_freezes_despite_momentum.__name__}"
    command = [sys.executable, "-m", "pytest", "-q", test_id]
    process = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "jax"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:]
