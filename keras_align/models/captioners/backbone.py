"""Attaching and detaching a backbone. A captioner trains on cached features and is saved with its backbone."""

import dataclasses

import keras

from keras_align.errors import UserError
from keras_align.models.seq2seq import IMAGE_ENCODER_NAME, Seq2Seq


def with_backbone(model: Seq2Seq, backbone: keras.Model) -> Seq2Seq:
    """Puts `backbone` in front of a captioner's encoder.

    Args:
        model: A captioner whose first input is a feature grid.
        backbone: A model from uint8 pixels (B, side, side, 3) to that grid.

    Returns:
        A model that shares the weights of both and whose first input is `image`.
    """
    features, *other_inputs = model.encoder.inputs
    if features.shape != backbone.output.shape:
        raise UserError(f"The model reads features {features.shape}, but the backbone gives {backbone.output.shape}.")
    image = keras.Input(backbone.input.shape[1:], dtype="uint8", name="image")
    other_inputs = [keras.Input(x.shape[1:], dtype=x.dtype, name=x.name) for x in other_inputs]
    outputs = model.encoder(keras.tree.pack_sequence_as(model.encoder.input, [backbone(image), *other_inputs]))
    encoder = keras.Model([image, *other_inputs] if other_inputs else image, outputs, name=IMAGE_ENCODER_NAME)
    return model.with_changes(encoder=encoder, metadata=dataclasses.replace(model.metadata, image_side=image.shape[1]))


def without_backbone(model: Seq2Seq) -> tuple[Seq2Seq, keras.Model | None]:
    """Inverts `with_backbone`.

    Args:
        model: Any captioner.

    Returns:
        The model that takes features, and the backbone; or `model` and `None` if it has no backbone.
    """
    if not model.source_spec.has_backbone:
        return model, None
    backbone, encoder = (layer for layer in model.encoder.layers if isinstance(layer, keras.Model))
    return model.with_changes(encoder=encoder), backbone
