"""The pip requirements file that lists what running an ONNX or LiteRT export needs."""

from pathlib import Path

import onnx

from keras_align.runtime.manifest import Manifest

# The oldest tested ONNX Runtime for each opset, up to the key. 1.23 loads opset 23, but fails in `Attention`.
_ONNX_RUNTIME_VERSIONS = {21: "1.20", 22: "1.22", 23: "1.24"}
_LITERT_REQUIREMENT = "ai-edge-litert>=2.1"
_FORMAT_NAMES = {".onnx": "onnx", ".tflite": "litert"}


def get_requirements_path(model_path: Path) -> Path:
    """Returns the file of `model_path`'s format. A user's own `requirements.txt` may be in the same directory."""
    return model_path.with_name(f"requirements-{_FORMAT_NAMES[model_path.suffix]}.txt")


def build_requirements(model_path: Path, manifest: Manifest) -> bytes:
    """Returns the content of the requirements file.

    Args:
        model_path: The ONNX or LiteRT file.
        manifest: Its manifest.
    """
    requirements = [_get_onnx_runtime_requirement(model_path) if model_path.suffix == ".onnx" else _LITERT_REQUIREMENT]
    requirements.append("numpy>=1.26")
    if manifest.tokenizer is not None:
        requirements.append("sentencepiece>=0.2")
        requirements.append("sentencex>=1.0.28" if manifest.get_source_spec().is_text else "pillow>=11.2")
    header = f"# To run {model_path.name}: pip install -r {get_requirements_path(model_path).name}"
    return "".join(f"{line}\n" for line in (header, *sorted(requirements))).encode()


def _get_onnx_runtime_requirement(model_path: Path) -> str:
    model = onnx.load(model_path, load_external_data=False)
    opset = max(entry.version for entry in model.opset_import if not entry.domain)
    version = next(version for max_opset, version in _ONNX_RUNTIME_VERSIONS.items() if opset <= max_opset)
    return f"onnxruntime>={version}"
