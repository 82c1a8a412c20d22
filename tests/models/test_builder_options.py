"""The builders pass the block options on, and take separate depths."""

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align import layers as L
from keras_align.errors import UserError
from support.conformance.inputs import VOCABULARY_SIZE, make_padded_ids

pytestmark = pytest.mark.integration

SIZE = ka.models.Size(width=8, num_layers=1, intermediate_dim=8, num_heads=2, dropout=0.0)
REQUIRED_OPTIONS = {"patch-transformer": {"image_side": 4, "patch_size": 2}}
SOURCE = make_padded_ids([4, 2], 4)
TARGET = make_padded_ids([3, 5], 5, seed=1)


def build_model(name, **options):
    return ka.models.build(name, VOCABULARY_SIZE, SIZE, **REQUIRED_OPTIONS.get(name, {}), **options)


def count_weights(layer, name):
    return sum(weight.name == name for weight in layer.weights)


@pytest.mark.parametrize("name", ["transformer", "weighted", "universal", "patch-transformer"])
def test_options_reach_both_stacks(name):
    model = build_model(name, normalization="rms", use_bias=False, position_encoding="alibi", activation="silu")
    assert count_weights(model, "beta") == 0
    assert count_weights(model, "bias") == (name == "patch-transformer")  # that of the patch embedding
    assert model.decoder.positions is None
    assert model.decoder.blocks[0].self_attention.position_encoding == "alibi"
    assert not any(isinstance(layer, L.SinusoidalEncoding) for layer in model.encoder.layers)


@pytest.mark.parametrize("name", ["transformer", "weighted", "patch-transformer", "convs2s"])
def test_each_depth_changes_only_its_stack(name):
    def count_stack_weights(**options):
        model = build_model(name, **options)
        return len(model.encoder.weights), len(model.decoder.weights)

    shallow_encoder, deep_decoder = count_stack_weights(num_decoder_layers=2)
    deep_encoder, shallow_decoder = count_stack_weights(num_encoder_layers=2)
    assert shallow_encoder < deep_encoder
    assert shallow_decoder < deep_decoder


def test_universal_depths_are_step_counts():
    model = build_model("universal", num_encoder_layers=3, num_decoder_layers=2)
    (encoder_block,) = (layer for layer in model.encoder.layers if isinstance(layer, L.UniversalTransformerBlock))
    assert encoder_block.max_steps == 3
    assert model.decoder.blocks[0].max_steps == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("luong", {"num_decoder_layers": 2}, "`num_decoder_layers` has no effect"),
        ("luong", {"position_encoding": "rotary"}, "luong option"),
        ("universal", {"max_steps": 2, "num_encoder_layers": 2}, "`num_encoder_layers` has no effect"),
        (
            "transformer",
            {"num_layers": 2, "num_encoder_layers": 1, "num_decoder_layers": 1},
            "`num_layers`.* no effect",
        ),
        ("transformer", {"num_encoder_layers": 0}, "num_encoder_layers=0"),
        ("transformer", {"use_bias": "no"}, "true or false"),
        ("transformer", {"activation": "rellu"}, "activation='rellu'"),
        ("transformer", {"kwargs": 1}, "transformer option"),
    ],
)
def test_invalid_options_raise(name, options, message):
    with pytest.raises(UserError, match=message):
        build_model(name, **options)


@pytest.mark.slow
def test_seed_gives_each_dropout_its_own_reproducible_state():
    def read_seed_states():
        model = build_model("transformer", num_layers=2, dropout=0.1, seed=3)
        return [tuple(variable.numpy()) for variable in model.variables if "seed" in variable.name]

    states = read_seed_states()
    assert len(set(states)) == len(states) == 12
    assert read_seed_states() == states


@pytest.mark.slow
def test_each_stack_keeps_one_relative_bias_table(tmp_path):
    model = build_model("transformer", num_layers=2, position_encoding="relative")
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded_model([SOURCE, TARGET]), model([SOURCE, TARGET]))
    assert count_weights(model, "table") == count_weights(loaded_model, "table") == 3  # including the embedding's
    assert count_weights(keras.models.clone_model(model.encoder), "table") == 2


def test_regularizers_reach_the_loss_and_the_gradients():
    learning_rate = 0.1
    coefficient = 0.25
    losses = []
    kernels = []
    for regularizer in (None, keras.regularizers.L2(coefficient)):
        keras.utils.set_random_seed(0)
        model = build_model("transformer", kernel_regularizer=regularizer)
        initial_kernels = [weight.numpy() for weight in model.weights if weight.name == "kernel"]
        model.compile(keras.optimizers.SGD(learning_rate), run_eagerly=True)
        losses.append(model.fit([SOURCE, TARGET], TARGET, shuffle=False, verbose=0).history["loss"][0])
        kernels.append([weight.numpy() for weight in model.weights if weight.name == "kernel"])
    expected_penalty = coefficient * sum(np.sum(kernel**2) for kernel in initial_kernels)
    assert losses[1] - losses[0] == pytest.approx(expected_penalty, rel=1e-4)
    for initial, plain, regularized in zip(initial_kernels, *kernels, strict=True):
        np.testing.assert_allclose(plain - regularized, 2 * learning_rate * coefficient * initial, atol=1e-5)
