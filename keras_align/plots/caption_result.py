"""Extracts the arguments of `plot_caption` from a captioner's result."""

import numpy as np
from PIL import Image

from keras_align.errors import UserError
from keras_align.plots.caption import plot_caption
from keras_align.plots.caption_panels import Relation
from keras_align.runtime.captioner import Caption, Captioner
from keras_align.runtime.metadata import Metadata
from keras_align.text.piece_groups import group_into_words
from keras_align.types import FilePath


def plot_caption_result(image: Image.Image, caption: Caption, captioner: Captioner, path: FilePath) -> None:
    """Plots the attention of each word of a caption, which is the mean over the word's pieces.

    Args:
        image: The captioned image.
        caption: A result of `Captioner.stream`.
        captioner: The captioner that produced it.
        path: The output file.
    """
    ids = caption.outputs["ids"][: caption.outputs["lengths"] - int(caption.outputs["finished"])].tolist()
    words = group_into_words(ids, captioner.tokenizer)
    weights = words.compute_mean_matrix() @ caption.outputs["alignment"][: len(ids)]
    if not weights.any():
        raise UserError("There is nothing to plot: this model has no attention, or the caption is empty.")
    metadata = captioner.metadata
    if "boxes" not in caption.inputs:
        grid_shape = metadata.attention_grid or [round(weights.shape[1] ** 0.5), -1]
        plot_caption(image, words.labels, weights.reshape(len(weights), *grid_shape), path)
        return
    weights = weights[:, : caption.inputs["region_count"]]
    boxes = caption.inputs["boxes"] * np.tile(np.divide(image.size, caption.inputs["image_size"]), 2)
    class_names = ["", *(metadata.class_names or ())]
    box_names = [class_names[class_id] for class_id in caption.inputs["classes"]]
    relations = _list_relations(caption, metadata, weights.sum(axis=0))
    plot_caption(image, words.labels, weights, path, boxes, box_names, relations)


def _list_relations(caption: Caption, metadata: Metadata, region_weights: np.ndarray) -> list[Relation]:
    """Returns the edges of the first graph, which is the semantic one if there are two, most attended first."""
    if not metadata.relation_names:
        return []
    output_name, label_names = next(iter(metadata.relation_names.items()))
    edge_labels = caption.outputs[output_name]
    edges = sorted(np.argwhere(edge_labels).tolist(), key=lambda edge: -region_weights[edge].prod())
    return [(subject, object_, label_names[edge_labels[subject, object_] - 1]) for subject, object_ in edges]
