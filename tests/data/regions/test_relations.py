"""Reading relation annotations, and training a classifier on them."""

import json

import keras
import numpy as np
import pytest
from click.testing import CliRunner

import keras_align as ka
from keras_align.cli import cli
from keras_align.errors import UserError
from keras_align.training.tasks.relations import collect_object_pairs


def build_object(category, x, y):
    return {"category": category, "bbox": [y, y + 20, x, x + 30]}


def build_relation(subject, predicate, object_):
    return {"subject": subject, "predicate": predicate, "object": object_}


@pytest.fixture(scope="module")
def annotations_path(tmp_path_factory):
    """A person is on the horse below and beside the horse to the right; the horses are unrelated."""
    directory = tmp_path_factory.mktemp("vrd")
    images = {}
    for index, (x, y) in enumerate(np.random.default_rng(0).integers(0, 99, (30, 2)).tolist()):
        person = build_object(0, x, y)
        images[f"{index}.jpg"] = [
            build_relation(person, 0, build_object(1, x, y + 15)),
            build_relation(person, 1, build_object(1, x + 40, y)),
        ]
    images["0.jpg"].append(build_relation(build_object(1, 300, 0), 2, build_object(1, 400, 0)))
    contents = {"train": images, "objects": ["person", "horse"], "predicates": ["on", "beside", "rare"]}
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory / "train.json"


def test_class_names_map_exactly_then_by_synonym_then_to_unknown():
    names = ["Airplane", "aeroplane", "dining_table", "bicycle", "zebra", "couch"]
    assert ka.data.relation_class_ids(names, ["plane", "airplane", "table", "bike"]) == [2, 1, 3, 4, 0, 0]


def test_pair_with_only_a_rare_predicate_is_not_a_negative_example(annotations_path):
    relations = ka.data.read_relations(annotations_path)["0.jpg"]
    assert relations[2] == (("horse", (300, 0, 330, 20)), "rare", ("horse", (400, 0, 430, 20)))
    pairs = collect_object_pairs([relations], ka.layers.RelationClassifier(["person", "horse"], ["on", "beside"]))
    assert np.bincount(pairs.labels).tolist() == [5 * 4 - 3, 1, 1]


@pytest.mark.integration
def test_trained_classifier_generalizes_to_unknown_classes(annotations_path, tmp_path):
    options = ["--annotations", annotations_path, "--out", tmp_path, "--num-predicates", 2, "--epochs", 60]
    command = ["train-relations", *map(str, options)]
    assert CliRunner().invoke(cli, command, catch_exceptions=False).exit_code == 0
    classifier = ka.training.load_relations(tmp_path)
    label_names = np.array(["none", *classifier.predicates])
    boxes = 7 * np.array([[[0, 0, 30, 20], [0, 15, 30, 35], [40, 0, 70, 20]]], np.float32)
    for names in (["man", "horse", "horse"], ["robot", "zebra", "zebra"]):
        classes = np.array([ka.data.relation_class_ids(names, classifier.class_names)])
        labels = label_names[keras.ops.convert_to_numpy(classifier(boxes, classes))[0].argmax(axis=-1)]
        assert labels[~np.eye(3, dtype=bool)].tolist() == ["on", "beside", "none", "none", "none", "none"]
    assert "already holds files" in CliRunner().invoke(cli, command).stderr


def test_missing_run_and_missing_label_names_raise(annotations_path, tmp_path):
    with pytest.raises(UserError, match="train-relations"):
        ka.training.load_relations(tmp_path)
    (tmp_path / "train.json").write_bytes(annotations_path.read_bytes())
    with pytest.raises(UserError, match="'0.jpg', relation 1: .*objects.json"):
        ka.training.train_relations(tmp_path / "train.json", tmp_path / "run")
