"""The command line of an export's `runner.py`."""

import argparse
import sys

from .captioner import Captioner
from .console import (
    format_user_error,
    read_input_chunks,
    require_stdout,
    terminate_on_interrupt,
    write_caption,
    write_translation,
)
from .translator import Translator


def main() -> None:
    """Translates or captions as `sys.argv` specifies. The exit status is 1 if any input was invalid."""
    arguments = _parse_arguments()
    try:
        require_stdout()
        with terminate_on_interrupt():
            if arguments.images:
                _caption_images(arguments.model, arguments.images, arguments.provider, arguments.seed)
            else:
                _translate_input(
                    arguments.model, arguments.input, arguments.split_sentences, arguments.provider, arguments.seed
                )
    except BrokenPipeError:
        sys.exit(1)  # the reader has exited, as `head` does
    except Exception as error:
        message = format_user_error(error)
        if message is None:
            raise
        sys.exit(f"Error: {message}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Translates text, one output line per input line, or captions images.")
    parser.add_argument("model", help="model.onnx or model.tflite")
    parser.add_argument("images", nargs="*", help="for a captioner: the image files")
    parser.add_argument("--input", action="append", help="a plain or .gz text file (default: standard input)")
    parser.add_argument("--provider", action="append", help="an ONNX execution provider, such as CUDAExecutionProvider")
    parser.add_argument("--seed", action="append", type=int, help="for a sampling export: the seed (default: random)")
    for option, value, description in (
        ("--split-sentences", True, "translate each sentence of a line separately (default: the export's setting)"),
        ("--no-split-sentences", False, "translate each line whole"),
    ):
        parser.add_argument(option, dest="split_sentences", action="append_const", const=value, help=description)
    arguments = parser.parse_args()
    translation_options = {"input": "--input", "split_sentences": "--split-sentences/--no-split-sentences"}
    for name, option in {**translation_options, "provider": "--provider", "seed": "--seed"}.items():
        values = getattr(arguments, name) or []
        if len(values) > 1:
            parser.error(f"{option} was given {len(values)} times, but takes one value.")
        if values and arguments.images and name in translation_options:
            parser.error(f"{option} applies to translation, not to image files.")
        setattr(arguments, name, values[0] if values else None)
    return arguments


def _translate_input(
    model_path: str, input_path: str | None, split_sentences: bool | None, provider: str | None, seed: int | None
) -> None:
    chunks = read_input_chunks(input_path)
    translator = Translator.load(model_path, split_sentences=split_sentences, provider=provider)
    for line_number, translation in enumerate(translator.stream_chunks(chunks, seed=seed), start=1):
        write_translation(line_number, translation)


def _caption_images(model_path: str, image_paths: list[str], provider: str | None, seed: int | None) -> None:
    for index, caption in enumerate(Captioner.load(model_path, provider=provider).stream(image_paths, seed=seed)):
        write_caption(image_paths[index], caption)
