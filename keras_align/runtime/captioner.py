"""Image captioning around any search function."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .batching import stack_padded
from .errors import UserError, collect_texts, raise_after_results
from .images import read_image, resize_to_pixels
from .metadata import Metadata
from .seeds import SEED_INPUT, derive_seed, resolve_seed
from .sessions import get_cpu_count, load_export
from .tokenizer import Tokenizer
from .types import Arrays, RunFunction

ReadRegions = Callable[[Path], Arrays]


class Caption(NamedTuple):
    """The best result for one image.

    Attributes:
        text: The caption, as one line.
        inputs: This image's row of each input of the model; empty for an invalid image.
        outputs: This result's row of each output of the search; empty for an invalid image.
        error: Why the image was not captioned, or `None`.
    """

    text: str
    inputs: Arrays
    outputs: Arrays
    error: str | None = None

    @property
    def finished(self) -> bool:
        """False if the search stopped at its length limit."""
        return bool(self.outputs.get("finished", True))


class Captioner:
    """Captions image files with any search function: decodes, resizes, batches and keeps the order.

    Args:
        search: Maps a batch of the model's inputs to the outputs of the search, each with leading axes (B, N).
        tokenizer: The model's tokenizer.
        inputs: The names of the model's inputs.
        metadata: The model's metadata.
        batch_size: The limit on the number of images per call of `search`.
        is_sampling: Whether `search` takes each row's seed, int32 (B,), as the further input `seed`.
    """

    def __init__(
        self,
        search: RunFunction,
        tokenizer: Tokenizer,
        inputs: Iterable[str],
        metadata: Mapping[str, Any],
        batch_size: int = 8,
        is_sampling: bool = False,
    ) -> None:
        if batch_size < 1:
            raise UserError(f"`batch_size` must be at least 1. Received: {batch_size=}")
        self.search = search
        self.tokenizer = tokenizer
        self.inputs = list(inputs)
        self.metadata = Metadata.from_dict(metadata)
        self.batch_size = batch_size
        self.is_sampling = is_sampling
        if "image" in self.inputs and self.metadata.image_side is None:
            raise UserError("`metadata['image_side']` must be set, so that images can be resized for the model.")

    @classmethod
    def load(cls, path: str | os.PathLike[str], batch_size: int = 8, provider: str | None = None) -> "Captioner":
        """Opens an ONNX or LiteRT export.

        Args:
            path: The export's `model.onnx` or `model.tflite`.
            batch_size: The limit on the number of images per batch.
            provider: ONNX Runtime's execution provider, such as "CUDAExecutionProvider"; by default the CPU's.

        Returns:
            The captioner.
        """
        session, tokenizer, manifest = load_export(path, get_cpu_count(), provider)
        manifest.get_source_spec().require_captioner()
        return cls(session, tokenizer, manifest.source_inputs, manifest.metadata, batch_size, manifest.is_sampling)

    def caption(
        self, paths: Iterable[str | os.PathLike[str]], regions: ReadRegions | None = None, seed: int | None = None
    ) -> list[str]:
        """Captions image files.

        Args:
            paths: The image files.
            regions: For a region model, a function from an image's path to the model's other inputs.
            seed: For sampling: with an image's position, it determines that image's random numbers. By default random.

        Returns:
            One caption per image.

        Raises:
            InvalidItemsError: If any image is invalid. Its `results` holds the captions of all the others.
        """
        return collect_texts(self.stream(paths, regions, seed))

    def stream(
        self, paths: Iterable[str | os.PathLike[str]], regions: ReadRegions | None = None, seed: int | None = None
    ) -> Iterator[Caption]:
        """Captions image files lazily, with their scores and alignments.

        Args:
            paths: The image files.
            regions: For a region model, a function from an image's path to the model's other inputs.
            seed: For sampling: with an image's position, it determines that image's random numbers. By default random.

        Returns:
            An iterator with one result per image, in order. An invalid image's result is empty and has an `error`,
            and the iterator then raises `InvalidItemsError` after its last result.
        """
        if isinstance(paths, str | os.PathLike):
            raise UserError(f"`paths` must be a list of image files, not one path. Received: paths={paths!r}")
        if regions is None and self.inputs != ["image"]:
            raise UserError("This model takes regions: use `keras-align caption` with --regions, or pass `regions`.")
        first_seed = resolve_seed(seed, self.is_sampling)
        remaining_paths = ((Path(path), derive_seed(first_seed, index)) for index, path in enumerate(paths))
        batches = iter(lambda: list(itertools.islice(remaining_paths, self.batch_size)), [])
        captions = (caption for batch in batches for caption in self._caption_batch(batch, regions))
        return raise_after_results(captions, "images")

    def _caption_batch(self, batch: list[tuple[Path, int]], regions: ReadRegions | None) -> list[Caption]:
        paths, seeds = zip(*batch, strict=True)
        captions = {}
        inputs_by_index = {}
        for index, path in enumerate(paths):
            try:
                inputs_by_index[index] = self._read_inputs(path, regions)
            except UserError as error:
                captions[index] = Caption("", {}, {}, str(error))
        if inputs_by_index:
            rows = inputs_by_index.values()
            batch_inputs = {name: stack_padded([inputs[name] for inputs in rows]) for name in self.inputs}
            if self.is_sampling:
                batch_inputs[SEED_INPUT] = np.array([seeds[index] for index in inputs_by_index], np.int32)
            outputs = self.search(batch_inputs)
            for row, (index, inputs) in enumerate(inputs_by_index.items()):
                best_outputs = {name: values[row, 0] for name, values in outputs.items()}
                captions[index] = Caption(self.tokenizer.decode(best_outputs["ids"].tolist()), inputs, best_outputs)
        return [captions[index] for index in range(len(paths))]

    def _read_inputs(self, path: Path, regions: ReadRegions | None) -> Arrays:
        inputs = {}
        if "image" in self.inputs:
            inputs["image"] = resize_to_pixels(read_image(path), self.metadata["image_side"])
        if regions is not None:
            inputs |= regions(path)
        return inputs
