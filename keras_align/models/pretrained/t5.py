"""The config and weight mappings of T5: v1.0, v1.1, FLAN-T5 and mT5."""

import dataclasses
from typing import Any

from keras_align import layers
from keras_align.layers.core.options import BlockOptions
from keras_align.models import stacks
from keras_align.models.components import ModelComponents
from keras_align.models.pretrained.config import Config
from keras_align.models.pretrained.embeddings import Embeddings, create_embeddings
from keras_align.models.pretrained.weights import CheckpointWeights
from keras_align.models.sizes import Size

# transformers' values of the settings that a config.json may omit.
_T5_DEFAULTS = {"vocab_size": 32128, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "feed_forward_proj": "relu"}
_MT5_DEFAULTS = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
_SPECIAL_IDS = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
DEFAULTS = {"t5": _T5_DEFAULTS | _SPECIAL_IDS, "mt5": _MT5_DEFAULTS | _SPECIAL_IDS}


def import_t5(config: Config, weights: CheckpointWeights) -> ModelComponents:
    """Builds the layers that `config` describes, and assigns `weights` to them."""
    num_layers = config.get("num_layers", 0)
    size = Size(
        width=config.get("d_model", 512),
        num_layers=num_layers,
        intermediate_dim=config.get("d_ff", 0),
        num_heads=config.get("num_heads", 0),
        dropout=config.get("dropout_rate", 0.1),
        num_decoder_layers=config.get("num_decoder_layers", num_layers),
    )
    activation, is_gated = _get_feed_forward_type(config)
    options = BlockOptions(
        key_dim=config.get("d_kv", 64),
        attention_scale=1.0,
        use_bias=False,
        normalization="rms",
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
        gated_feed_forward=is_gated,
        position_encoding="relative",
    )
    arguments = {"activation": activation, "attention_dropout": size.dropout, "activation_dropout": size.dropout}

    def create_blocks(block_class: Any, stack_name: str, depth: int) -> list[Any]:
        relative_bias = _import_relative_bias(config, weights, stack_name)
        stack_options = [dataclasses.replace(options, position_encoding=relative_bias)] * depth
        return stacks.create_transformer_blocks(block_class, size, stack_options, **arguments)

    embeddings = _import_embeddings(config, weights, size.width)
    encoder_blocks = create_blocks(layers.TransformerEncoderBlock, "encoder", size.encoder_depth)
    decoder_blocks = create_blocks(layers.TransformerDecoderBlock, "decoder", size.decoder_depth)
    encoder = stacks.build_text_encoder(embeddings.source, size, options, encoder_blocks, final_norm=True)
    decoder = stacks.build_decoder(embeddings.target, size, options, decoder_blocks, final_norm=True)
    decoder.build((None, None), encoder.output.shape)

    for stack_name, blocks in (("encoder", encoder_blocks), ("decoder", decoder_blocks)):
        for index, block in enumerate(blocks):
            _assign_block(weights, block, f"{stack_name}.block.{index}.layer")
    weights.assign_norm(encoder.layers[-1], "encoder.final_layer_norm")
    assert decoder.norm is not None
    weights.assign_norm(decoder.norm, "decoder.final_layer_norm")
    # The original checkpoints hold this table, which T5 never reads.
    weights.discard("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight")
    return ModelComponents(encoder, decoder, layers.OutputHead(embeddings.output, name="head"))


def _get_feed_forward_type(config: Config) -> tuple[str, bool]:
    """Returns the activation, and whether the network is gated."""
    projection = config.get("feed_forward_proj", "")
    implied_activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    name = "dense_act_fn" if "dense_act_fn" in config.values else "feed_forward_proj"
    activation = config.convert_activation(name, config.get("dense_act_fn", implied_activation))
    return activation, config.get("is_gated_act", projection.startswith("gated-"))


def _import_embeddings(config: Config, weights: CheckpointWeights, width: int) -> Embeddings:
    shape = (config.get("vocab_size", 0), width)
    is_tied = config.get("tie_word_embeddings", True)
    shared_names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    source_table = weights.read_tied(["encoder.embed_tokens.weight", *shared_names], shape)
    target_table = weights.read_tied(["decoder.embed_tokens.weight", *shared_names], shape)
    output_table = weights.read_tied(["lm_head.weight", *(shared_names if is_tied else [])], shape)
    weights.discard("shared.weight")
    tables = [source_table, target_table, output_table]
    pad_id = config.get("pad_token_id", 0)
    if not config.get("scale_decoder_outputs", is_tied and config.get("model_type", "") == "t5"):
        return create_embeddings(source_table, target_table, output_table, pad_id, scale=1.0)
    # T5 v1.0 embeds with E and computes logits with E/√D. That is this library's default, for the table E/√D.
    source_table, target_table, output_table = (table * width**-0.5 for table in tables)
    return create_embeddings(source_table, target_table, output_table, pad_id, scale=None)


def _import_relative_bias(config: Config, weights: CheckpointWeights, stack_name: str) -> layers.RelativePositionBias:
    bias = layers.RelativePositionBias(
        config.get("num_heads", 0),
        config.get("relative_attention_num_buckets", 32),
        config.get("relative_attention_max_distance", 128),
        name=f"{stack_name}_relative_bias",
    )
    weight_name = f"{stack_name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    bias.table.assign(weights.read(weight_name, bias.table.shape))
    return bias


def _assign_block(weights: CheckpointWeights, block: Any, prefix: str) -> None:
    attentions = [("SelfAttention", block.self_attention, block.self_residual)]
    if isinstance(block, layers.TransformerDecoderBlock):
        attentions.append(("EncDecAttention", block.cross_attention, block.cross_residual))
    for index, (name, attention, residual) in enumerate(attentions):
        weights.assign_attention(attention, [f"{prefix}.{index}.{name}.{projection}" for projection in "qkvo"])
        weights.assign_norm(residual.norm, f"{prefix}.{index}.layer_norm")

    sublayer_name = f"{prefix}.{len(attentions)}"
    feed_forward = block.feed_forward
    if feed_forward.gated:
        weights.assign_dense(feed_forward.expand, f"{sublayer_name}.DenseReluDense.wi_0")
        weights.assign_dense(feed_forward.expand_linear, f"{sublayer_name}.DenseReluDense.wi_1")
    else:
        weights.assign_dense(feed_forward.expand, f"{sublayer_name}.DenseReluDense.wi")
    weights.assign_dense(feed_forward.contract, f"{sublayer_name}.DenseReluDense.wo")
    weights.assign_norm(block.feed_forward_residual.norm, f"{sublayer_name}.layer_norm")
