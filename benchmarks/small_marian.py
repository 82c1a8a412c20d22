"""Builds a small Marian checkpoint with transformers, trains it briefly on Multi30k, and saves it like OPUS-MT's.

python benchmarks/small_marian.py MULTI30K OUTPUT_DIRECTORY [--steps COUNT]
"""

import argparse
import gzip
import json
import random
from pathlib import Path

import sentencepiece
import torch
import transformers

PIECE_COUNT = 1000
BATCH_SIZE = 32


def create_tokenizer(sources: list[str], targets: list[str], directory: Path) -> transformers.MarianTokenizer:
    pieces: set[str] = set()
    for name, sentences in (("source", sources), ("target", targets)):
        path = directory / f"{name}.spm"
        with path.open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences[:5000]), model_writer=file, vocab_size=PIECE_COUNT, minloglevel=2
            )
        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        pieces.update(processor.id_to_piece(list(range(3, PIECE_COUNT))))
    vocabulary = {piece: index for index, piece in enumerate(["</s>", "<unk>", *sorted(pieces), "<pad>"])}
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    return transformers.MarianTokenizer(*(str(directory / name) for name in ("source.spm", "target.spm", "vocab.json")))


def create_model(tokenizer: transformers.MarianTokenizer) -> transformers.MarianMTModel:
    sizes = {"layers": 2, "ffn_dim": 128, "attention_heads": 4}
    config = transformers.MarianConfig(
        vocab_size=len(tokenizer),
        d_model=64,
        dropout=0.0,
        init_std=0.1,
        activation_function="swish",
        scale_embedding=True,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=tokenizer.pad_token_id,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = transformers.MarianMTModel(config)
    model.generation_config.update(num_beams=4, max_length=512, bad_words_ids=[[tokenizer.pad_token_id]])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    paths = [arguments.multi30k / f"train.{language}.gz" for language in ("en", "de")]
    sources, targets = (gzip.decompress(path.read_bytes()).decode().splitlines() for path in paths)
    tokenizer = create_tokenizer(sources, targets, arguments.output_directory)
    model = create_model(tokenizer)
    # transformers never trains this buffer, but the OPUS-MT checkpoints have a trained one.
    model.final_logits_bias.requires_grad_()
    optimizer = torch.optim.Adam([*model.parameters(), model.final_logits_bias], fused=True)
    pairs = sorted(zip(sources, targets, strict=True), key=lambda pair: len(pair[1]))
    for step in range(arguments.steps):
        start = random.randrange(len(pairs) - BATCH_SIZE)
        batch_sources, batch_targets = map(list, zip(*pairs[start : start + BATCH_SIZE], strict=True))
        batch = tokenizer(batch_sources, text_target=batch_targets, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        optimizer.param_groups[0]["lr"] = 5e-3 * min((step + 1) / 50, 1 - step / arguments.steps)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.final_logits_bias.requires_grad_(False)
    model.save_pretrained(arguments.output_directory)
    tokenizer.save_pretrained(arguments.output_directory)


if __name__ == "__main__":
    main()
