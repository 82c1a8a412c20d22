"""Compares `SoftDTW` with a recording of tslearn and with an enumeration of all paths, on the active backend."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_align as ka
from support.autodiff import compile_function, compute_gradients, convert_to_numpy

RECORDING = np.load(os.environ.get("TSLEARN_RECORDING", Path(__file__).with_name("tslearn.npz")))
CASE_NAMES = sorted({name.split("/")[0] for name in RECORDING})


def compile_with_gradients(layer, **options):
    """Returns a function from (x, y, x_mask, y_mask) to the cost, the alignment and the cost's two gradients."""

    def run_layer(x, y, x_mask, y_mask):
        masks = {"x_mask": x_mask, "y_mask": y_mask}
        cost, alignment = layer(x, y, return_alignment=True, **masks, **options)
        return cost, alignment, *compute_gradients(lambda x, y: layer(x, y, **masks, **options), x, y)

    compiled = compile_function(run_layer)
    return lambda x, y, x_mask=None, y_mask=None: convert_to_numpy(compiled(x, y, x_mask, y_mask))


def enumerate_paths(x, y):
    """Returns every monotonic path as a binary matrix, and the cost of each."""

    def extend_path(cells):
        row, column = cells[-1]
        if (row, column) == (len(x) - 1, len(y) - 1):
            yield [[(i, j) in cells for j in range(len(y))] for i in range(len(x))]
        for cell in ((row + 1, column), (row, column + 1), (row + 1, column + 1)):
            if cell[0] < len(x) and cell[1] < len(y):
                yield from extend_path([*cells, cell])

    paths = np.array(list(extend_path([(0, 0)])), float)
    distances = np.square(x[:, None] - y, dtype=float).sum(axis=-1)
    return paths, (paths * distances).sum(axis=(1, 2))


def compute_reference(x, y, gamma):
    """Returns the cost and the expected alignment by their definitions, without dynamic programming."""
    paths, path_costs = enumerate_paths(x, y)
    cost = -gamma * np.logaddexp.reduce(-path_costs / gamma)
    return cost, np.tensordot(np.exp((cost - path_costs) / gamma), paths, 1)


def compute_reference_divergence(x, y, gamma):
    cost, x_cost, y_cost = (compute_reference(*pair, gamma)[0] for pair in ((x, y), (x, x), (y, y)))
    return cost - (x_cost + y_cost) / 2


def draw_signals(seed, *shapes):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype("float32") for shape in shapes]


def make_mask_strategy(length):
    return st.lists(st.booleans(), min_size=length, max_size=length).filter(any).map(np.array)


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_cost_alignment_and_gradients_match_tslearn(case_name):
    x = RECORDING[f"{case_name}/x"][None].astype("float32")
    y = RECORDING[f"{case_name}/y"][None].astype("float32")
    layer = ka.layers.SoftDTW(float(RECORDING[f"{case_name}/gamma"]))
    # Training uses another loop implementation, so the cases alternate.
    results = compile_with_gradients(layer, training=int(case_name) % 2 == 1)(x, y)
    for name, actual in zip(("cost", "alignment", "x_gradient", "y_gradient"), results, strict=True):
        np.testing.assert_allclose(actual[0], RECORDING[f"{case_name}/{name}"], rtol=0, atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def run_soft_dtw():
    return compile_with_gradients(ka.layers.SoftDTW(0.7))


@settings(max_examples=40)
@given(x_mask=make_mask_strategy(5), y_mask=make_mask_strategy(4), seed=st.integers(0, 99))
def test_masked_frames_are_skipped_at_any_position_and_value(run_soft_dtw, x_mask, y_mask, seed):
    x, y = draw_signals(seed, (5, 2), (4, 2))
    x[~x_mask] = np.nan
    y[~y_mask] = np.inf
    cost, alignment, x_gradient, y_gradient = run_soft_dtw(x[None], y[None], x_mask[None], y_mask[None])
    expected_cost, valid_alignment = compute_reference(x[x_mask], y[y_mask], 0.7)
    expected_alignment = np.zeros((5, 4))
    expected_alignment[np.ix_(x_mask, y_mask)] = valid_alignment
    np.testing.assert_allclose(cost[0], expected_cost, atol=1e-4)
    np.testing.assert_allclose(alignment[0], expected_alignment, atol=1e-4)

    pair_gradients = 2 * expected_alignment[..., None] * np.nan_to_num(x[:, None] - y, posinf=0, neginf=0)
    np.testing.assert_allclose(x_gradient[0], pair_gradients.sum(axis=1), atol=1e-4)
    np.testing.assert_allclose(y_gradient[0], -pair_gradients.sum(axis=0), atol=1e-4)


def test_small_gamma_gives_the_optimal_path_far_from_the_origin():
    x, y = (signal + 1000 for signal in draw_signals(0, (5, 2), (4, 2)))
    paths, path_costs = enumerate_paths(x, y)
    cost, alignment = convert_to_numpy(ka.layers.SoftDTW(1e-6)(x[None], y[None], return_alignment=True))
    np.testing.assert_allclose(cost[0], path_costs.min(), atol=1e-4)
    np.testing.assert_allclose(alignment[0], paths[path_costs.argmin()], atol=1e-6)


def test_cost_of_close_signals_is_accurate_with_tf32_matmul(monkeypatch):
    increments, noise = draw_signals(4, (1, 64, 16), (1, 64, 16))
    x = np.cumsum(increments, axis=1)
    matmul = keras.ops.matmul

    def multiply_rounded(*operands):
        # float16 has the same 10-bit mantissa as TF32.
        return matmul(*(keras.ops.cast(keras.ops.cast(operand, "float16"), "float32") for operand in operands))

    monkeypatch.setattr(keras.ops, "matmul", multiply_rounded)
    cost = convert_to_numpy(ka.layers.SoftDTW(0.1)(x, x + 0.1 * noise))
    assert cost[0] == pytest.approx(np.square(0.1 * noise).sum(), rel=5e-4)  # the diagonal path dominates


def test_divergence_is_zero_for_equal_signals_and_for_an_empty_signal():
    x, y = draw_signals(1, (3, 4, 2), (3, 4, 2))
    y[1] = x[1]
    y_mask = np.repeat([[True], [True], [False]], 4, axis=1)
    cost, _, x_gradient, _ = compile_with_gradients(ka.layers.SoftDTW(2.0, divergence=True))(x, y, None, y_mask)
    np.testing.assert_allclose(cost, [compute_reference_divergence(x[0], y[0], 2.0), 0, 0], atol=1e-5)
    assert np.abs(x_gradient[0]).max() > 0.1
    assert np.abs(x_gradient[1:]).max() < 1e-5


@pytest.mark.integration
def test_loss_applies_masks_and_sample_weights_trains_and_reloads(tmp_path):
    keras.utils.set_random_seed(0)
    x, y = draw_signals(2, (2, 5, 3), (2, 4, 2))
    x[0, 3:] = 0
    y[1, 2:] = -9
    sample_weight = np.array([1.0, 3.0])
    frames = keras.Input((None, 3))
    model = keras.Model(frames, keras.layers.Dense(2)(keras.layers.Masking()(frames)))
    model.compile(keras.optimizers.Adam(0.05), ka.losses.SoftDTWDivergence(0.5, padding_value=-9))
    predictions = convert_to_numpy(model(x))
    divergences = [
        compute_reference_divergence(predictions[0, :3], y[0], 0.5),
        compute_reference_divergence(predictions[1], y[1, :2], 0.5),
    ]
    expected_loss = np.mean(sample_weight * divergences)
    losses = [model.train_on_batch(x, y, sample_weight) for _ in range(30)]
    assert losses[0] == pytest.approx(expected_loss, rel=1e-5)

    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").test_on_batch(x, y, sample_weight) < expected_loss / 2


def test_half_precision_does_not_overflow():
    x, y = (300 * signal for signal in draw_signals(3, (4, 2), (3, 2)))
    cost = convert_to_numpy(ka.layers.SoftDTW(dtype="mixed_float16")(x[None], y[None]))
    expected_cost, _ = compute_reference(x, y, 1.0)
    assert cost[0] == pytest.approx(expected_cost, rel=1e-5)
    assert cost[0] > np.finfo(np.float16).max


@pytest.mark.parametrize("y_shape", [(2, 4), (2, 4, 5), (3, 4, 3)])
def test_incompatible_shapes_raise(y_shape):
    with pytest.raises(ValueError, match=r"`y` must have shape \(B, M, D\)"):
        ka.layers.SoftDTW()(*draw_signals(0, (2, 5, 3), y_shape))


@pytest.mark.parametrize("gamma", [0, -1, float("nan"), float("inf")])
def test_invalid_gamma_raises(gamma):
    with pytest.raises(ValueError, match="gamma"):
        ka.layers.SoftDTW(gamma)
