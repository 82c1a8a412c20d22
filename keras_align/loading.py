"""Loads a run or an export as a `Translator` or a `Captioner`, and imports only the runtime that it needs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_align.errors import UserError
from keras_align.runtime.captioner import Captioner
from keras_align.runtime.manifest import Manifest, get_manifest_path, require_complete_export
from keras_align.runtime.seeds import SAMPLING_OPTIONS, SEED_INPUT
from keras_align.runtime.sessions import require_provider_applies
from keras_align.runtime.translator import Translator
from keras_align.runtime.types import Arrays

if TYPE_CHECKING:
    from keras_align.models import Seq2Seq


def load_translator(
    path: str | os.PathLike[str],
    beam_size: int | None = None,
    split_sentences: bool | None = None,
    provider: str | None = None,
    **search: Any,
) -> Translator:
    """Loads a translator from a run or from any export.

    Args:
        path: A run directory, a `.keras` file, a `saved_model` directory or one of its versions, `model.onnx` or
            `model.tflite`.
        beam_size: Overrides a run's beam size. For an export, it must be `None` or the exported beam size.
        split_sentences: Whether to split lines into sentences; by default the model's setting.
        provider: For `model.onnx`, ONNX Runtime's execution provider; by default the CPU's.
        **search: Other fields of `SearchOptions`, which are treated as `beam_size` is.

    Returns:
        The translator.
    """
    path = Path(path)
    require_provider_applies(path, provider)
    search = _merge_search_options(beam_size, search)
    if _is_keras_model(path):
        model = _load_seq2seq(path)
        model.source_spec.require_translator()
        return model.translator(split_sentences=split_sentences, **search)
    if path.is_file():
        translator = Translator.load(path, split_sentences=split_sentences, provider=provider)
        _require_exported_options(path, Manifest.read(get_manifest_path(path)), search)
        return translator
    from keras_align.exporting.saved_model import loading as saved_model

    version_directory = _find_saved_model_version(path, search)
    translator = saved_model.load_translator(version_directory)
    if split_sentences is not None:
        translator.split_sentences = split_sentences
    return translator


def load_captioner(
    path: str | os.PathLike[str], beam_size: int | None = None, provider: str | None = None, **search: Any
) -> Captioner:
    """Loads a captioner from a run or from any export.

    Args:
        path: A run directory, a `.keras` file, a `saved_model` directory or one of its versions, `model.onnx` or
            `model.tflite`.
        beam_size: Overrides a run's beam size. For an export, it must be `None` or the exported beam size.
        provider: For `model.onnx`, ONNX Runtime's execution provider; by default the CPU's.
        **search: Other fields of `SearchOptions`, which are treated as `beam_size` is.

    Returns:
        The captioner.
    """
    path = Path(path)
    require_provider_applies(path, provider)
    search = _merge_search_options(beam_size, search)
    if _is_keras_model(path):
        model = _load_seq2seq(path)
        model.source_spec.require_captioner()
        if model.tokenizer is None:
            raise UserError(f"The model in {path} has no tokenizer, so it cannot generate text.")
        is_sampling = model.search.with_changes(**search).is_sampling

        def generate(inputs: Mapping[str, Any]) -> Arrays:
            return model.generate(dict(inputs), seed=inputs[SEED_INPUT] if is_sampling else None, **search)

        input_names = [tensor.name for tensor in model.encoder.inputs]
        return Captioner(generate, model.tokenizer, input_names, model.metadata, is_sampling=is_sampling)
    if path.is_file():
        captioner = Captioner.load(path, provider=provider)
        _require_exported_options(path, Manifest.read(get_manifest_path(path)), search)
        return captioner
    from keras_align.exporting.saved_model import loading as saved_model

    version_directory = _find_saved_model_version(path, search)
    return saved_model.load_captioner(version_directory)


def _is_keras_model(path: Path) -> bool:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    return path.suffix == ".keras" or (path / "run.json").exists()


def _find_saved_model_version(path: Path, search: Mapping[str, Any]) -> Path:
    from keras_align.exporting.saved_model.session import MANIFEST_PATH, find_version_directory

    version_directory = find_version_directory(path)
    require_complete_export(version_directory.resolve().parent.parent)
    _require_exported_options(path, Manifest.read(version_directory / MANIFEST_PATH), search)
    return version_directory


def _load_seq2seq(path: Path) -> "Seq2Seq":
    from keras_align.models import Seq2Seq
    from keras_align.training.run_directory import open_model

    model = open_model(path)
    if not isinstance(model, Seq2Seq):
        raise UserError(f"{path} contains neither a translator nor a captioner.")
    return model


def _merge_search_options(beam_size: int | None, search: Mapping[str, Any]) -> dict[str, Any]:
    return dict(search) if beam_size is None else {"beam_size": beam_size, **search}


def _require_exported_options(path: Path, manifest: Manifest, search: Mapping[str, Any]) -> None:
    """Rejects search options other than those that are built into the export's graph."""
    if manifest.search is None:
        return
    if manifest.is_sampling and "beam_size" in search and not search.keys() & SAMPLING_OPTIONS:
        # For a run, `beam_size` alone turns sampling off.
        raise UserError(f"{path} was exported with sampling; export again to use beam {search['beam_size']}.")
    for name, value in search.items():
        exported_value = manifest.search.get(name)
        if value == exported_value or not (value or exported_value):  # an older export lacks the options that are off
            continue
        label = "beam" if name == "beam_size" else name
        raise UserError(f"{path} was exported with {label} {exported_value}; export again to use {label} {value}.")
