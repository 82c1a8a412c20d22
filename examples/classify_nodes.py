"""Classifies the nodes of graphs with `GCNRelationEncoder` on edge lists, and exports the model.

    python examples/classify_nodes.py VRD_DIRECTORY

The directory holds annotations_train.json, annotations_test.json, objects.json and predicates.json of Visual
Relationship Detection (Lu et al., 2016). Each image is a graph. A node is an object, whose features are its box and
whose label is its class; an edge is a relation, such as "wear" or "on".
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_align as ka

WIDTH = 64


def create_graph(relations, class_ids, predicate_ids):
    """Returns the node features, the edge list, the edge labels and the node classes of one image."""
    nodes = list(dict.fromkeys(node for relation in relations for node in (relation.subject, relation.object)))
    boxes = np.array([node.box for node in nodes], "float32")
    sizes = boxes[:, 2:] - boxes[:, :2] + 1
    extent = boxes.max(axis=0)[2:] + 1
    features = np.concatenate([boxes / np.tile(extent, 2), np.log(sizes / extent)], axis=1)
    edge_index = [(nodes.index(relation.subject), nodes.index(relation.object)) for relation in relations]
    edge_labels = [predicate_ids.get(relation.predicate, 0) for relation in relations]
    return features, edge_index, edge_labels, [class_ids.get(node.name, 0) for node in nodes]


def create_dataset(images, class_ids, predicate_ids):
    """Returns the padded inputs, and the classes with -1 at padding."""
    features, edge_index, edge_labels, classes = zip(
        *(create_graph(relations, class_ids, predicate_ids) for relations in images), strict=True
    )
    inputs = {
        "nodes": keras.utils.pad_sequences(features, dtype="float32", padding="post"),
        "edge_index": keras.utils.pad_sequences(edge_index, padding="post"),
        "edge_labels": keras.utils.pad_sequences(edge_labels, padding="post"),
    }
    return inputs, keras.utils.pad_sequences(classes, padding="post", value=-1)


def build_model(class_count, predicate_count):
    nodes = keras.Input((None, 6), name="nodes")
    edge_index = keras.Input((None, 2), dtype="int32", name="edge_index")
    edge_labels = keras.Input((None,), dtype="int32", name="edge_labels")
    x = keras.layers.Dense(WIDTH, activation="relu")(nodes)
    for _ in range(2):
        x = ka.layers.GCNRelationEncoder(predicate_count)(x, edge_index=edge_index, edge_labels=edge_labels)
        x = keras.layers.Dense(WIDTH, activation="relu")(x)
    inputs = {"nodes": nodes, "edge_index": edge_index, "edge_labels": edge_labels}
    return keras.Model(inputs, keras.layers.Dense(class_count)(x))


def remove_edges(inputs):
    return {**inputs, "edge_labels": np.zeros_like(inputs["edge_labels"])}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

training_images, test_images = (
    [relations for relations in ka.data.read_relations(arguments.directory / name).values() if relations]
    for name in ("annotations_train.json", "annotations_test.json")
)
training_relations = [relation for relations in training_images for relation in relations]
class_names = sorted({node.name for relation in training_relations for node in (relation.subject, relation.object)})
predicates = sorted({relation.predicate for relation in training_relations})
class_ids = {name: index for index, name in enumerate(class_names, start=1)}  # 0 is an unknown class
predicate_ids = {name: index for index, name in enumerate(predicates, start=1)}  # 0 is padding
training_inputs, training_classes = create_dataset(training_images, class_ids, predicate_ids)
test_inputs, test_classes = create_dataset(test_images, class_ids, predicate_ids)

for name, transform_inputs in {"no edges": remove_edges, "with edges": dict}.items():
    keras.utils.set_random_seed(0)
    model = build_model(len(class_ids) + 1, len(predicate_ids))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model.compile(keras.optimizers.Adam(1e-2), loss)
    model.fit(transform_inputs(training_inputs), training_classes, batch_size=64, epochs=arguments.epochs, verbose=0)
    predicted_classes = model.predict(transform_inputs(test_inputs), verbose=0).argmax(axis=-1)
    print(f"test accuracy, {name}: {np.mean((predicted_classes == test_classes)[test_classes >= 0]):.3f}")

print("exported:", *ka.export(model, "runs/node-classifier").values())
