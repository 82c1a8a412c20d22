"""The Transformer."""

from typing import Any

import keras

from keras_align import layers
from keras_align.layers.core.options import BlockOptions, declare_options
from keras_align.models import stacks
from keras_align.models.sizes import Size


@declare_options(BlockOptions)
def build_transformer(
    embedding: layers.TokenEmbedding, size: Size, norm_first: bool = True, activation: str = "relu", **kwargs: Any
) -> tuple[keras.Model, layers.Decoder]:
    """Builds the Transformer (Vaswani et al., 2017).

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        norm_first: Whether each sublayer normalizes its input (pre-norm) or, as in the paper, its output.
        activation: The activation of the feed-forward networks.
        **kwargs: The further options of `TransformerEncoderBlock`, such as `position_encoding` and `normalization`.

    Returns:
        `(encoder, decoder)`.
    """
    options = BlockOptions(**kwargs)
    arguments = {"activation": activation, "norm_first": norm_first}
    encoder_options = stacks.create_stack_options(options, size, "encoder", size.encoder_depth)
    decoder_options = stacks.create_stack_options(options, size, "decoder", size.decoder_depth)
    encoder_blocks = stacks.create_transformer_blocks(
        layers.TransformerEncoderBlock, size, encoder_options, **arguments
    )
    decoder_blocks = stacks.create_transformer_blocks(
        layers.TransformerDecoderBlock, size, decoder_options, **arguments
    )
    encoder = stacks.build_text_encoder(embedding, size, options, encoder_blocks, final_norm=norm_first)
    return encoder, stacks.build_decoder(embedding, size, options, decoder_blocks, final_norm=norm_first)
