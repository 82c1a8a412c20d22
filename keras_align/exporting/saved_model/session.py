"""Loads and runs one version of a SavedModel."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_align.errors import UserError
from keras_align.exporting.saved_model import status
from keras_align.exporting.saved_model.archive import GRAPH_FILE_NAME
from keras_align.exporting.saved_model.signatures import DEFAULT_SIGNATURE
from keras_align.exporting.saved_model.tensorflow_text_support import has_tensorflow_text, import_tensorflow_text
from keras_align.exporting.tensor_names import get_argument_names
from keras_align.generation.bucketing import run_in_batch_buckets
from keras_align.runtime.manifest import Manifest
from keras_align.runtime.seeds import SEED_INPUT
from keras_align.runtime.tokenizer import Tokenizer, require_token_count
from keras_align.types import Arrays

EXTRA_ASSETS_DIRECTORY = "assets.extra"
MANIFEST_PATH = Path(EXTRA_ASSETS_DIRECTORY, "export.json")  # relative to a version directory
_VARIABLES_PREFIX = "variables/variables"
_REQUIRED_FILES = (GRAPH_FILE_NAME, f"{_VARIABLES_PREFIX}.index", f"{_VARIABLES_PREFIX}.data-*")


def list_versions(versions_directory: Path) -> list[int]:
    """Returns the version numbers in `versions_directory`, which need not exist."""
    return [int(path.name) for path in versions_directory.glob("*") if path.name.isdecimal()]


def find_version_directory(path: Path) -> Path:
    """Returns `path` if it is a version directory, or else the highest version in it."""
    if (path / GRAPH_FILE_NAME).exists() or (path / MANIFEST_PATH).exists():
        return path
    versions = list_versions(path)
    if not versions:
        raise UserError(
            f"{path} is neither a run nor a SavedModel; pass a run directory, DIR/saved_model or a model file."
        )
    return path / str(max(versions))


class SavedModelSession:
    """One loaded version. Calling it runs the model on the inputs, and for the outputs, of the other formats.

    Args:
        version_directory: The directory that contains `saved_model.pb`.
    """

    def __init__(self, version_directory: Path) -> None:
        self.version_directory = version_directory
        self.manifest = Manifest.read(version_directory / MANIFEST_PATH)
        self._saved_model = _load_saved_model(version_directory)
        self.signature_names = list(self._saved_model.signatures)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that is stored with the version."""
        return self.manifest.load_tokenizer(self.version_directory / EXTRA_ASSETS_DIRECTORY)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        if "ids" in self.signature_names:
            return self.search_ids(*inputs.values())
        if "pixels" in self.signature_names:
            return self._search_pixels(inputs)
        return self.run_signature(DEFAULT_SIGNATURE, inputs)

    def get_output_specs(self, signature_name: str) -> dict[str, tf.TensorSpec]:
        """Returns the dtype and shape of each output of the signature `signature_name`."""
        return dict(self._saved_model.signatures[signature_name].structured_outputs)

    def run_signature(self, signature_name: str, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the signature `signature_name` on `inputs`, and returns its outputs."""
        argument_names = get_argument_names(inputs)
        arguments = {argument_names[name]: tf.constant(array) for name, array in inputs.items()}
        try:
            outputs = self._saved_model.signatures[signature_name](**arguments)
        except tf.errors.InvalidArgumentError as error:
            raise UserError(f"{self.version_directory} rejects this input: {error.message}") from error
        return {name: np.asarray(output) for name, output in outputs.items()}

    def search_ids(self, source: np.ndarray, seed: np.ndarray | None = None) -> Arrays:
        """Returns the outputs of the search for the padded token ids `source` (B, S). Sampling needs `seed` (B,)."""
        if self.manifest.max_source_length is not None:
            require_token_count("A sentence", source.shape[1], self.manifest.max_source_length)
        return self._run_search("ids", build_ids_request(source, seed))

    def _search_pixels(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        static_shape = self.manifest.static_shape
        if static_shape and "boxes" in inputs and inputs["boxes"].shape[1] > static_shape[1]:
            declared_shape = self.manifest.inputs["boxes"].shape
            if declared_shape is None or declared_shape[1] is None:
                raise UserError(
                    f"This static-shape export takes `boxes` of shape at most {(*static_shape, 4)}. "
                    f"Received: boxes.shape={inputs['boxes'].shape}"
                )
        return self._run_search("pixels", inputs)

    def _run_search(self, signature_name: str, inputs: Mapping[str, np.ndarray]) -> Arrays:
        run_batch = functools.partial(self.run_signature, signature_name)
        if self.manifest.static_shape:
            # A static-shape export of format version 1 rejects more rows than its batch size.
            batch_sizes = tuple(range(1, self.manifest.static_shape[0] + 1))
            outputs = run_in_batch_buckets(run_batch, inputs, batch_sizes)
        else:
            outputs = run_batch(inputs)
        # In format version 1, `pixels` has no status.
        for row, row_status in enumerate(outputs.pop("status", np.zeros(0))):
            if row_status in status.DESCRIPTIONS:
                raise UserError(f"{self.version_directory} rejects row {row}: {status.DESCRIPTIONS[row_status]}.")
        return outputs


def create_seed_input(seed: np.ndarray | None = None) -> Arrays:
    """Returns the input that each signature of a sampling export adds; nothing if `seed` is `None`."""
    return {} if seed is None else {SEED_INPUT: seed}


def build_ids_request(source: np.ndarray, seed: np.ndarray | None = None) -> Arrays:
    """Returns the inputs of the `ids` signature. `source` is padded with the padding id, so each row counts as full."""
    source_length = np.full(len(source), source.shape[1], np.int32)
    return {"source": source.astype(np.int32), "source_length": source_length, **create_seed_input(seed)}


def _load_saved_model(version_directory: Path) -> tf.Module:
    for pattern in _REQUIRED_FILES:
        if not any(version_directory.glob(pattern)):
            raise UserError(f"{version_directory / pattern} is missing. Copy the whole version directory.")
    if has_tensorflow_text():
        import_tensorflow_text()
    try:
        return tf.saved_model.load(str(version_directory))
    except Exception as error:  # TensorFlow reports damaged files with exception types that share no narrower base
        raise UserError(_diagnose_load_failure(version_directory, error)) from error


def _diagnose_load_failure(version_directory: Path, error: Exception) -> str:
    try:
        reader = tf.train.load_checkpoint(str(version_directory / _VARIABLES_PREFIX))
        for name in reader.get_variable_to_shape_map():
            reader.get_tensor(name)
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as variables_error:
        cause = _get_first_line(variables_error)
        return f"The files in {version_directory / 'variables'} are truncated or damaged: {cause}"
    graph_path = version_directory / GRAPH_FILE_NAME
    if "Op type not registered 'Sentencepiece" in str(error) and not has_tensorflow_text():
        return (
            f"{graph_path} has text signatures, which need tensorflow-text, and it is not installed. Install it (it "
            "has no build for Windows), use the ONNX or LiteRT file, or export again with `ids_only=True`."
        )
    if "Op type not registered" in str(error):
        return f"{graph_path} uses an operation that TensorFlow {tf.__version__} lacks: {_get_first_line(error)}"
    return f"{graph_path} is truncated or damaged: {_get_first_line(error)}"


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
