"""The Weighted Transformer."""

from typing import Any

import keras

from keras_align import layers
from keras_align.layers.core.options import BlockOptions, PositionOptions, declare_options
from keras_align.models import stacks
from keras_align.models.sizes import Size


@declare_options(BlockOptions)
def build_weighted(
    embedding: layers.TokenEmbedding,
    size: Size,
    norm_first: bool = True,
    shared_feed_forward: bool = True,
    branch_gain: float | None = None,
    relative_rate: float = 0.2,
    freeze_last: float = 1 / 6,
    activation: str = "relu",
    **kwargs: Any,
) -> tuple[keras.Model, layers.Decoder]:
    """Builds the Weighted Transformer (Ahmed et al., 2017), with one branch per head.

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        norm_first: Whether each sublayer normalizes its input (pre-norm) or its output.
        shared_feed_forward: Whether the branches share one feed-forward network.
        branch_gain: Scales each branch. The default, `num_heads**1.5`, gives a branch the initial variance of
            multi-head attention in a Transformer.
        relative_rate: The learning rate of the branch weights, relative to that of the other weights.
        freeze_last: The fraction of training, at its end, during which the branch weights are frozen.
        activation: The activation of the feed-forward networks.
        **kwargs: The further options of `TransformerEncoderBlock`, such as `position_encoding` and `normalization`.

    Returns:
        `(encoder, decoder)`.
    """

    def create_branches(block_options: BlockOptions) -> layers.MultiBranchAttention:
        return layers.MultiBranchAttention(
            num_branches=size.num_heads,
            intermediate_dim=size.intermediate_dim,
            dropout=size.dropout,
            activation=activation,
            norm_first=norm_first,
            shared_feed_forward=shared_feed_forward,
            branch_gain=size.num_heads**1.5 if branch_gain is None else branch_gain,
            relative_rate=relative_rate,
            freeze_last=freeze_last,
            **block_options.get_arguments(),
        )

    def create_decoder_block(block_options: BlockOptions) -> layers.WeightedDecoderBlock:
        branches = create_branches(block_options.drop_position_options())
        return layers.WeightedDecoderBlock(branches, **block_options.get_arguments(PositionOptions))

    options = BlockOptions(**kwargs)
    encoder_options = stacks.create_stack_options(options, size, "encoder", size.encoder_depth)
    decoder_options = stacks.create_stack_options(options, size, "decoder", size.decoder_depth)
    encoder_blocks = [create_branches(block_options) for block_options in encoder_options]
    decoder_blocks = [create_decoder_block(block_options) for block_options in decoder_options]
    encoder = stacks.build_text_encoder(embedding, size, options, encoder_blocks, final_norm=norm_first)
    return encoder, stacks.build_decoder(embedding, size, options, decoder_blocks, final_norm=norm_first)
