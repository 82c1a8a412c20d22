"""`ka.export`: validates its arguments, and runs the export in this process or in a TensorFlow process."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_align.arguments import require_choice, require_range
from keras_align.errors import ExportError
from keras_align.exporting import validation
from keras_align.exporting.diagnostics import require_supported_size
from keras_align.exporting.options import ExportOptions, ExportRequest, StaticShape
from keras_align.exporting.progress import create_reporter
from keras_align.types import FilePath

FORMATS = ("saved_model", "onnx", "litert")


def export(
    model: keras.Model,
    folder: FilePath,
    formats: Iterable[str] = FORMATS,
    sample: Any = None,
    quantize: str | None = None,
    static_shape: StaticShape | None = None,
    ids_only: bool = False,
    tolerance: float | None = None,
    verbose: bool | None = None,
    warmup_sample: Any = None,
    split_sentences: bool | None = None,
    opset: int | None = None,
    **search: Any,
) -> dict[str, Path]:
    """Writes `folder/saved_model/<next version>/`, `folder/model.onnx` and `folder/model.tflite`.

    A `Seq2Seq` is exported as generation, including beam search; any other model as its forward pass.
    Each format is run in its own runtime and compared with Keras before any file in `folder` is replaced.
    On JAX and torch, a TensorFlow subprocess rebuilds the model, and its outputs are compared with the caller's too.

    Args:
        model: A functional, `Sequential` or subclassed model, or a `Seq2Seq`.
        folder: The output directory, which must be local. All its formats contain the same model, and a file that
            `export` did not write is never overwritten.
        formats: Any of "saved_model", "onnx" and "litert".
        sample: A batch of real inputs, from which the verification inputs are derived. By default they are random.
            A subclassed model requires it; each axis for which the model accepts another size becomes dynamic.
        quantize: "int8" or "float16", for the weights of ONNX and LiteRT files. A SavedModel stays in float32.
        static_shape: `(batch size, length)`, where `length` is the size of every other dynamic axis, or the whole
            shape of each input by name. Every tensor in the export then has a fixed shape. A forward pass takes
            exactly these shapes. For a `Seq2Seq`, the SavedModel, which XLA compiles, and the runner pad smaller
            input, run more rows in several batches, and reject a longer source.
        ids_only: Whether to omit the tokenizer from the SavedModel's graph, which then loads without tensorflow-text.
        tolerance: The largest accepted difference from Keras; with `quantize`, it applies only to the quantized
            files. The default is 1e-4 for float32, 0.01 for float16 and 0.05 for int8. For a quantized `Seq2Seq`,
            it is in nats per token, and the default is 0.02 for float16 and 0.1 for int8.
        verbose: Whether to write the progress, and each file's size and measured error, to standard error. By default
            it does, unless `keras.config.disable_interactive_logging()` was called.
        warmup_sample: A batch of inputs, in the form of `sample`, to store in the SavedModel as TF Serving's warm-up
            request. By default the request is synthetic, and the export contains none of your data.
        split_sentences: For a translator, overrides `model.source_spec.split_sentences` in the export.
        opset: The ONNX opset, from 18 to 23; 18 suits older runtimes. By default it is 23 for a model that decodes
            with `MultiHeadAttention` at dynamic shape, which that opset's `Attention` accelerates, and otherwise 18.
        **search: For a `Seq2Seq`, overrides of its `SearchOptions`, such as `beam_size`.

    Returns:
        The path of the model, by format name.

    Raises:
        ExportError: If a format fails. The other formats are still written, unless the directory would then contain
            two different models.
    """
    format_names = list(dict.fromkeys([formats] if isinstance(formats, str) else formats))
    if not format_names:
        raise ExportError(f"`formats` must contain at least one of {', '.join(FORMATS)}. Received: formats=[]")
    for name in format_names:
        require_choice("format", name, FORMATS)
    if tolerance is not None:
        require_range("tolerance", tolerance, above=0)
    options = ExportOptions(quantize, None, ids_only, warmup_sample, opset)
    validation.require_local_path(folder)
    validation.validate_search_keywords(model, search, list(inspect.signature(export).parameters))
    validation.require_known_inputs(model, sample)
    validation.validate_split_sentences(model, split_sentences)
    validation.validate_options(model, format_names, options)
    validation.require_float_weights(model, format_names)
    require_supported_size(model, format_names, quantize)

    request = ExportRequest(
        Path(folder), format_names, options, sample, static_shape, tolerance, split_sentences, search
    )
    report = create_reporter(verbose)
    # Each branch imports only what it needs: JAX and torch processes do not import TensorFlow.
    if keras.backend.backend() != "tensorflow":
        from keras_align.exporting.other_backends.caller import export_in_subprocess

        return export_in_subprocess(model, request, report)
    from keras_align.exporting.pipeline import run_export

    return run_export(model, request, report)
