"""The ONNX exporter."""

from collections.abc import Mapping
from pathlib import Path

from keras_align.exporting.exporter import SingleFileExporter
from keras_align.exporting.onnx import conversion
from keras_align.exporting.samples import Axis
from keras_align.exporting.verification import ExportVerifier
from keras_align.runtime.manifest import MeasuredError
from keras_align.runtime.sessions import OnnxSession


class OnnxExporter(SingleFileExporter):
    """Writes `model.onnx`."""

    format_name = "onnx"
    file_name = "model.onnx"

    _axis_names: Mapping[Axis, str] | None = None

    def write(self, staging_directory: Path, verifier: ExportVerifier) -> MeasuredError:
        self._axis_names = verifier.name_dynamic_axes()
        return super().write(staging_directory, verifier)

    def convert(self, model_path: Path) -> None:
        # The runtimes that need static shapes lack the operators of newer opsets.
        opset = self.options.opset or (conversion.OPSET if self.options.static_shape else None)
        model_path.write_bytes(
            conversion.convert(self._converted_function, self.options.quantize, opset, self._axis_names)
        )

    def open_session(self, model_path: Path) -> OnnxSession:
        return OnnxSession(model_path)
