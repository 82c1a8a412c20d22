"""Records transformers' outputs for the tiny seeded checkpoints. Run it in the peer environment:

PYTHONPATH=tests python tests/models/pretrained/record_models.py tests/models/pretrained/models.npz
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from support.pretrained_checkpoints import RECORDED_TOKENS, SENTENCES, STEP_COUNT, TARGETS, VARIANTS, write_pretrained


def record_checkpoint(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    pad_id = model.config.pad_token_id
    source = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = tokenizer(text_target=TARGETS, padding=True, return_tensors="pt")["input_ids"]
    outputs = model(**source, labels=labels.masked_fill(labels == pad_id, -100))
    greedy_ids = model.generate(**source, max_new_tokens=STEP_COUNT, num_beams=1, suppress_tokens=[pad_id])
    return {
        "source": source["input_ids"].int(),
        "target": model.prepare_decoder_input_ids_from_labels(labels).int(),
        "labels": labels.int(),
        "logits": outputs.logits[..., RECORDED_TOKENS],
        "loss": outputs.loss,
        "greedy_ids": greedy_ids[:, 1:].int(),
    }


def main():
    arrays = {}
    with tempfile.TemporaryDirectory() as parent_directory, torch.no_grad():
        for variant in VARIANTS:
            tensors = record_checkpoint(write_pretrained(variant, Path(parent_directory)))
            arrays |= {f"{variant}/{name}": tensor.numpy() for name, tensor in tensors.items()}
    np.savez_compressed(sys.argv[1], **arrays)


if __name__ == "__main__":
    main()
