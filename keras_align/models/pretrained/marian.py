"""The config and weight mappings of Marian, the architecture of the OPUS-MT models."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_align import layers
from keras_align.errors import UserError
from keras_align.layers.core.options import BlockOptions
from keras_align.layers.core.positions import compute_sinusoids
from keras_align.models import stacks
from keras_align.models.components import ModelComponents
from keras_align.models.pretrained.config import Config
from keras_align.models.pretrained.embeddings import Embeddings, create_embeddings
from keras_align.models.pretrained.weights import CheckpointWeights
from keras_align.models.sizes import Size

# transformers' values of the settings that a config.json may omit.
DEFAULTS = {"marian": {"pad_token_id": 58100, "decoder_start_token_id": 58100, "eos_token_id": 0}}
# Older configs state these BART settings. Any other value describes a different architecture.
_FIXED_SETTINGS = {
    "add_final_layer_norm": False,
    "normalize_before": False,
    "normalize_embedding": False,
    "static_position_embeddings": True,
    "decoder_layerdrop": 0,
    "encoder_layerdrop": 0,
}
_OPTIONS = BlockOptions(norm_epsilon=1e-5)
_POSITION_LAYOUT = "split"
_POSITION_TOLERANCE = 0.01  # above the rounding error of bfloat16


def import_marian(config: Config, weights: CheckpointWeights) -> ModelComponents:
    """Builds the layers that `config` describes, and assigns `weights` to them."""
    for name, value in _FIXED_SETTINGS.items():
        config.require_default(name, value)
    encoder_size = _get_stack_size(config, "encoder")
    decoder_size = _get_stack_size(config, "decoder")
    arguments = {
        "activation": config.convert_activation("activation_function", config.get("activation_function", "gelu")),
        "attention_dropout": config.get("attention_dropout", 0.0),
        "activation_dropout": config.get("activation_dropout", 0.0),
        "norm_first": False,
    }

    def create_blocks(block_class: Any, size: Size) -> list[Any]:
        return stacks.create_transformer_blocks(block_class, size, [_OPTIONS] * size.num_layers, **arguments)

    embeddings = _import_embeddings(config, weights, encoder_size.width)
    encoder_blocks = create_blocks(layers.TransformerEncoderBlock, encoder_size)
    decoder_blocks = create_blocks(layers.TransformerDecoderBlock, decoder_size)
    source = keras.Input((None,), dtype="int32", name="source")
    embedded_source = layers.SinusoidalEncoding(_POSITION_LAYOUT)(embeddings.source(source))
    memory = stacks.apply_encoder_stack(embedded_source, encoder_size, _OPTIONS, encoder_blocks, final_norm=False)
    encoder = keras.Model(source, memory, name="encoder")
    positions = layers.SinusoidalEncoding(_POSITION_LAYOUT)
    decoder = layers.TransformerDecoder(
        embeddings.target, decoder_blocks, positions, decoder_size.dropout, final_norm=False, name="decoder"
    )
    decoder.build((None, None), memory.shape)

    for stack_name, blocks in (("encoder", encoder_blocks), ("decoder", decoder_blocks)):
        _require_sinusoids(weights, f"model.{stack_name}.embed_positions.weight", encoder_size.width)
        for index, block in enumerate(blocks):
            _assign_block(weights, block, f"model.{stack_name}.layers.{index}")
    return ModelComponents(encoder, decoder, layers.OutputHead(embeddings.output, name="head"))


def _get_stack_size(config: Config, stack_name: str) -> Size:
    return Size(
        width=config.get("d_model", 1024),
        num_layers=config.get(f"{stack_name}_layers", 12),
        intermediate_dim=config.get(f"{stack_name}_ffn_dim", 4096),
        num_heads=config.get(f"{stack_name}_attention_heads", 16),
        dropout=config.get("dropout", 0.1),
    )


def _import_embeddings(config: Config, weights: CheckpointWeights, width: int) -> Embeddings:
    source_names = ["model.encoder.embed_tokens.weight"]
    target_names = ["model.decoder.embed_tokens.weight"]
    source_size = config.get("vocab_size", 58101)
    target_size = config.get("decoder_vocab_size", source_size)
    if config.get("share_encoder_decoder_embeddings", True):
        shared_names = ["model.shared.weight", *source_names, *target_names]
        source_names += shared_names
        target_names += shared_names
        target_size = source_size
        weights.discard("model.shared.weight")
    output_names = ["lm_head.weight"]
    if config.get("tie_word_embeddings", True):
        target_names += output_names
        output_names += target_names
    return create_embeddings(
        weights.read_tied(source_names, (source_size, width)),
        weights.read_tied(target_names, (target_size, width)),
        weights.read_tied(output_names, (target_size, width)),
        config.get("pad_token_id", 0),
        scale=None if config.get("scale_embedding", False) else 1.0,
        logit_bias=weights.read("final_logits_bias", (1, target_size))[0],
    )


def _require_sinusoids(weights: CheckpointWeights, name: str, width: int) -> None:
    """Raises `UserError` if the checkpoint stores a position table `name` that differs from the computed one."""
    if name not in weights:
        return
    position_count = weights.get_shape(name)[0]
    sinusoids = ops.convert_to_numpy(compute_sinusoids(ops.arange(position_count), width, _POSITION_LAYOUT))
    if not np.allclose(weights.read(name, sinusoids.shape), sinusoids, atol=_POSITION_TOLERANCE):
        raise UserError(f"The weight {name} must hold Marian's sinusoids: trained positions are not supported.")


def _assign_block(weights: CheckpointWeights, block: Any, prefix: str) -> None:
    attentions = [("self_attn", block.self_attention, block.self_residual)]
    if isinstance(block, layers.TransformerDecoderBlock):
        attentions.append(("encoder_attn", block.cross_attention, block.cross_residual))
    for name, attention, residual in attentions:
        module_names = [f"{prefix}.{name}.{projection}_proj" for projection in ("q", "k", "v", "out")]
        weights.assign_attention(attention, module_names)
        weights.assign_norm(residual.norm, f"{prefix}.{name}_layer_norm")
    weights.assign_dense(block.feed_forward.expand, f"{prefix}.fc1")
    weights.assign_dense(block.feed_forward.contract, f"{prefix}.fc2")
    weights.assign_norm(block.feed_forward_residual.norm, f"{prefix}.final_layer_norm")
