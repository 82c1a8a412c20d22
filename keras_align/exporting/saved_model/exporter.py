"""Exports numbered SavedModel versions for TF Serving, with the tokenizer inside the graph."""

import dataclasses
import functools
import warnings
from pathlib import Path

from keras_align.errors import ExportError
from keras_align.exporting.exporter import Exporter
from keras_align.exporting.functions import ForwardFunction, describe_specs
from keras_align.exporting.options import ExportOptions
from keras_align.exporting.samples import standardize_sample
from keras_align.exporting.saved_model.archive import write_archive
from keras_align.exporting.saved_model.batching_check import find_reason_not_to_batch
from keras_align.exporting.saved_model.graph_tokenizer import GraphTokenizer
from keras_align.exporting.saved_model.requests import build_request
from keras_align.exporting.saved_model.server_config import write_server_config
from keras_align.exporting.saved_model.session import MANIFEST_PATH, SavedModelSession, list_versions
from keras_align.exporting.saved_model.signatures import (
    DEFAULT_SIGNATURE,
    Signature,
    build_signatures,
    get_max_source_length,
)
from keras_align.exporting.saved_model.tensorflow_text_support import has_tensorflow_text
from keras_align.exporting.saved_model.text_verification import verify_captions, verify_translations
from keras_align.exporting.saved_model.warmup import write_warmup_requests
from keras_align.exporting.verification import ExportVerifier
from keras_align.runtime.manifest import Manifest, MeasuredError, SignatureInfo
from keras_align.types import Arrays


class SavedModelExporter(Exporter):
    """Writes `saved_model/<next version>`. The version appears by one rename, because TF Serving polls for it."""

    format_name = "saved_model"

    def __init__(self, function: ForwardFunction, options: ExportOptions, output_directory: Path) -> None:
        if function.tokenizer is not None and not options.ids_only and not has_tensorflow_text():
            warnings.warn(
                "The SavedModel is exported without the signatures that take or return text, because tensorflow-text "
                "is not installed (it has no build for Windows). It works on token ids, and `keras-align` still runs "
                "it on text. Pass `ids_only=True` (--ids-only) to confirm, or install tensorflow-text.",
                stacklevel=2,
            )
            options = dataclasses.replace(options, ids_only=True)
        super().__init__(function, options, output_directory)
        self.version = max(list_versions(output_directory / "saved_model"), default=0) + 1
        self._warmup_sample: Arrays | None = None
        if options.warmup_sample is not None:
            try:
                self._warmup_sample = standardize_sample(function, options.warmup_sample)
            except ExportError as error:
                raise ExportError(f"`warmup_sample` must have the form of `sample`: {error}") from None

    @classmethod
    def find_model(cls, directory: Path) -> Path | None:
        versions = list_versions(directory / "saved_model")
        return Path("saved_model", str(max(versions))) if versions else None

    def get_model_path(self) -> Path:
        return Path("saved_model", str(self.version))

    def convert(self, model_path: Path) -> None:
        write_archive(model_path, self._signatures, self.function.model, self._graph_tokenizer)
        manifest_path = model_path / MANIFEST_PATH
        manifest_path.parent.mkdir(exist_ok=True)
        self.create_manifest(model_path).write(manifest_path)
        tokenizer = self.function.tokenizer
        if tokenizer is not None:
            manifest_path.with_name(tokenizer.file_name).write_bytes(tokenizer.model)

    def open_session(self, model_path: Path) -> SavedModelSession:
        return SavedModelSession(model_path)

    def create_manifest(self, model_path: Path) -> Manifest:
        return dataclasses.replace(
            self.function.create_manifest(),
            static_shape=self.options.static_shape,
            ids_only=self.options.ids_only,
            max_source_length=get_max_source_length(self.function, self.options.static_shape),
        )

    def write(self, staging_directory: Path, verifier: ExportVerifier) -> MeasuredError:
        model_path = staging_directory / self.get_model_path()
        self.convert(model_path)
        session = self.open_session(model_path)
        error = verifier.verify(session, padded=self.options.static_shape is not None)
        if self._graph_tokenizer is not None:
            verify_text = verify_translations if "ids" in self._signatures else verify_captions
            verify_text(session, self._signatures[DEFAULT_SIGNATURE], verifier.samples)
        self._write_warmup_requests(session, verifier)
        reason_not_to_batch = find_reason_not_to_batch(
            session, self._signatures, verifier.samples, self.function.tokenizer
        )
        write_server_config(model_path, reason_not_to_batch, pads_inputs="ids" in self._signatures)
        signatures = {
            name: SignatureInfo(describe_specs(signature.input_specs), describe_specs(session.get_output_specs(name)))
            for name, signature in self._signatures.items()
        }
        manifest = dataclasses.replace(session.manifest, measured_error=error, signatures=signatures)
        manifest.write(model_path / MANIFEST_PATH)
        return error

    @functools.cached_property
    def _graph_tokenizer(self) -> GraphTokenizer | None:
        tokenizer = self.function.tokenizer
        return None if tokenizer is None or self.options.ids_only else GraphTokenizer(tokenizer)

    @functools.cached_property
    def _signatures(self) -> dict[str, Signature]:
        return build_signatures(self.function, self._graph_tokenizer, self.options.static_shape)

    def _write_warmup_requests(self, session: SavedModelSession, verifier: ExportVerifier) -> None:
        sample = self._warmup_sample or verifier.get_synthetic_sample()
        if sample is None:
            return
        requests = {
            name: build_request(signature, sample, self.function.tokenizer)
            for name, signature in self._signatures.items()
        }
        for name, request in requests.items():
            session.run_signature(name, request)  # a warm-up request that fails would stop the server's load
        write_warmup_requests(session.version_directory, requests)
