"""Training the semantic relation classifier."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_align.arguments import require_positive, require_range
from keras_align.data.regions.relations import Relation, list_objects, read_relations, relation_class_ids
from keras_align.errors import UserError
from keras_align.files import atomic_write, read_versioned_json, write_versioned_json
from keras_align.layers import RelationClassifier
from keras_align.models.saving import load_model
from keras_align.training.console import log_to_stderr
from keras_align.training.output_directory import lock_directory, require_empty_directory
from keras_align.types import FilePath, Tensor

_logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_MODEL_FILE_NAME = "relations.keras"
_MANIFEST_FILE_NAME = "relations.json"
_VALIDATION_FRACTION = 0.1
_BATCH_SIZE = 256
_LEARNING_RATE = 5e-3
_WEIGHT_DECAY = 0.1
_BOX_JITTER = 0.05  # as a fraction of a box's size: a detector's boxes are less exact than an annotator's


class ObjectPairs(NamedTuple):
    """P (subject, object) pairs.

    Attributes:
        boxes: The two boxes of each pair (P, 2, 4).
        classes: Their class ids (P, 2).
        labels: The predicate of each pair (P,); 0 for no relation.
    """

    boxes: np.ndarray
    classes: np.ndarray
    labels: np.ndarray

    def select_rows(self, rows: np.ndarray) -> "ObjectPairs":
        """Returns the pairs at `rows`, which are indices or a boolean mask."""
        return ObjectPairs(*(column[rows] for column in self))


def collect_object_pairs(images: Sequence[Sequence[Relation]], classifier: RelationClassifier) -> ObjectPairs:
    """Returns each relation that has one of the classifier's predicates, and each pair without any annotation."""
    label_by_predicate = {predicate: label for label, predicate in enumerate(classifier.predicates, start=1)}
    objects = []
    labels = []
    for relations in images:
        for subject, predicate, object_ in relations:
            if predicate in label_by_predicate:
                objects += [subject, object_]
                labels.append(label_by_predicate[predicate])
        annotated_pairs = {(subject, object_) for subject, _, object_ in relations}
        for pair in itertools.permutations(list_objects(relations), 2):
            if pair not in annotated_pairs:
                objects += pair
                labels.append(0)
    class_ids = relation_class_ids([object_.name for object_ in objects], classifier.class_names)
    return ObjectPairs(
        np.array([object_.box for object_ in objects], np.float32).reshape(-1, 2, 4),
        np.array(class_ids, np.int32).reshape(-1, 2),
        np.array(labels, np.int32),
    )


def train_relations(
    annotations: FilePath,
    out: FilePath,
    epochs: int = 20,
    num_predicates: int = 20,
    none_ratio: float = 2.0,
    class_dropout: float = 0.15,
    seed: int = 0,
    verbose: bool = True,
) -> RelationClassifier:
    """Trains and saves a relation classifier. A tenth of the images is held out for validation.

    Args:
        annotations: A JSON file in the layout of Visual Relationship Detection.
        out: The output directory, which must be new or empty.
        epochs: The number of passes over the relations.
        num_predicates: The number of most frequent predicates to learn.
        none_ratio: Unannotated pairs sampled per relation in each epoch. A higher ratio gives sparser graphs.
        class_dropout: The fraction of object classes that is replaced by the unknown class.
        seed: Seed of the split, the initial weights and the sampling.
        verbose: Whether to write the data's counts and the validation scores to stderr.

    Returns:
        The trained classifier.
    """
    require_positive(epochs=epochs, num_predicates=num_predicates)
    require_range("none_ratio", none_ratio, above=0, below=math.inf)
    require_range("class_dropout", class_dropout, minimum=0, below=1)
    output_directory = Path(out)
    with lock_directory(output_directory), log_to_stderr(verbose):
        require_empty_directory(output_directory)
        keras.utils.set_random_seed(seed)
        rng = np.random.default_rng(seed)
        training_images, validation_images = _read_and_split(annotations, rng)
        classifier = _create_classifier(training_images, num_predicates)
        boxes = keras.Input((None, 4), name="boxes")
        classes = keras.Input((None,), dtype="int32", name="classes")
        model = keras.Model([boxes, classes], classifier(boxes, classes))
        training_pairs = collect_object_pairs(training_images, classifier)
        _fit_classifier(classifier, training_pairs, epochs, none_ratio, class_dropout, rng)

        scores = evaluate_relations(classifier, collect_object_pairs(validation_images, classifier))
        settings = {"epochs": epochs, "none_ratio": none_ratio, "class_dropout": class_dropout, "seed": seed}
        with atomic_write(output_directory / _MODEL_FILE_NAME) as temporary_path:
            model.save(temporary_path)
        manifest = {"settings": settings, "validation": scores}
        write_versioned_json(output_directory / _MANIFEST_FILE_NAME, manifest, _FORMAT_VERSION)
        _logger.info("Validation: %s", ", ".join(f"{name} {value:.3f}" for name, value in scores.items()))
    return classifier


def load_relations(run: FilePath) -> RelationClassifier:
    """Loads a relation classifier.

    Args:
        run: The output directory of `train_relations`.

    Returns:
        The trained classifier.
    """
    manifest_path = Path(run) / _MANIFEST_FILE_NAME
    model_path = Path(run) / _MODEL_FILE_NAME
    if not manifest_path.is_file():
        raise UserError(f"{run} has no {_MANIFEST_FILE_NAME}; create it with `keras-align train-relations`.")
    read_versioned_json(manifest_path, _FORMAT_VERSION)
    classifier = load_model(model_path).layers[-1]
    if not isinstance(classifier, RelationClassifier):
        raise UserError(f"{model_path} does not hold a relation classifier.")
    return classifier


def predict_probabilities(classifier: RelationClassifier, pairs: ObjectPairs) -> np.ndarray:
    """Returns the probabilities (P, 1 + len(predicates)) of no relation and of each predicate."""
    logits = _PairScorer(classifier)((pairs.boxes, pairs.classes))
    return keras.ops.convert_to_numpy(keras.ops.softmax(logits))


def evaluate_relations(classifier: RelationClassifier, pairs: ObjectPairs) -> dict[str, float]:
    """Returns the predicate accuracy, and the fractions of related and of unrelated pairs with P(none) < 0.5."""
    probabilities = predict_probabilities(classifier, pairs)
    is_related = pairs.labels > 0
    is_correct = probabilities[:, 1:].argmax(axis=1) + 1 == pairs.labels
    has_edge = probabilities[:, 0] < 0.5
    outcomes = {
        "accuracy": is_correct[is_related],
        "edges_on_related": has_edge[is_related],
        "edges_on_unrelated": has_edge[~is_related],
    }
    return {name: float(values.mean()) for name, values in outcomes.items() if len(values)}


def _read_and_split(
    annotations: FilePath, rng: np.random.Generator
) -> tuple[list[list[Relation]], list[list[Relation]]]:
    """Returns the relations of each training image, and of each validation image."""
    images = [relations for _, relations in sorted(read_relations(annotations).items()) if relations]
    if len(images) < 2:
        raise UserError(f"{annotations} must have relations in at least two images; it has them in {len(images)}.")
    images = [images[index] for index in rng.permutation(len(images))]
    validation_count = math.ceil(_VALIDATION_FRACTION * len(images))
    return images[validation_count:], images[:validation_count]


def _create_classifier(images: Sequence[Sequence[Relation]], num_predicates: int) -> RelationClassifier:
    predicate_counts = Counter(relation.predicate for relations in images for relation in relations)
    frequent_counts = dict(predicate_counts.most_common(num_predicates))
    skipped_count = predicate_counts.total() - sum(frequent_counts.values())
    if skipped_count:
        _logger.warning(
            "Skipped %s of %s training relations, whose predicates are not among the %s most frequent.",
            f"{skipped_count:,}",
            f"{predicate_counts.total():,}",
            num_predicates,
        )
    class_names = sorted({object_.name for relations in images for object_ in list_objects(relations)})
    return RelationClassifier(class_names, list(frequent_counts))


class _PairScorer(keras.Model):
    """Scores only the given pairs, whereas the layer's `call` scores all pairs of an image's regions."""

    def __init__(self, classifier: RelationClassifier) -> None:
        super().__init__(name="pair_scorer")
        self.classifier = classifier

    def call(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        boxes, classes = inputs
        return self.classifier.score_pairs(boxes[:, 0], classes[:, 0], boxes[:, 1], classes[:, 1])


def _fit_classifier(
    classifier: RelationClassifier,
    pairs: ObjectPairs,
    epochs: int,
    none_ratio: float,
    class_dropout: float,
    rng: np.random.Generator,
) -> None:
    related_rows = np.flatnonzero(pairs.labels)
    unrelated_rows = np.flatnonzero(pairs.labels == 0)
    negative_count = round(none_ratio * len(related_rows)) if len(unrelated_rows) else 0
    step_count = epochs * math.ceil((len(related_rows) + negative_count) / _BATCH_SIZE)

    def generate_batches() -> Iterator[tuple[Any, np.ndarray]]:
        for _ in range(epochs):
            negative_rows = np.resize(rng.permutation(unrelated_rows), negative_count)
            rows = rng.permutation(np.concatenate([related_rows, negative_rows]))
            for start in range(0, len(rows), _BATCH_SIZE):
                boxes, classes, labels = pairs.select_rows(rows[start : start + _BATCH_SIZE])
                box_sizes = np.tile(boxes[..., 2:] - boxes[..., :2], 2)
                boxes = boxes + _BOX_JITTER * box_sizes * rng.uniform(-1, 1, boxes.shape).astype(np.float32)
                classes = classes * (rng.random(classes.shape) >= class_dropout)
                yield (boxes, classes), labels

    scorer = _PairScorer(classifier)
    learning_rate = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, step_count)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    scorer.compile(keras.optimizers.AdamW(learning_rate, _WEIGHT_DECAY), loss)
    scorer.fit(generate_batches(), steps_per_epoch=step_count, shuffle=False, verbose=0)
