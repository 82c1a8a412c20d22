"""A worker process that fine-tunes a checkpoint with transformers in PyTorch.

python peer_transformers_training.py CHECKPOINT BATCHES.npz PRECISION
"""

import sys

import numpy as np
import torch
import transformers
from timing import CPU_COUNT, serve_requests


def serve_training(checkpoint: str, batches_path: str, precision: str) -> None:
    tensors = [torch.from_numpy(array).long() for array in np.load(batches_path).values()]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint).train()
    pad_id = model.config.pad_token_id
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def train_step(source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed_bfloat16"):
            outputs = model(
                source,
                attention_mask=source != pad_id,
                decoder_input_ids=target,
                labels=labels.masked_fill(labels == pad_id, -100),
                use_cache=False,
            )
        optimizer.zero_grad()
        outputs.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return outputs.loss.item()

    serve_requests(lambda: [train_step(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)])


if __name__ == "__main__":
    torch.set_num_threads(CPU_COUNT)
    serve_training(*sys.argv[1:])
