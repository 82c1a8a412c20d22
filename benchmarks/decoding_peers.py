"""CTranslate2 and transformers as functions from sentences to translations, with a keras_align model's settings."""

import json
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import ctranslate2_model
from timing import CPU_COUNT

import keras_align as ka
from keras_align.generation.options import LENGTH_MARGIN

TranslateFunction = Callable[[list[str]], list[str]]


def compute_max_length(search: ka.SearchOptions, source_length: int) -> int:
    """Returns the limit that keras_align's search applies to a source of this length."""
    if search.max_length_ratio is None:
        return search.max_length
    return min(int(search.max_length_ratio * source_length) + LENGTH_MARGIN, search.max_length)


class CTranslate2Model:
    """A model with a shortlist, converted to CTranslate2: by its own converter if there is a `checkpoint`."""

    def __init__(self, model: ka.Seq2Seq, checkpoint: str | None, directory: Path) -> None:
        self.model = model
        self.directory = directory
        if not directory.exists():
            if checkpoint:
                ctranslate2.converters.TransformersConverter(checkpoint).convert(str(directory))
            else:
                ctranslate2_model.write_model(model, directory)
        self.pieces = json.loads((directory / "shared_vocabulary.json").read_text(encoding="utf-8"))
        self.piece_to_id = {piece: token_id for token_id, piece in enumerate(self.pieces)}
        ctranslate2_model.write_vocabulary_map(model.head, self.pieces, directory / "vmap.txt")

    def load(
        self, beam_size: int, batch_size: int, precision: str, worker_count: int, thread_count: int, **options
    ) -> TranslateFunction:
        tokenizer = self.model.tokenizer
        translator = ctranslate2.Translator(
            str(self.directory), compute_type=precision, inter_threads=worker_count, intra_threads=thread_count
        )

        def translate(sentences: list[str]) -> list[str]:
            sources = [[self.pieces[token_id] for token_id in ids] for ids in tokenizer.encode(sentences)]
            max_length = compute_max_length(self.model.search, max(map(len, sources)))
            results = translator.translate_batch(
                sources, max_batch_size=batch_size, beam_size=beam_size, max_decoding_length=max_length, **options
            )
            return [tokenizer.decode([self.piece_to_id[piece] for piece in result.hypotheses[0]]) for result in results]

        return translate

    def require_agreement(self, model: ka.Seq2Seq, sentences: list[str]) -> None:
        """Verifies the conversion: with equal weights, greedy float32 search gives equal outputs."""
        outputs = self.load(1, 32, "float32", CPU_COUNT, 1)(sentences)
        match_count = sum(map(str.__eq__, model.translate(sentences, beam_size=1), outputs))
        assert match_count >= 0.98 * len(sentences), f"only {match_count} of {len(sentences)} greedy outputs agree"


def load_transformers(checkpoint: str, model: ka.Seq2Seq, beam_size: int, batch_size: int) -> TranslateFunction:
    """Returns transformers' `generate` in float32, on batches sorted by length."""
    import torch
    import transformers

    torch.set_num_threads(CPU_COUNT)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint).eval()
    tokenizer = model.tokenizer

    def translate(sentences: list[str]) -> list[str]:
        sources = tokenizer.encode(sentences)
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        translations = {}
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            ids = torch.from_numpy(tokenizer.pad([sources[index] for index in indices])).long()
            outputs = peer.generate(
                ids,
                attention_mask=ids != model.special_ids.pad,
                num_beams=beam_size,
                max_new_tokens=compute_max_length(model.search, ids.shape[1]),
                **({"early_stopping": True} if beam_size > 1 else {}),
            )
            translations |= zip(indices, map(tokenizer.decode, outputs.tolist()), strict=True)
        return [translations[index] for index in range(len(sources))]

    return translate
