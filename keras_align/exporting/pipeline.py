"""Converts into staging directories, verifies each format, and then commits them together. It needs TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

from keras_align.errors import ExportError
from keras_align.exporting.directory import ExportDirectory, StagedExport, lock_directory
from keras_align.exporting.exporter import Exporter
from keras_align.exporting.functions import ForwardFunction, GenerationFunction, describe_specs
from keras_align.exporting.generation_verification import GenerationVerifier
from keras_align.exporting.input_inference import create_forward_function
from keras_align.exporting.litert.exporter import LiteRTExporter
from keras_align.exporting.onnx.exporter import OnnxExporter
from keras_align.exporting.options import ExportRequest
from keras_align.exporting.precision import export_precision_scope
from keras_align.exporting.progress import ReportProgress, describe_result, describe_tensors
from keras_align.exporting.recurrent.overrides import require_stateless_layers
from keras_align.exporting.recurrent.time_distributed import time_distributed_scope
from keras_align.exporting.samples import standardize_sample
from keras_align.exporting.saved_model.exporter import SavedModelExporter
from keras_align.exporting.static_shape import get_batch_size_and_length, resolve_static_specs
from keras_align.exporting.verification import ExportVerifier, ForwardVerifier
from keras_align.models import Seq2Seq
from keras_align.types import Arrays

_EXPORTER_CLASSES = {cls.format_name: cls for cls in (SavedModelExporter, OnnxExporter, LiteRTExporter)}
_MAX_CAUSE_LENGTH = 1000  # characters; a converter's message may contain pages of IR


def run_export(
    model: keras.Model,
    request: ExportRequest,
    report: ReportProgress,
    verify_references: Callable[[ExportVerifier], None] | None = None,
) -> dict[str, Path]:
    """Exports a model on the TensorFlow backend.

    Args:
        model: The model.
        request: The other arguments of `ka.export`.
        report: Receives each line of progress.
        verify_references: Called before any conversion, to check the outputs with which the exports are compared.

    Returns:
        The path of the model, by format name.
    """
    options = request.options
    output_directory = request.output_directory
    require_stateless_layers(model)
    with export_precision_scope(model), time_distributed_scope(model):
        function: ForwardFunction
        verifier_class: type[ExportVerifier]
        user_batch: Arrays | None
        if isinstance(model, Seq2Seq):
            function = GenerationFunction(model, model.search.with_changes(**request.search), request.split_sentences)
            user_batch = None if request.sample is None else standardize_sample(function, request.sample)
            verifier_class = GenerationVerifier
        else:
            function, user_batch = create_forward_function(model, request.sample)
            verifier_class = ForwardVerifier
        model_id = function.compute_model_id()  # before the shapes are fixed, which does not make it another model
        max_length = None
        if request.static_shape is not None:
            static_specs = resolve_static_specs(function.source_specs, request.static_shape)
            batch_size, max_length = get_batch_size_and_length(function.source_specs, static_specs)
            options = dataclasses.replace(options, static_shape=(batch_size, max_length))
            function = function.with_static_specs(static_specs)
        with lock_directory(output_directory):
            exporters = [_EXPORTER_CLASSES[name](function, options, output_directory) for name in request.format_names]
            directory = ExportDirectory(output_directory, model_id, _find_models(output_directory))
            directory.require_replaceable(path for exporter in exporters for path in exporter.list_paths())
            directory.require_single_model(request.format_names)
            tolerances = {} if request.tolerance is None else {options.quantize: request.tolerance}
            report(f"Running '{model.name}' in Keras on {describe_tensors(describe_specs(function.input_specs))}")
            verifier = verifier_class(function, user_batch, max_length, tolerances)
            if verify_references is not None:
                verify_references(verifier)
            return _write_formats(exporters, verifier, directory, report)


def _find_models(directory: Path) -> dict[str, Path]:
    paths = {name: exporter_class.find_model(directory) for name, exporter_class in _EXPORTER_CLASSES.items()}
    return {name: path for name, path in paths.items() if path is not None}


def _write_formats(
    exporters: Sequence[Exporter], verifier: ExportVerifier, directory: ExportDirectory, report: ReportProgress
) -> dict[str, Path]:
    staged_exports = {}
    errors = {}
    with contextlib.ExitStack() as stack:
        for number, exporter in enumerate(exporters, 1):
            report(f"[{number}/{len(exporters)}] Converting to {exporter.format_name} and verifying")
            staging_directory = stack.enter_context(directory.create_staging_directory())
            try:
                measured_error = exporter.write(staging_directory, verifier)
            except OSError:
                raise
            except Exception as error:  # the converters' and runtimes' exceptions have no narrower common base class
                errors[exporter.format_name] = error
            else:
                model_path = exporter.get_model_path()
                report(f"      {model_path}: {describe_result(staging_directory / model_path, measured_error)}")
                paths = [path for path in exporter.list_paths() if (staging_directory / path).exists()]
                staged_exports[exporter.format_name] = StagedExport(staging_directory, model_path, paths)
        would_mix_models = bool(staged_exports) and directory.has_other_model(errors)
        if staged_exports and not would_mix_models:
            directory.commit(staged_exports)
    if errors:
        summary = f"Written: {', '.join(staged_exports) or 'nothing'}."
        if would_mix_models:
            summary = f"Written: nothing, because {directory.path} would contain the previous model in that format."
        raise ExportError("\n".join([*_describe_errors(errors), summary])) from next(iter(errors.values()))
    return {name: directory.path / staged.model_path for name, staged in staged_exports.items()}


def _describe_errors(errors: dict[str, Exception]) -> list[str]:
    return [f"The {name} export failed: {str(error).strip()[:_MAX_CAUSE_LENGTH]}" for name, error in errors.items()]
