"""The encoder and decoder stacks that the Transformer builders share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_align import layers
from keras_align.layers.core.options import BlockOptions
from keras_align.models.sizes import Size


def create_stack_options(options: BlockOptions, size: Size, stack_name: str, depth: int) -> list[BlockOptions]:
    """Returns the options of each of `depth` blocks, which have separate seeds and share any relative bias table."""
    if options.position_encoding == "relative":
        table = layers.RelativePositionBias(size.num_heads, name=f"{stack_name}_relative_bias")
        options = dataclasses.replace(options, position_encoding=table)
    return [dataclasses.replace(options, seed=options.derive_seed(f"{stack_name}/{index}")) for index in range(depth)]


def create_transformer_blocks(
    block_class: type[keras.Layer], size: Size, stack_options: Sequence[BlockOptions], **arguments: Any
) -> list[keras.Layer]:
    """Returns a `block_class` for each of `stack_options`. `arguments` are further constructor arguments."""
    sizes = {"num_heads": size.num_heads, "intermediate_dim": size.intermediate_dim, "dropout": size.dropout}
    return [block_class(**sizes, **arguments, **options.get_arguments()) for options in stack_options]


def apply_encoder_stack(
    x: keras.KerasTensor, size: Size, options: BlockOptions, blocks: Sequence[keras.Layer], final_norm: bool
) -> keras.KerasTensor:
    """Applies dropout, `blocks` and, with `final_norm`, their type of normalization to the embeddings `x`."""
    x = keras.layers.Dropout(size.dropout, seed=options.derive_seed("encoder"))(x)
    for block in blocks:
        x = block(x)
    return options.create_norm()(x) if final_norm else x


def build_text_encoder(
    embedding: layers.TokenEmbedding, size: Size, options: BlockOptions, blocks: Sequence[keras.Layer], final_norm: bool
) -> keras.Model:
    """Builds an encoder of token ids. It adds sinusoids unless `options` has a position encoding."""
    source = keras.Input((None,), dtype="int32", name="source")
    x = embedding(source)
    if options.position_encoding is None:
        x = layers.SinusoidalEncoding()(x)
    return keras.Model(source, apply_encoder_stack(x, size, options, blocks, final_norm), name="encoder")


def build_decoder(
    embedding: layers.TokenEmbedding, size: Size, options: BlockOptions, blocks: Sequence[keras.Layer], final_norm: bool
) -> layers.TransformerDecoder:
    """Builds a decoder. It adds sinusoids unless `options` has a position encoding."""
    positions = layers.SinusoidalEncoding() if options.position_encoding is None else None
    seed = options.derive_seed("decoder")
    return layers.TransformerDecoder(embedding, blocks, positions, size.dropout, final_norm, seed=seed, name="decoder")
