"""The interface that each export format implements."""

import abc
import dataclasses
import functools
from pathlib import Path
from typing import ClassVar

from keras_align.exporting.diagnostics import require_convertible_layers
from keras_align.exporting.functions import ForwardFunction
from keras_align.exporting.options import ExportOptions
from keras_align.exporting.requirements import build_requirements, get_requirements_path
from keras_align.exporting.runner_files import read_runner_files
from keras_align.exporting.verification import ExportVerifier
from keras_align.runtime.manifest import Manifest, MeasuredError, compute_sha256, get_manifest_path
from keras_align.runtime.static_shape import run_padded
from keras_align.types import RunFunction


class Exporter(abc.ABC):
    """Exports one function to one format.

    An exporter writes only to a staging directory, which has the layout of the output directory. `ka.export` then
    moves the files to the output directory and lists them in its manifest.

    Args:
        function: The function to export.
        options: The conversion options.
        output_directory: The final destination. It is locked, and an exporter may only read it.
    """

    format_name: ClassVar[str]

    def __init__(self, function: ForwardFunction, options: ExportOptions, output_directory: Path) -> None:
        self.function = function
        self.options = options
        self.output_directory = output_directory

    @classmethod
    @abc.abstractmethod
    def find_model(cls, directory: Path) -> Path | None:
        """Returns the relative path of the current model of this format in `directory`, or `None`."""

    @abc.abstractmethod
    def get_model_path(self) -> Path:
        """Returns the path of the model, relative to the output directory."""

    def list_paths(self) -> list[Path]:
        """Returns every relative path that `write` may create, so that conflicts are found before conversion.

        Each is moved to the output directory by one rename, in this order. A directory is moved as a whole.
        """
        return [self.get_model_path()]

    @abc.abstractmethod
    def convert(self, model_path: Path) -> None:
        """Converts the function and writes the model to `model_path`."""

    @abc.abstractmethod
    def open_session(self, model_path: Path) -> RunFunction:
        """Loads a converted model in its own runtime, as a function with the inputs and outputs of `function`."""

    @abc.abstractmethod
    def create_manifest(self, model_path: Path) -> Manifest:
        """Returns the manifest of a converted model."""

    @abc.abstractmethod
    def write(self, staging_directory: Path, verifier: ExportVerifier) -> MeasuredError:
        """Writes the verified model and its side files to `staging_directory`, and returns its measured error."""


class SingleFileExporter(Exporter):
    """Base class for the formats that store a model in one file, which `runner.py` runs."""

    file_name: ClassVar[str]

    @classmethod
    def find_model(cls, directory: Path) -> Path | None:
        return Path(cls.file_name) if (directory / cls.file_name).is_file() else None

    def get_model_path(self) -> Path:
        return Path(self.file_name)

    def list_paths(self) -> list[Path]:
        model_path = self.get_model_path()
        # The manifest precedes the model, so that its hash rejects the previous model until both are in place.
        return [*self._get_runner_files(), get_requirements_path(model_path), get_manifest_path(model_path), model_path]

    def create_manifest(self, model_path: Path) -> Manifest:
        manifest = self._converted_function.create_manifest()
        max_source_length = manifest.max_source_length
        if self.options.static_shape is not None and self.function.takes_token_source:
            (input_spec,) = self._converted_function.source_specs.values()
            max_source_length = input_spec.shape[1]
        return dataclasses.replace(
            manifest,
            quantize=self.options.quantize,
            model_sha256=compute_sha256(model_path),
            static_shape=self.options.static_shape,
            max_source_length=max_source_length,
        )

    def write(self, staging_directory: Path, verifier: ExportVerifier) -> MeasuredError:
        model_path = staging_directory / self.file_name
        require_convertible_layers(self.function.model)
        self.convert(model_path)
        manifest = self.create_manifest(model_path)
        run = self.open_session(model_path)
        is_padded = self._converted_function is not self.function
        if is_padded:
            run = functools.partial(run_padded, run, manifest.inputs, self.function.padding_value)
        error = verifier.verify(run, quantize=self.options.quantize, padded=is_padded)
        dataclasses.replace(manifest, measured_error=error).write(get_manifest_path(model_path))
        get_requirements_path(model_path).write_bytes(build_requirements(model_path, manifest))
        for relative_path, content in self._get_runner_files().items():
            path = staging_directory / relative_path
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return error

    @functools.cached_property
    def _converted_function(self) -> ForwardFunction:
        return self.function.to_static()

    def _get_runner_files(self) -> dict[Path, bytes]:
        """Returns the tokenizer and the code that runs the model on text or images, by relative path."""
        tokenizer = self.function.tokenizer
        if tokenizer is None:
            return {}
        return {Path(tokenizer.file_name): tokenizer.model, **read_runner_files()}
