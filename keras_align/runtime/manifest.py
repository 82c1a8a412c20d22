"""The JSON manifest that describes one exported model."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .errors import UserError
from .metadata import Metadata
from .seeds import SAMPLING_OPTIONS, SEED_INPUT
from .source_spec import SourceSpec
from .tokenizer import Tokenizer

FORMAT_VERSION = 2
DIRECTORY_MANIFEST_NAME = "keras_align_export.json"


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """The type of one input or output.

    Attributes:
        dtype: The name of its dtype, such as "int32".
        shape: Its shape, with `None` for a dynamic axis; or `None` if the shape is unknown.
    """

    dtype: str
    shape: tuple[int | None, ...] | None = None


@dataclasses.dataclass(frozen=True)
class SignatureInfo:
    """The tensors of one signature of a SavedModel.

    Attributes:
        inputs: Its inputs by name.
        outputs: Its outputs by name.
    """

    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]


@dataclasses.dataclass(frozen=True)
class MeasuredError:
    """The difference between an export and Keras that came closest to its tolerance during verification.

    Attributes:
        output: The name of the output.
        measure: What was measured, such as "maximum error".
        value: The difference.
        tolerance: The limit that applied. It is larger for long inputs.
    """

    output: str
    measure: str
    value: float
    tolerance: float


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `model.onnx.json`, `model.tflite.json` or a SavedModel's `assets.extra/export.json`.

    Attributes:
        inputs: The model's inputs by name, in order.
        outputs: The model's outputs by name. Empty for an export of format version 1.
        search: The fields of the `SearchOptions` that are built into the graph. `None` for a forward pass.
        source_spec: What the encoder takes as input. `None` for a forward pass.
        metadata: The model's metadata.
        tokenizer: The name of the tokenizer's file beside the manifest, if the model has a tokenizer.
        tokenizer_sha256: The SHA-256 of that file. `None` skips its verification.
        model_sha256: The SHA-256 of the ONNX or LiteRT file. `None` skips its verification.
        quantize: The storage type of the weights: "int8", "float16", or `None` for float32.
        static_shape: The batch size and source length of a static-shape export; of several lengths, the shortest.
            Except for a SavedModel's search, which pads its inputs, `inputs` then has the exact shapes.
        ids_only: Whether the tokenizer is omitted from a SavedModel's graph.
        max_source_length: The longest source that the export accepts. Its JSON key is `longest_source`.
        measured_error: The difference from Keras. `None` for an export that did not record it.
        signatures: For a SavedModel, the tensors of each signature, which may take text instead of `inputs`.
        pad_id: The id that pads token ids, for a `Seq2Seq`. `None` in older exports.
    """

    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    search: dict[str, Any] | None = None
    source_spec: SourceSpec | None = None
    metadata: Metadata = dataclasses.field(default_factory=Metadata)
    tokenizer: str | None = None
    tokenizer_sha256: str | None = None
    model_sha256: str | None = None
    quantize: str | None = None
    static_shape: tuple[int, int] | None = None
    ids_only: bool = False
    max_source_length: int | None = None
    measured_error: MeasuredError | None = None
    signatures: dict[str, SignatureInfo] = dataclasses.field(default_factory=dict)
    pad_id: int | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads and validates a manifest of any supported format version.

        Args:
            path: The JSON file.

        Returns:
            The manifest, migrated to the current format version.
        """
        if not path.is_file():
            raise UserError(f"The export's manifest {path} is missing. Copy it together with the model.")
        values = read_versioned_json(path, FORMAT_VERSION)
        try:
            if values["format_version"] == 1:
                values = _migrate_version_1(values)
            return cls._from_dict(values)
        except KeyError as error:
            raise UserError(f"The manifest {path} has no key {error}.") from None
        except (TypeError, ValueError) as error:
            raise UserError(f"The manifest {path} is invalid: {error}") from None

    def write(self, path: Path) -> None:
        """Writes the manifest to `path` as JSON, in the current format version."""
        values = {
            "format_version": FORMAT_VERSION,
            **_format_tensors(self.inputs, self.outputs),
            "search": self.search,
            "source_spec": self.source_spec and dataclasses.asdict(self.source_spec),
            "metadata": dict(self.metadata),
            "tokenizer": self.tokenizer,
            "tokenizer_sha256": self.tokenizer_sha256,
            "model_sha256": self.model_sha256,
            "quantize": self.quantize,
            "static_shape": self.static_shape,
            "ids_only": self.ids_only,
            "longest_source": self.max_source_length,
            "measured_error": self.measured_error and dataclasses.asdict(self.measured_error),
            "signatures": {name: _format_tensors(x.inputs, x.outputs) for name, x in self.signatures.items()},
            "pad_id": self.pad_id,
        }
        path.write_text(json.dumps(values, indent=2) + "\n", "utf-8")

    @property
    def is_sampling(self) -> bool:
        """Whether the search draws tokens at random. Its last input is then `seed`, int32 (B,)."""
        return any((self.search or {}).get(name) is not None for name in SAMPLING_OPTIONS)

    @property
    def source_inputs(self) -> dict[str, TensorInfo]:
        """`inputs` without the seed of a sampling search."""
        return {name: info for name, info in self.inputs.items() if not (self.is_sampling and name == SEED_INPUT)}

    def get_source_spec(self) -> SourceSpec:
        """Returns `source_spec`, or raises `UserError` if the export is a forward pass."""
        if self.source_spec is None:
            raise UserError("This export is a forward pass, not a translator or a captioner.")
        return self.source_spec

    def load_tokenizer(self, directory: Path) -> Tokenizer:
        """Loads the tokenizer that the manifest names, and verifies its hash.

        Args:
            directory: The directory that contains the manifest.

        Returns:
            The tokenizer with which the model was exported.
        """
        if self.tokenizer is None:
            raise UserError(f"The model in {directory} was exported without a tokenizer, so it cannot generate text.")
        path = directory / Path(self.tokenizer).name
        if not path.is_file():
            raise UserError(f"The export's tokenizer {path} is missing. Copy it together with the model.")
        _verify_sha256(path, self.tokenizer_sha256, "tokenizer_sha256")
        try:
            return Tokenizer(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is damaged: it is not a SentencePiece model.") from None

    def verify_model_file(self, path: Path) -> None:
        """Raises `UserError` unless `path` is the ONNX or LiteRT file for which the manifest was written."""
        _verify_sha256(path, self.model_sha256, "model_sha256")

    @classmethod
    def _from_dict(cls, values: Mapping[str, Any]) -> Self:
        search = _get_value(values, "search", dict | None)
        if search is not None:
            _get_value(search, "beam_size", int)
        source_spec = _get_value(values, "source_spec", dict | None)
        static_shape = _get_value(values, "static_shape", list | None)
        values = {"measured_error": None, "signatures": {}, **values}  # earlier exports of this version lack them
        measured_error = _get_value(values, "measured_error", dict | None)
        return cls(
            inputs=_parse_tensor_infos(values, "inputs", "input_shapes"),
            outputs=_parse_tensor_infos(values, "outputs", "output_shapes"),
            search=search,
            source_spec=None if source_spec is None else SourceSpec.from_dict(source_spec),
            metadata=Metadata.from_dict(_get_value(values, "metadata", dict)),
            tokenizer=_get_value(values, "tokenizer", str | None),
            tokenizer_sha256=_get_value(values, "tokenizer_sha256", str | None),
            model_sha256=_get_value(values, "model_sha256", str | None),
            quantize=_get_value(values, "quantize", str | None),
            static_shape=None if static_shape is None else tuple(static_shape),
            ids_only=_get_value(values, "ids_only", bool),
            max_source_length=_get_value(values, "longest_source", int | None),
            measured_error=None if measured_error is None else MeasuredError(**measured_error),
            signatures={name: _parse_signature(x) for name, x in _get_value(values, "signatures", dict).items()},
            pad_id=_get_value({"pad_id": None, **values}, "pad_id", int | None),
        )


def get_manifest_path(model_path: Path) -> Path:
    """Returns the path of the manifest of an ONNX or LiteRT file."""
    return model_path.with_name(f"{model_path.name}.json")


def require_complete_export(directory: Path) -> None:
    """Raises `UserError` if the manifest of an export directory shows that only some of its files were replaced."""
    path = directory / DIRECTORY_MANIFEST_NAME
    if path.is_file() and read_versioned_json(path, FORMAT_VERSION).get("incomplete_formats"):
        raise UserError(f"An export into {directory} was interrupted or is still in progress. Export again.")


def compute_sha256(path: Path) -> str:
    """Returns the SHA-256 of a file in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Reads a JSON object, and rejects it if its `format_version` is above `max_version`."""
    try:
        values = json.loads(path.read_bytes())
        version = int(values["format_version"])
    except KeyError as error:
        raise UserError(f"{path} has no key {error}.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if version > max_version:
        raise UserError(f"{path} has format version {version}; this release reads up to {max_version}.")
    return dict(values)


def _migrate_version_1(values: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys of version 2. Version 1 has no shapes, outputs, hashes or source specification."""
    input_names = list(_get_value(values, "inputs", dict))
    source_spec = None
    if values["search"] is not None:
        source_spec = dataclasses.asdict(SourceSpec.infer(input_names, is_token_input=len(input_names) == 1))
    defaults = {
        "input_shapes": dict.fromkeys(input_names),
        "outputs": {},
        "output_shapes": {},
        "source_spec": source_spec,
        "metadata": {},
        "tokenizer_sha256": None,
        "model_sha256": None,
        "quantize": None,
        "static_shape": None,
        "ids_only": False,
        "longest_source": None,
    }
    return {**defaults, **values}


def _get_value(values: Mapping[str, Any], key: str, expected_type: Any) -> Any:
    value = values[key]
    if not isinstance(value, expected_type):
        raise TypeError(f"`{key}` has the wrong type. Received: {key}={value!r:.80}")
    return value


def _format_tensors(inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]) -> dict[str, Any]:
    return {
        "inputs": {name: info.dtype for name, info in inputs.items()},
        "input_shapes": {name: info.shape for name, info in inputs.items()},
        "outputs": {name: info.dtype for name, info in outputs.items()},
        "output_shapes": {name: info.shape for name, info in outputs.items()},
    }


def _parse_signature(values: Mapping[str, Any]) -> SignatureInfo:
    inputs = _parse_tensor_infos(values, "inputs", "input_shapes")
    return SignatureInfo(inputs, _parse_tensor_infos(values, "outputs", "output_shapes"))


def _parse_tensor_infos(values: Mapping[str, Any], dtypes_key: str, shapes_key: str) -> dict[str, TensorInfo]:
    dtypes = _get_value(values, dtypes_key, dict)
    shapes = _get_value(values, shapes_key, dict)
    infos = {}
    for name in dtypes:
        shape = _get_value(shapes, name, list | None)
        infos[name] = TensorInfo(_get_value(dtypes, name, str), None if shape is None else tuple(shape))
    return infos


def _verify_sha256(path: Path, expected_sha256: str | None, key: str) -> None:
    if expected_sha256 is not None and compute_sha256(path) != expected_sha256:
        raise UserError(
            f"{path} is damaged or belongs to another export: its SHA-256 differs from `{key}` in the manifest. "
            "Copy the files of one export together, or export again."
        )
