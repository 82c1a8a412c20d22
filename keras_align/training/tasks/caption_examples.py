"""Captioned images as training examples."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_align.data import CaptionedImage, RegionFile, RegionInputs
from keras_align.data.examples import Batch, batch_indices_by_length, shift_labels_right
from keras_align.errors import UserError
from keras_align.models import Seq2Seq
from keras_align.runtime.batching import stack_padded
from keras_align.runtime.tokenizer import require_token_count
from keras_align.text import Tokenizer
from keras_align.types import Arrays
from keras_align.vision import FeatureCache
from keras_align.vision.pixel_cache import PixelCache

_logger = logging.getLogger(__name__)


class ImageSet:
    """A model's encoder inputs for a list of images. Features stay on disk until a batch needs them.

    Args:
        images: The images, whose indices are the rows.
        model: The captioner, without its backbone.
        cache: Supplies the encoder's first input; `None` if that is `region_features`.
        regions: Supplies the region inputs, if the model has any.
        verbose: Whether to draw a progress bar while the cache is filled.
    """

    def __init__(
        self,
        images: Sequence[CaptionedImage],
        model: Seq2Seq,
        cache: FeatureCache | PixelCache | None,
        regions: RegionFile | None,
        verbose: bool = False,
    ) -> None:
        self.images = images
        self.cache = cache
        self.input_names = [tensor.name for tensor in model.encoder.inputs]
        self.region_inputs = None
        if regions is not None:
            self.region_inputs = RegionInputs(regions, self.input_names, model.metadata)
            _check_region_coverage(images, regions)
            if "masks" in self.input_names:
                for image in images:  # reports a corrupt mask now instead of during training
                    self.region_inputs(image.path, image.id)
        self.cache_keys = [] if cache is None else cache.prepare([image.path for image in images], verbose)

    def __len__(self) -> int:
        return len(self.images)

    def compute_digest(self) -> str:
        """Returns a hash of the preprocessing, the regions, the images' bytes and their captions."""
        cache_fingerprint = None if self.cache is None else self.cache.fingerprint
        regions_digest = None if self.region_inputs is None else self.region_inputs.file.digest()
        captions = [(image.name, image.captions) for image in self.images]
        return hashlib.sha256(repr([cache_fingerprint, regions_digest, self.cache_keys, captions]).encode()).hexdigest()

    def load_inputs(self, rows: Sequence[int] | np.ndarray) -> Arrays:
        """Returns the encoder's inputs for the images at `rows`, by name and in the encoder's order."""
        arrays = {}
        if self.cache is not None:
            arrays[self.input_names[0]] = self.cache.read([self.cache_keys[row] for row in rows])
        if self.region_inputs is not None:
            per_image = [self.region_inputs(self.images[row].path, self.images[row].id) for row in rows]
            arrays |= {name: stack_padded([inputs[name] for inputs in per_image]) for name in per_image[0]}
        return {name: arrays[name] for name in self.input_names}


class CaptionExamples:
    """`ka.data.Examples` with one row per caption.

    Args:
        image_set: The images and their captions.
        tokenizer: Encodes the captions.
    """

    def __init__(self, image_set: ImageSet, tokenizer: Tokenizer) -> None:
        self.image_set = image_set
        self.tokenizer = tokenizer
        images = image_set.images
        self.image_indices = np.repeat(np.arange(len(images)), [len(image.captions) for image in images])
        self.captions = [caption for image in images for caption in image.captions]
        self.lengths = np.array([len(tokenizer.encode_target([caption])[0]) for caption in self.captions])
        image_of_longest = images[self.image_indices[self.lengths.argmax()]]
        require_token_count(f"A caption of {image_of_longest.name}", int(self.lengths.max()))

    def __len__(self) -> int:
        return len(self.captions)

    def digest(self) -> str:
        return self.image_set.compute_digest()

    def batch_rows(self, batch_tokens: int, seed: Any) -> Sequence[np.ndarray]:
        return batch_indices_by_length(self.lengths, batch_tokens, seed)

    def batch(self, rows: np.ndarray) -> Batch:
        labels = self.tokenizer.pad(self.tokenizer.encode_target(self.captions[row] for row in rows))
        encoder_inputs = self.image_set.load_inputs(self.image_indices[rows])
        return (*encoder_inputs.values(), shift_labels_right(labels, self.tokenizer.special_ids)), labels


def _check_region_coverage(images: Sequence[CaptionedImage], regions: RegionFile) -> None:
    """Raises `UserError` if `regions` lacks most of `images`, and logs a warning if it lacks some."""
    missing_names = [image.name for image in images if not regions.covers(str(image.path), image.id)]
    if len(missing_names) > max(1, len(images) / 2):
        raise UserError(
            f"{regions.path} has no regions for {len(missing_names):,} of {len(images):,} images, such as "
            f"{missing_names[0]}. Check that it is the regions file of these images."
        )
    if missing_names:
        _logger.warning(
            "%s images have no regions, such as %s; each is treated as one region.",
            f"{len(missing_names):,}",
            missing_names[0],
        )
