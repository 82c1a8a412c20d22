"""Copies the weights of a pre-norm keras_align Transformer into a CTranslate2 model."""

from pathlib import Path

import numpy as np
from ctranslate2.specs import TransformerSpec
from transformer_weights import compute_position_encodings, get_encoder_blocks, reorder_fused_weights

import keras_align as ka


def write_model(model: ka.Seq2Seq, output_directory: Path) -> None:
    pieces = model.tokenizer.pieces(range(model.decoder.embedding.vocabulary_size))
    encoder_blocks = get_encoder_blocks(model)
    num_heads = encoder_blocks[0].num_heads
    spec = TransformerSpec.from_config((len(encoder_blocks), len(model.decoder.blocks)), num_heads, pre_norm=True)

    def copy_norm(norm_spec, norm):
        norm_spec.gamma, norm_spec.beta = norm.get_weights()

    def copy_dense(linear_spec, dense, projection_count=1):
        kernel, bias = reorder_fused_weights(dense, num_heads, projection_count)
        linear_spec.weight = np.ascontiguousarray(kernel.T)
        linear_spec.bias = bias

    def copy_block(layer_spec, block):
        copy_norm(layer_spec.self_attention.layer_norm, block.self_residual.norm)
        copy_dense(layer_spec.self_attention.linear[0], block.self_attention.query_key_value, projection_count=3)
        copy_dense(layer_spec.self_attention.linear[1], block.self_attention.combine)
        copy_norm(layer_spec.ffn.layer_norm, block.feed_forward_residual.norm)
        copy_dense(layer_spec.ffn.linear_0, block.feed_forward.expand)
        copy_dense(layer_spec.ffn.linear_1, block.feed_forward.contract)

    for layer_spec, block in zip(spec.encoder.layer, encoder_blocks, strict=True):
        copy_block(layer_spec, block)
    for layer_spec, block in zip(spec.decoder.layer, model.decoder.blocks, strict=True):
        copy_block(layer_spec, block)
        copy_norm(layer_spec.attention.layer_norm, block.cross_residual.norm)
        copy_dense(layer_spec.attention.linear[0], block.cross_attention.query)
        copy_dense(layer_spec.attention.linear[1], block.cross_attention.key_value, projection_count=2)
        copy_dense(layer_spec.attention.linear[2], block.cross_attention.combine)
    copy_norm(spec.encoder.layer_norm, model.encoder.layers[-1])
    copy_norm(spec.decoder.layer_norm, model.decoder.norm)

    embedding_table = model.decoder.embedding.table.numpy()
    spec.encoder.embeddings[0].weight = embedding_table
    spec.decoder.embeddings.weight = embedding_table
    spec.decoder.projection.weight = embedding_table
    position_encodings = compute_position_encodings(embedding_table.shape[1])
    spec.encoder.position_encodings.encodings = position_encodings
    spec.decoder.position_encodings.encodings = position_encodings

    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.layer_norm_epsilon = model.decoder.norm.epsilon
    spec.validate()
    spec.optimize()
    output_directory.mkdir(parents=True)
    spec.save(str(output_directory))


def write_vocabulary_map(head: ka.layers.ShortlistHead, pieces: list[str], path: Path) -> None:
    """Each line has a source piece, a tab and its target pieces. An empty source applies to every sentence."""
    target_ids_by_source = {"": head.common, **dict(zip(pieces, head.translations.numpy(), strict=False))}
    with path.open("w", encoding="utf-8") as file:
        for source_piece, target_ids in target_ids_by_source.items():
            target_pieces = [pieces[target_id] for target_id in target_ids if target_id >= 0]
            file.write(f"{source_piece}\t{' '.join(target_pieces)}\n")
