import math

import pytest

from keras_align.errors import UserError
from keras_align.training import TrainingOptions
from keras_align.training.schedule import Schedule, get_default_learning_rate


def make_schedule(**options):
    return Schedule(TrainingOptions(**options), get_default_learning_rate(width=128))


def test_learning_rate_rises_then_decays_to_zero():
    rates = [make_schedule().get_learning_rate(fraction) for fraction in (0, 0.075, 0.15, 0.575, 1, 1.1)]
    assert rates == pytest.approx([0, 2e-3, 4e-3, 2e-3, 0, 0])


def test_fraction_done_follows_minutes_or_epochs():
    assert make_schedule(minutes=2).get_fraction_done(epochs_done=99, elapsed_seconds=30) == 0.25
    assert make_schedule(epochs=4).get_fraction_done(epochs_done=1, elapsed_seconds=99) == 0.25


@pytest.mark.parametrize(
    ("minutes", "duration", "min_count", "max_time_fraction"), [(3, 3, 5, 0.1), (5, 8, 3, 0.1), (600, 30, 40, 0.041)]
)
def test_validation_is_frequent_and_takes_a_bounded_fraction_of_the_time(
    minutes, duration, min_count, max_time_fraction
):
    schedule = make_schedule(minutes=minutes)
    validation_count = 1  # the final one
    elapsed_seconds = schedule.get_validation_interval(0) + duration
    while elapsed_seconds < 60 * minutes:
        validation_count += 1
        elapsed_seconds += schedule.get_validation_interval(duration) + duration
    assert validation_count >= min_count
    assert (validation_count - 1) * duration <= max_time_fraction * 60 * minutes


@pytest.mark.parametrize(
    ("name", "value"),
    [("epochs", 0), ("minutes", math.inf), ("learning_rate", math.nan), ("warmup", 1), ("average", 101), ("seed", -1)],
)
def test_option_out_of_range_raises(name, value):
    with pytest.raises(UserError, match=f"Received: {name}={value}"):
        TrainingOptions(**{name: value})


@pytest.mark.parametrize(
    ("relative_loss", "expected"), [(None, 4e-3), (0.1, 4e-4), (0.3, 4e-4), (0.5, 4e-3 / 10**0.5), (1.5, 4e-3)]
)
def test_fine_tuning_rate_rises_with_the_initial_loss(relative_loss, expected):
    assert get_default_learning_rate(128, relative_loss) == pytest.approx(expected)


def test_imported_t5_is_fine_tuned_at_a_higher_rate():
    assert get_default_learning_rate(512, 0.2, "t5") == pytest.approx(5e-4)
    assert get_default_learning_rate(512, 0.2, "marian") == pytest.approx(1e-4)


def test_tpu_strategy_raises_with_the_upgrade_step():
    with pytest.raises(UserError, match="KERAS_BACKEND=jax.*DataParallel.*model.fit.*strategy='tpu'"):
        TrainingOptions(strategy="tpu")
