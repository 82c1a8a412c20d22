"""Training a captioner on captioned images."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_align import layers, models
from keras_align.data import CaptionedImage, CaptionSplits, Examples, RegionFile
from keras_align.errors import UserError
from keras_align.metrics import cider
from keras_align.runtime.source_spec import SourceKind
from keras_align.runtime.tokenizer import MAX_PIECES
from keras_align.text import Tokenizer
from keras_align.training.options import TrainingOptions
from keras_align.training.task import Task, train
from keras_align.training.tasks.caption_examples import CaptionExamples, ImageSet
from keras_align.training.tasks.captioner_factory import CaptionerFactory
from keras_align.training.tasks.initial_model import (
    Architecture,
    get_model_settings,
    get_tokenizer,
    load_parent_model,
    validate_model_arguments,
)
from keras_align.training.tasks.self_critical import (
    SELF_CRITICAL_LEARNING_RATE,
    SelfCriticalExamples,
    make_self_critical_model,
)
from keras_align.types import FilePath
from keras_align.vision import FeatureCache
from keras_align.vision.pixel_cache import PixelCache

_logger = logging.getLogger(__name__)

_DEFAULT_VOCABULARY_SIZE = 3000
_VALIDATION_BATCH_SIZE = 128


def train_captioner(
    architecture: Architecture,
    images: CaptionSplits,
    folder: FilePath,
    backbone: FilePath | keras.Model | None = None,
    regions: RegionFile | None = None,
    relations: layers.RelationClassifier | None = None,
    options: TrainingOptions | None = None,
    vocabulary_size: int | None = None,
    image_side: int | None = None,
    resume: bool = False,
    verbose: bool = True,
    init_from: FilePath | None = None,
    self_critical: bool = False,
    **model_options: Any,
) -> models.Seq2Seq:
    """Learns a vocabulary and trains a captioner into a run directory.

    Args:
        architecture: A name from `ka.models.CAPTIONERS`, or a function from a tokenizer to a `Seq2Seq`. The function
            also receives those of `grid`, `class_names`, `feature_width`, `semantic` and `image_side` that it names,
            where they apply. docs/guides/captioner.md names its encoder's inputs. With `init_from`, `None` or
            the name of that run's model.
        images: From `ka.data.read_captions`. The test images are not used.
        folder: The run directory. It must be new or empty unless `resume` is true.
        backbone: Anything that `ka.vision.load_backbone` takes. It stays frozen, and its features are cached.
        regions: From `ka.data.read_regions`, for the region models.
        relations: A classifier from `load_relations`, for the semantic graph.
        options: The training options; by default `TrainingOptions()`.
        vocabulary_size: The maximum number of tokens to learn; by default 3,000.
        image_side: The height and width that images are resized to; by default the backbone's or the model's.
        resume: Whether to continue from the directory's checkpoint, if it has one. The settings and the data must be
            the same.
        verbose: Whether to write progress to stderr.
        init_from: A run to fine-tune. Its model, backbone and vocabulary are kept, and its weights are a candidate
            for the best model.
        self_critical: Whether to fine-tune on CIDEr-D instead of cross-entropy. Requires `init_from`.
        **model_options: Passed to `ka.models.build`, or to the `architecture` function.

    Returns:
        The model with the best validation CIDEr-D, its backbone included.
    """
    if self_critical and init_from is None:
        raise UserError("`self_critical` requires a run to start from (--init-from).")
    new_model_arguments = {
        "backbone": backbone,
        "relations": relations,
        "vocabulary_size": vocabulary_size,
        "image_side": image_side,
        **model_options,
    }
    validate_model_arguments(architecture, models.CAPTIONERS, init_from, new_model_arguments)
    max_vocabulary_size = _DEFAULT_VOCABULARY_SIZE if vocabulary_size is None else vocabulary_size
    factory = None
    if init_from is not None:
        saved_model = load_parent_model(init_from, architecture, is_captioner=True)
        parent_model, parent_backbone = models.without_backbone(saved_model)
    elif architecture is not None:
        factory = CaptionerFactory(architecture, backbone, regions, relations, image_side, model_options)
    cleanup = contextlib.ExitStack()

    def get_backbone() -> keras.Model | None:
        return parent_backbone if factory is None else factory.backbone

    def build_model() -> models.Seq2Seq:
        if factory is None:
            return make_self_critical_model(parent_model) if self_critical else parent_model
        captions = (caption for image in images.train for caption in image.captions)
        return factory.build_model(Tokenizer.learn(captions, max_vocabulary_size))

    @functools.cache
    def get_cache(pixel_side: int | None) -> FeatureCache | PixelCache | None:
        frozen_backbone = get_backbone()
        if frozen_backbone is not None:
            return FeatureCache(frozen_backbone)
        return None if pixel_side is None else cleanup.enter_context(contextlib.closing(PixelCache(pixel_side)))

    def create_image_set(split: Sequence[CaptionedImage], model: models.Seq2Seq) -> ImageSet:
        if len(model.encoder.inputs) > 1 and regions is None:
            raise UserError(f"{model.name} requires regions: pass --regions FILE.")
        pixel_side = model.encoder.inputs[0].shape[1] if model.source_spec.kind == SourceKind.IMAGE else None
        return ImageSet(split, model, get_cache(pixel_side), regions, verbose)

    def create_examples(model: models.Seq2Seq) -> Examples:
        examples = CaptionExamples(create_image_set(images.train, model), get_tokenizer(model))
        if regions is not None and any(regions.needs_id(str(image.path), image.id) for image in images.train):
            model.metadata = dataclasses.replace(model.metadata, ids_differ_from_file_names=True)
        max_length = min(MAX_PIECES, int(1.25 * examples.lengths.max()) + 1)
        if init_from is not None:  # the model can still generate captions as long as its parent's
            max_length = max(max_length, model.search.max_length)
        model.search = dataclasses.replace(model.search, max_length=max_length, max_length_ratio=None)
        return SelfCriticalExamples(examples, model) if self_critical else examples

    def create_validator(model: models.Seq2Seq) -> Callable[[], float] | None:
        # CIDEr-D weights n-grams by inverse document frequency, which is zero if all references are the same.
        if len({frozenset(image.captions) for image in images.validation}) > 1:
            return _create_cider_validator(model, create_image_set(images.validation, model))
        if images.validation:
            _logger.warning("Not validating: CIDEr-D needs at least two validation images with different captions.")
        return None

    def attach_backbone(model: models.Seq2Seq) -> models.Seq2Seq:
        frozen_backbone = get_backbone()
        return model.with_changes() if frozen_backbone is None else models.with_backbone(model, frozen_backbone)

    validation_captions = [(image.name, image.captions) for image in images.validation]
    settings = {
        **get_model_settings(architecture, init_from, max_vocabulary_size, model_options),
        "self_critical": self_critical,
        "image_side": image_side,
        "semantic_graph": relations is not None,
        "relation_classifier": None if relations is None else _hash_weights(relations),
        "validation_data": hashlib.sha256(json.dumps(validation_captions).encode()).hexdigest(),
    }
    task = Task(
        settings,
        build_model,
        create_examples,
        create_validator,
        metric="CIDEr-D",
        deliver=attach_backbone,
        peak_rate=SELF_CRITICAL_LEARNING_RATE if self_critical else None,
        describe=lambda examples, run: _log_splits(images),
        is_fine_tuning=init_from is not None,
    )
    with cleanup:
        return train(task, folder, options, resume, verbose)


def _hash_weights(layer: keras.Layer) -> str:
    return hashlib.sha256(b"".join(weight.tobytes() for weight in layer.get_weights())).hexdigest()


def _log_splits(images: CaptionSplits) -> None:
    counts = (f"{len(split):,}" for split in (images.train, images.validation, images.test))
    _logger.info("%s training images, %s validation images, %s test images (unused)", *counts)
    _logger.info("First training example: %r -> %.200r", images.train[0].name, images.train[0].captions[0])


def _create_cider_validator(model: models.Seq2Seq, image_set: ImageSet) -> Callable[[], float]:
    tokenizer = get_tokenizer(model)
    rows = range(len(image_set))

    def generate_captions(batch_rows: range) -> list[str]:
        results = model.generate(image_set.load_inputs(batch_rows))
        return [tokenizer.decode(ids.tolist()) for ids in results["ids"][:, 0]]

    def compute_cider() -> float:
        captions = []
        for start in rows[::_VALIDATION_BATCH_SIZE]:
            captions += generate_captions(rows[start : start + _VALIDATION_BATCH_SIZE])
        return cider(captions, [image.captions for image in image_set.images]).score

    generate_captions(rows[:1])  # traces the search now, so that the first validation's duration excludes that
    return compute_cider
