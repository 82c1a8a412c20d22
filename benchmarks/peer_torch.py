"""A worker process that trains the tiny Transformer with `torch.nn.Transformer`.

python peer_torch.py BATCHES.npz PRECISION
"""

import sys
import warnings

import numpy as np
import torch
from timing import CPU_COUNT, serve_requests
from torch import nn

WIDTH = 128
NUM_HEADS = 4
NUM_LAYERS = 4
INTERMEDIATE_DIM = 256
DROPOUT = 0.1
MAX_LENGTH = 1024


def build_transformer(width: int, num_heads: int, num_layers: int, intermediate_dim: int) -> nn.Transformer:
    model = nn.Transformer(
        width, num_heads, num_layers, num_layers, intermediate_dim, DROPOUT, batch_first=True, norm_first=True
    )
    # keras_align has no dropout on attention weights or feed-forward hidden units, so it is disabled here too.
    for block in (*model.encoder.layers, *model.decoder.layers):
        block.dropout.p = 0.0
        block.self_attn.dropout = 0.0
    for block in model.decoder.layers:
        block.multihead_attn.dropout = 0.0
    return model


def serve_training(batches_path: str, precision: str) -> None:
    *tensors, vocabulary_size = (torch.from_numpy(array).long() for array in np.load(batches_path).values())
    embedding = nn.Embedding(int(vocabulary_size), WIDTH)
    nn.init.normal_(embedding.weight, std=WIDTH**-0.5)
    embedding_dropout = nn.Dropout(DROPOUT)
    model = build_transformer(WIDTH, NUM_HEADS, NUM_LAYERS, INTERMEDIATE_DIM)
    parameters = [embedding.weight, *model.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True)
    angles = torch.arange(MAX_LENGTH)[:, None] * 10000 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
    position_encodings = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)

    def embed_tokens(tokens: torch.Tensor) -> torch.Tensor:
        return embedding_dropout(embedding(tokens) * WIDTH**0.5 + position_encodings[: tokens.shape[1]])

    def train_step(source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> float:
        embedded_source = embed_tokens(source)
        embedded_target = embed_tokens(target)
        padding_masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        causal_mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed_bfloat16"):
            features = model(
                embedded_source, embedded_target, tgt_mask=causal_mask, tgt_is_causal=True, **padding_masks
            )
            logits = (features @ embedding.weight.T).flatten(0, 1)
            loss = nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=0, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    serve_requests(lambda: [train_step(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(CPU_COUNT)
    serve_training(sys.argv[1], sys.argv[2])
