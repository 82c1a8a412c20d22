"""Captioners that read a whole image, as a backbone's feature grid or as pixels."""

from typing import Any

import keras

from keras_align import layers
from keras_align.arguments import require_choice, require_positive
from keras_align.layers.core.options import BlockOptions, declare_options
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.cells import CELL_CLASSES
from keras_align.models import stacks
from keras_align.models.components import ModelComponents
from keras_align.models.mask_layers import MaskOf
from keras_align.models.sizes import Size
from keras_align.runtime.metadata import Metadata

GridShape = tuple[int, int, int]  # rows, columns, channels


def build_show_tell(
    embedding: layers.TokenEmbedding,
    size: Size,
    grid: GridShape,
    cell: str = "lstm",
    units: int | None = None,
    every_step: bool = False,
) -> ModelComponents:
    """Builds Show and Tell (Vinyals et al., 2015), which encodes the image as one vector.

    Args:
        embedding: The token embedding.
        size: The model's dimensions.
        grid: The shape of the backbone's features.
        cell: "lstm" or "gru".
        units: The cell's state size. Defaults to twice `size.width`.
        every_step: Whether the cell gets the image vector at every step, or only before the first.

    Returns:
        The encoder and the decoder.
    """
    features = keras.Input(grid, name="features")
    memory = keras.layers.Reshape((1, grid[-1]))(pool_grid(features, size))
    decoder_cell = create_cell(cell, units, size)
    decoder = layers.ShowTellDecoder(embedding, decoder_cell, every_step, size.dropout, name="decoder")
    return ModelComponents(keras.Model(features, (memory, MaskOf()(memory)), name="encoder"), decoder)


def build_show_attend_tell(
    embedding: layers.TokenEmbedding,
    size: Size,
    grid: GridShape,
    cell: str = "lstm",
    units: int | None = None,
    score: str = "additive",
    coverage_weight: float = 1.0,
) -> ModelComponents:
    """Builds Show, Attend and Tell (Xu et al., 2015): gated soft attention over the grid, projected to `units`.

    Args:
        embedding: The token embedding.
        size: The model's dimensions.
        grid: The shape of the backbone's features.
        cell: "lstm" or "gru".
        units: The cell's state size. Defaults to twice `size.width`.
        score: The score function of `SoftAttention`.
        coverage_weight: The weight of the doubly stochastic attention penalty in the loss.

    Returns:
        The encoder, the decoder and the attention grid's shape.
    """
    features = keras.Input(grid, name="features")
    decoder_cell = create_cell(cell, units, size)
    sequence = keras.layers.Reshape((grid[0] * grid[1], grid[2]))(features)
    memory = keras.layers.Dropout(size.dropout)(layers.LayerNorm()(keras.layers.Dense(decoder_cell.units)(sequence)))
    pooled = pool_grid(features, size)
    initial_states = [
        keras.layers.Dense(state_size, activation="tanh")(pooled) for state_size in cells.get_state_sizes(decoder_cell)
    ]
    attention = layers.SoftAttention(size.width, score, gate=True, coverage_weight=coverage_weight)
    return ModelComponents(
        keras.Model(features, ((memory, *initial_states), MaskOf()(memory)), name="encoder"),
        layers.ShowAttendTellDecoder(embedding, decoder_cell, attention, size.dropout, name="decoder"),
        metadata=Metadata(attention_grid=list(grid[:2])),
    )


@declare_options(BlockOptions)
def build_patch_transformer(
    embedding: layers.TokenEmbedding,
    size: Size,
    image_side: int = 128,
    patch_size: int = 16,
    activation: str = "relu",
    **kwargs: Any,
) -> ModelComponents:
    """Builds CPTR (Liu et al., 2021): a Transformer on image patches, without a CNN.

    Args:
        embedding: The token embedding.
        size: The model's dimensions.
        image_side: Height and width of the input, in pixels.
        patch_size: Height and width of each patch, in pixels.
        activation: The activation of the feed-forward networks.
        **kwargs: The further options of `TransformerEncoderBlock`, such as `position_encoding` and `normalization`.
            Patches form a grid, not a sequence, so `position_encoding` and `sliding_window` apply to the decoder only.

    Returns:
        The encoder, the decoder and the attention grid's shape.
    """
    require_positive(image_side=image_side)
    options = BlockOptions(**kwargs)
    image = keras.Input((image_side, image_side, 3), dtype="uint8", name="image")
    x = layers.PatchEmbedding(patch_size, size.width)(keras.layers.Rescaling(1 / 127.5, -1.0)(image))
    x = layers.LearnedPositions(x.shape[1])(x)
    encoder_options = stacks.create_stack_options(options.drop_position_options(), size, "encoder", size.encoder_depth)
    decoder_options = stacks.create_stack_options(options, size, "decoder", size.decoder_depth)
    encoder_blocks = stacks.create_transformer_blocks(
        layers.TransformerEncoderBlock, size, encoder_options, activation=activation
    )
    memory = stacks.apply_encoder_stack(x, size, options, encoder_blocks, final_norm=True)
    decoder_blocks = stacks.create_transformer_blocks(
        layers.TransformerDecoderBlock, size, decoder_options, activation=activation
    )
    return ModelComponents(
        keras.Model(image, memory, name="encoder"),
        stacks.build_decoder(embedding, size, options, decoder_blocks, final_norm=True),
        metadata=Metadata(attention_grid=[image_side // patch_size] * 2),
    )


def create_cell(cell: str, units: int | None, size: Size) -> keras.Layer:
    """Returns a recurrent cell of the named type, with `units` or else twice `size.width`."""
    require_choice("cell", cell, CELL_CLASSES)
    require_positive(units=units)
    return CELL_CLASSES[cell](units or 2 * size.width)


def pool_grid(features: keras.KerasTensor, size: Size) -> keras.KerasTensor:
    """Returns the grid's mean (B, C), normalized because feature scales differ between backbones."""
    return keras.layers.Dropout(size.dropout)(layers.LayerNorm()(keras.layers.GlobalAveragePooling2D()(features)))
