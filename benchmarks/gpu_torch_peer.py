"""A `torch.nn.Transformer` with the weights of a keras_align Transformer, and its training loop."""

from collections.abc import Callable

import keras
import numpy as np
import torch
from peer_torch import DROPOUT, build_transformer
from torch import nn
from transformer_weights import compute_position_encodings, get_encoder_blocks, reorder_fused_weights

import keras_align as ka

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TorchTranslator(nn.Module):
    """Maps source ids, target ids and labels to the label-smoothed loss, in bfloat16 autocast."""

    def __init__(self, model: ka.Seq2Seq, size: ka.models.Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.tensor(model.decoder.embedding.table.numpy()), freeze=False)
        self.register_buffer("positions", torch.tensor(compute_position_encodings(size.width)))
        self.dropout = nn.Dropout(DROPOUT)
        self.transformer = build_transformer(size.width, size.num_heads, size.num_layers, size.intermediate_dim)
        _copy_weights(self.transformer, model)
        self.to(DEVICE)

    def embed_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        scaled_embeddings = self.embedding(tokens) * self.embedding.embedding_dim**0.5
        return self.dropout(scaled_embeddings + self.positions[: tokens.shape[1]])

    def forward(self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        with torch.autocast(DEVICE, torch.bfloat16):
            features = self.transformer(
                self.embed_tokens(source), self.embed_tokens(target), tgt_is_causal=True, **masks
            )
            logits = (features @ self.embedding.weight.T).flatten(0, 1)
            return nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=0, label_smoothing=0.1)

    def evaluate(self, arrays: list[np.ndarray]) -> float:
        return self.eval()(*(torch.tensor(array, device=DEVICE).long() for array in arrays)).item()


def create_epoch_function(
    module: TorchTranslator, arrays: list[np.ndarray], batch_size: int, learning_rate: float, is_compiled: bool
) -> Callable[[], float]:
    """Returns a function that trains one epoch. The data is on the device, and only the last step synchronizes."""
    batches = list(zip(*(torch.tensor(array, device=DEVICE).long().split(batch_size) for array in arrays), strict=True))
    optimizer = torch.optim.Adam(module.parameters(), learning_rate, fused=True)
    compute_loss = torch.compile(module, dynamic=False) if is_compiled else module

    def train_epoch() -> float:
        module.train()
        for batch in batches:
            loss = compute_loss(*batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
        return loss.item()

    return train_epoch


def _copy_weights(transformer: nn.Transformer, model: ka.Seq2Seq) -> None:
    def copy_norm(module: nn.LayerNorm, norm: keras.Layer) -> None:
        module.weight.data, module.bias.data = map(torch.tensor, norm.get_weights())
        module.eps = norm.epsilon

    def copy_dense(module: nn.Linear, dense: keras.Layer) -> None:
        module.weight.data, module.bias.data = (torch.tensor(array.T.copy()) for array in dense.get_weights())

    def copy_attention(module: nn.MultiheadAttention, attention: ka.layers.MultiHeadAttention) -> None:
        projections = (
            [(attention.query, 1), (attention.key_value, 2)]
            if attention.has_memory
            else [(attention.query_key_value, 3)]
        )
        kernels, biases = zip(
            *(reorder_fused_weights(dense, attention.num_heads, count) for dense, count in projections), strict=True
        )
        module.in_proj_weight.data = torch.tensor(np.concatenate(kernels, axis=1).T.copy())
        module.in_proj_bias.data = torch.tensor(np.concatenate(biases))
        copy_dense(module.out_proj, attention.combine)

    modules = [*transformer.encoder.layers, *transformer.decoder.layers]
    for module, block in zip(modules, [*get_encoder_blocks(model), *model.decoder.blocks], strict=True):
        is_decoder = isinstance(module, nn.TransformerDecoderLayer)
        copy_attention(module.self_attn, block.self_attention)
        copy_norm(module.norm1, block.self_residual.norm)
        if is_decoder:
            copy_attention(module.multihead_attn, block.cross_attention)
            copy_norm(module.norm2, block.cross_residual.norm)
        copy_dense(module.linear1, block.feed_forward.expand)
        copy_dense(module.linear2, block.feed_forward.contract)
        copy_norm(module.norm3 if is_decoder else module.norm2, block.feed_forward_residual.norm)
    copy_norm(transformer.encoder.norm, model.encoder.layers[-1])
    copy_norm(transformer.decoder.norm, model.decoder.norm)
