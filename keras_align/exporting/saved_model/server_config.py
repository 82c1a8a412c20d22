"""Writes the TF Serving configuration of one version.

With `--enable_per_model_batching_parameters`, the server batches only a version that contains
`batching_params.pbtxt`. The same flags are therefore correct for every version in a directory, older ones included.
"""

from pathlib import Path

from keras_align.exporting.saved_model.session import EXTRA_ASSETS_DIRECTORY

_BATCHING_PARAMETERS = """\
# The server rejects a request of more rows than this, so the timeout closes each batch instead.
max_batch_size {{ value: 1000000 }}
batch_timeout_micros {{ value: 2000 }}
max_enqueued_batches {{ value: 1000 }}
pad_variable_length_inputs: {pads_inputs}
"""

_MODEL_CONFIG = """\
# The highest version is served; a new export replaces it without a restart.
model_config_list {
  config {
    name: "model"
    base_path: "/models/model"
    model_platform: "tensorflow"
    model_version_policy { latest { num_versions: 1 } }
  }
}
"""

_COMPOSE_FILE = """\
# Serves the highest version in this export. In this directory, run:
#
#   docker compose up
#
# Without Docker, run this in the export's directory:
#
#   tensorflow_model_server --rest_api_port=8501 --model_name=model --model_base_path="$PWD/saved_model" \\
#     --enable_batching=true --enable_per_model_batching_parameters=true --xla_cpu_compilation_enabled=true
#
# {batching_summary}
services:
  model:
    image: tensorflow/serving:2.20.0
    command:
      - --model_config_file=/config/models.config
      # Together, these two batch only a version that contains batching_params.pbtxt. Never pass the first alone.
      - --enable_batching=true
      - --enable_per_model_batching_parameters=true
      - --xla_cpu_compilation_enabled=true # only a static-shape export uses it
    ports: # the server has no authentication, so it listens only on the loopback interface
      - 127.0.0.1:8500:8500 # gRPC
      - 127.0.0.1:8501:8501 # REST
    volumes:
      - ../..:/models/model:ro
      - .:/config:ro
"""


def write_server_config(version_directory: Path, reason_not_to_batch: str | None, pads_inputs: bool) -> None:
    """Writes `assets.extra/compose.yaml`, `assets.extra/models.config` and, if it is safe, `batching_params.pbtxt`.

    Args:
        version_directory: The directory that contains `saved_model.pb`.
        reason_not_to_batch: The reason why batching must stay disabled, or `None` to enable it.
        pads_inputs: Whether a signature has an input of variable size, which the server must pad to batch it.
    """
    if reason_not_to_batch is None:
        batching_summary = "Batching is enabled for this version, by ../batching_params.pbtxt."
        parameters = _BATCHING_PARAMETERS.format(pads_inputs=str(pads_inputs).lower())
        (version_directory / "batching_params.pbtxt").write_text(parameters, encoding="utf-8")
    else:
        batching_summary = f"Batching is disabled for this version: {reason_not_to_batch}."
    config_directory = version_directory / EXTRA_ASSETS_DIRECTORY
    (config_directory / "models.config").write_text(_MODEL_CONFIG, encoding="utf-8")
    compose_file = _COMPOSE_FILE.format(batching_summary=batching_summary)
    (config_directory / "compose.yaml").write_text(compose_file, encoding="utf-8")
