"""The supplied TF Serving configurations never change or fail a response."""

import keras
import numpy as np
import pytest
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

import keras_align as ka
from keras_align.exporting.saved_model.status import EMPTY
from support.served_models import EXPORTS_DIRECTORY, ExportedVersion, make_ids_request, make_text_request
from support.simulated_server import BatchingError, SimulatedServer, assert_responses_unchanged, run_batched

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]
SHARED_COMPOSE_PATH = EXPORTS_DIRECTORY / "tf_serving/compose.yaml"


def build_readme_model():
    keras.utils.set_random_seed(0)
    words = keras.Input((None,), dtype="int32", name="words")
    question = keras.Input((16,), name="question")
    x = keras.layers.Embedding(8000, 64, mask_zero=True)(words)
    x = ka.layers.SinusoidalEncoding()(x)
    x = ka.layers.TransformerEncoderBlock(num_heads=4, intermediate_dim=128)(x)
    context = ka.layers.BahdanauAttention(units=32)(question, x)
    return keras.Model([words, question], keras.layers.Dense(10, name="answer")(context))


def build_model(transform, shape=(3,), dtype="float32", batch_size=None):
    x = keras.Input(shape, batch_size, dtype=dtype, name="x")
    return keras.Model(x, {"y": transform(x)})


def make_requests(row_counts):
    random = np.random.default_rng(0)
    return [{"x": random.random((row_count, 3), "float32")} for row_count in row_counts]


def test_readme_model_keeps_its_responses_for_requests_of_different_lengths(tmp_path):
    version = ExportedVersion(build_readme_model(), tmp_path)
    question = np.ones((1, 16), "float32")
    requests = [{"words": np.int32([words]), "question": question} for words in ([5, 6], [7, 8, 9, 10, 11, 12])]
    for compose_path in (None, SHARED_COMPOSE_PATH):
        SimulatedServer(version, compose_path).assert_responses_unchanged("serving_default", requests)
    assert "disabled for this version: the input 'words'" in (version.path / "assets.extra/compose.yaml").read_text()
    # Either form of batching would have been wrong.
    with pytest.raises(AssertionError, match="answer"):
        assert_responses_unchanged(
            version, "serving_default", requests, run_batched(version, "serving_default", requests)
        )
    with pytest.raises(BatchingError):
        run_batched(version, "serving_default", requests, pads_inputs=False)


def test_output_with_the_input_length_keeps_its_shape(forward_export):
    requests = [{"x": np.ones((1, length, 4), "float32")} for length in (2, 5)]
    responses = SimulatedServer(forward_export).assert_responses_unchanged("serving_default", requests)
    assert [response["y"].shape for response in responses] == [(1, 2, 4), (1, 5, 4)]


def test_each_version_in_a_directory_has_its_own_batching(tmp_path):
    row_wise_version = ExportedVersion(build_model(keras.layers.Dense(2)), tmp_path)
    centering_version = ExportedVersion(build_model(lambda x: x - keras.ops.mean(x, axis=0)), tmp_path)
    compose_paths = [version.path / "assets.extra/compose.yaml" for version in (row_wise_version, centering_version)]
    for compose_path in (*compose_paths, SHARED_COMPOSE_PATH):
        for version in (row_wise_version, centering_version):
            server = SimulatedServer(version, compose_path)
            assert server.is_batching == (version is row_wise_version)
            server.assert_responses_unchanged("serving_default", make_requests([1, 2, 2000]))


@pytest.mark.parametrize(
    ("model_arguments", "expected_reason"),
    [
        ({"transform": lambda x: keras.ops.mean(x, axis=0, keepdims=True)}, "one row per input row"),
        ({"transform": keras.ops.sum}, "no batch axis"),
        ({"transform": lambda x: keras.ops.matmul(x, keras.ops.transpose(x))}, "depends on the batch"),
        ({"transform": keras.ops.negative, "batch_size": 2}, "no dynamic batch axis"),
        ({"transform": lambda x: keras.layers.Embedding(9, 2)(x), "dtype": "int32"}, "one invalid request"),
    ],
    ids=["batch_mean", "scalar", "pairwise", "fixed_batch_size", "embedding"],
)
def test_batching_is_disabled_with_a_reason(model_arguments, expected_reason, tmp_path):
    version = ExportedVersion(build_model(**model_arguments), tmp_path)
    assert not SimulatedServer(version).is_batching
    assert expected_reason in (version.path / "assets.extra/compose.yaml").read_text()


def test_translator_is_batched_and_accepts_a_large_request(text_export):
    server = SimulatedServer(text_export, SHARED_COMPOSE_PATH)
    assert server.is_batching
    server.assert_responses_unchanged(
        "serving_default", [make_text_request("a dog"), make_text_request(*["cats"] * 40)]
    )


@pytest.mark.slow
def test_zero_width_source_gets_a_status_from_an_ids_only_export(ids_only_export):
    requests = [make_ids_request([]), make_ids_request([7, 8, 2])]
    empty_response, _ = SimulatedServer(ids_only_export).assert_responses_unchanged("serving_default", requests)
    assert empty_response["status"] == EMPTY


def test_each_compose_file_mounts_the_versions_at_the_configured_base_path(forward_export):
    config_directory = forward_export.path / "assets.extra"
    assert (config_directory / "../..").resolve() == forward_export.path.parent.resolve()
    for directory, host_path in ((config_directory, "../.."), (SHARED_COMPOSE_PATH.parent, "/saved_model")):
        config = text_format.Parse(
            (directory / "models.config").read_text(), model_server_config_pb2.ModelServerConfig()
        )
        base_path = config.model_config_list.config[0].base_path
        assert f"{host_path}:{base_path}:ro" in (directory / "compose.yaml").read_text()
