"""The LiteRT exporter."""

from pathlib import Path

from keras_align.exporting.exporter import SingleFileExporter
from keras_align.exporting.litert import conversion
from keras_align.runtime.sessions import LiteRTSession


class LiteRTExporter(SingleFileExporter):
    """Writes `model.tflite`."""

    format_name = "litert"
    file_name = "model.tflite"

    def convert(self, model_path: Path) -> None:
        model_path.write_bytes(conversion.convert(self._converted_function, self.options.quantize))

    def open_session(self, model_path: Path) -> LiteRTSession:
        return LiteRTSession(model_path)
