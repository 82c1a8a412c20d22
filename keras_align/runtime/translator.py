"""Text-to-text translation around any search function."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .batching import group_by_length
from .errors import UserError, collect_texts, raise_after_results
from .lines import Line, require_valid_text
from .seeds import SEED_INPUT, derive_seed, resolve_seed
from .sentences import split_sentences
from .sessions import get_cpu_count, is_large_model, load_export, single_thread_scope
from .tokenizer import MAX_PIECES, Tokenizer, require_token_count
from .translation import Translation, join_translations, remove_source_prefix
from .types import Arrays

__all__ = ["ProgressCallback", "Translation", "Translator"]

# The lines of a chunk are sorted by length together. Its limits bound the memory of a long stream.
_MAX_CHUNK_LINES = 4096
_MAX_CHUNK_CHARACTERS = 1_000_000
# A search of at most this many output tokens ends soon after Ctrl-C, and a thread switch would add to its latency.
_MAX_INLINE_TOKENS = 128
_MIN_ROWS_PER_WORKER = 8  # fewer rows are faster as one batch, which reads the weights once per step

ProgressCallback = Callable[[int], object]


class Translator:
    """Translates lines of text with any search function: splits, tokenizes, batches by length and keeps the order.

    Args:
        search: Maps padded token ids (B, S) to the outputs of the search, each with leading axes (B, N).
        tokenizer: The model's tokenizer.
        batch_size: The limit on the number of sentences per call of `search`.
        workers: The number of threads that call `search`.
        split_sentences: Whether to translate each sentence of a line separately. With `None`, which means
            that the right choice is unknown, a line with several sentences is invalid.
        max_source_length: The encoder's limit on the tokens per sentence, if it is below 1,024.
        cancel: Aborts the running calls of `search`. If given, a `KeyboardInterrupt` stops a search at once.
        max_length_ratio: The search's limit on output tokens per source token, if it has one.
        is_sampling: Whether `search` takes each row's seed, int32 (B,), as the keyword argument `seed`.
    """

    def __init__(
        self,
        search: Callable[..., Arrays],
        tokenizer: Tokenizer,
        batch_size: int = 32,
        workers: int = 1,
        split_sentences: bool | None = False,
        max_source_length: int | None = None,
        cancel: Callable[[], None] | None = None,
        max_length_ratio: float | None = None,
        is_sampling: bool = False,
    ) -> None:
        if batch_size < 1 or workers < 1:
            raise UserError(f"`batch_size` and `workers` must be at least 1. Received: {batch_size=}, {workers=}")
        self.search = search
        self.tokenizer = tokenizer
        self.batch_size = batch_size
        self.workers = workers
        self.split_sentences = split_sentences
        self.max_source_length = min(max_source_length or MAX_PIECES, MAX_PIECES)
        self.is_sampling = is_sampling
        self._cancel = cancel
        self._max_length_ratio = max_length_ratio
        self._executors: dict[int, ThreadPoolExecutor] = {}

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        batch_size: int = 32,
        workers: int | None = None,
        split_sentences: bool | None = None,
        provider: str | None = None,
    ) -> "Translator":
        """Opens an ONNX or LiteRT export.

        Args:
            path: The export's `model.onnx` or `model.tflite`.
            batch_size: The limit on the number of sentences per batch.
            workers: The number of threads; by default one per core. Several batches run on one thread each, and a
                large model runs a single batch on all of them.
            split_sentences: Whether to split lines into sentences; by default the setting stored in the export.
            provider: ONNX Runtime's execution provider, such as "CUDAExecutionProvider"; by default the CPU's.

        Returns:
            The translator.
        """
        workers = workers or get_cpu_count()
        thread_count = workers if Path(path).is_file() and is_large_model(Path(path)) else 1
        session, tokenizer, manifest = load_export(path, thread_count, provider)
        source_spec = manifest.get_source_spec()
        source_spec.require_translator()
        input_name, input_info = next(iter(manifest.inputs.items()))
        return cls(
            lambda ids, **seed_input: session({input_name: ids.astype(input_info.dtype), **seed_input}),
            tokenizer,
            min(batch_size, manifest.static_shape[0]) if manifest.static_shape else batch_size,
            workers,
            source_spec.split_sentences if split_sentences is None else split_sentences,
            manifest.max_source_length,
            session.cancel,
            (manifest.search or {}).get("max_length_ratio"),
            manifest.is_sampling,
        )

    def translate(self, sentences: Iterable[str], seed: int | None = None) -> list[str]:
        """Translates lines of text.

        Args:
            sentences: The lines, each a sentence or a paragraph.
            seed: For sampling: with a line's position, it determines that line's random numbers. By default random.

        Returns:
            One line for each, blank for a blank one.

        Raises:
            InvalidItemsError: If any line is invalid. Its `results` holds the translations of all the others.
        """
        return collect_texts(self.stream(sentences, seed=seed))

    def stream(
        self, sentences: Iterable[str], lines_at_once: int = _MAX_CHUNK_LINES, seed: int | None = None
    ) -> Iterator[Translation]:
        """Translates lines of text lazily, with their scores and alignments.

        Args:
            sentences: The lines, each a sentence or a paragraph.
            lines_at_once: The number of lines to read ahead and batch together.
            seed: For sampling: with a line's position, it determines that line's random numbers. By default random.

        Returns:
            An iterator with one result per line, in order. An invalid line's result is empty and has an `error`,
            and the iterator then raises `InvalidItemsError` after its last result.
        """
        if isinstance(sentences, str):
            raise UserError(f"`sentences` must be a list of strings, not one string. Received: {sentences!r:.60}")
        if lines_at_once < 1:
            raise UserError(f"`lines_at_once` must be at least 1. Received: {lines_at_once=}")
        return self.stream_chunks(_split_into_chunks(sentences, lines_at_once), seed=seed)

    def stream_chunks(
        self, chunks: Iterable[Iterable[Line]], on_progress: ProgressCallback | None = None, seed: int | None = None
    ) -> Iterator[Translation]:
        """Like `stream`, but yields all results of a chunk before it reads the next chunk.

        Args:
            chunks: Groups of lines, in which a `UserError` stands for a line that could not be read.
            on_progress: Called after each batch with the approximate number of additional lines translated.
            seed: For sampling: with a line's position, it determines that line's random numbers. By default random.

        Returns:
            An iterator like that of `stream`.
        """
        seed = resolve_seed(seed, self.is_sampling)

        def translate_chunks() -> Iterator[Translation]:
            line_count = 0
            for chunk in chunks:
                for lines in _split_into_chunks(chunk, _MAX_CHUNK_LINES):
                    yield from self._translate_lines(lines, line_count + 1, on_progress or (lambda count: None), seed)
                    line_count += len(lines)

        return raise_after_results(translate_chunks(), "lines")

    def _translate_lines(
        self, lines: list[Line], first_line_number: int, on_progress: ProgressCallback, seed: int
    ) -> list[Translation]:
        sources: list[list[int]] = []
        seeds: list[int] = []
        spans: list[slice | str] = []  # for each line, its range of `sources` or its error message
        for line_number, line in enumerate(lines, start=first_line_number):
            try:
                line_sources = self._encode_line(line, line_number)
            except UserError as error:
                spans.append(str(error))
            else:
                spans.append(slice(len(sources), len(sources) + len(line_sources)))
                sources += line_sources
                seeds += [derive_seed(seed, line_number - 1, index) for index in range(len(line_sources))]
        translations = self._translate_sources(sources, seeds, len(lines), on_progress)
        return [
            join_translations(translations[span]) if isinstance(span, slice) else Translation("", [], {}, error=span)
            for span in spans
        ]

    def _encode_line(self, line: Line, line_number: int) -> list[list[int]]:
        """Returns the token ids of each sentence of `line`; for a blank line, one blank sentence."""
        text = require_valid_text(line, f"Line {line_number}")
        if self.split_sentences is None and len(split_sentences(text)) > 1:
            # Splitting would break a summarizer, and not splitting can omit text, so the user has to choose.
            raise UserError(
                f"Line {line_number} has several sentences, and the model does not record whether it was trained on "
                "single sentences. Pass --split-sentences to translate each separately, or --no-split-sentences to "
                "translate the line whole (`split_sentences=` in Python)."
            )
        sentences = [text]
        if self.split_sentences:
            language_code, text = self.tokenizer.split_language_code(text)
            sentences = [language_code + sentence for sentence in split_sentences(text)]
        sources = [ids for ids in self.tokenizer.encode(sentences) if not self.tokenizer.is_blank(ids)]
        sources = sources or self.tokenizer.encode([""])
        for sentence_number, ids in enumerate(sources, start=1):
            description = f"Line {line_number}" + (f", sentence {sentence_number}" if len(sources) > 1 else "")
            require_token_count(description, len(ids), self.max_source_length)
        return sources

    def _translate_sources(
        self, sources: list[list[int]], seeds: list[int], line_count: int, on_progress: ProgressCallback
    ) -> list[Translation]:
        def search_batch(indices: list[int]) -> Arrays:
            seed_input = (
                {SEED_INPUT: np.array([seeds[index] for index in indices], np.int32)} if self.is_sampling else {}
            )
            with single_thread_scope(is_parallel):
                return self.search(self.tokenizer.pad([sources[index] for index in indices]), **seed_input)

        translations = [Translation("", ids, {}) for ids in sources]
        lengths = [0 if self.tokenizer.is_blank(ids) else len(ids) for ids in sources]  # blank lines are not searched
        rows_per_worker = max(math.ceil(len(sources) / self.workers), _MIN_ROWS_PER_WORKER)
        batches = group_by_length(lengths, max_rows=min(self.batch_size, rows_per_worker))
        is_parallel = self.workers > 1 and len(batches) > 1
        # Python handles a signal only between native calls, so a cancellable search runs outside the calling thread.
        is_short = self._max_length_ratio is not None and sum(lengths) * self._max_length_ratio <= _MAX_INLINE_TOKENS
        needs_cancellation = self._cancel is not None and not is_short
        use_threads = needs_cancellation or is_parallel
        batch_outputs = self._get_executor().map(search_batch, batches) if use_threads else map(search_batch, batches)
        reported_line_count = 0
        try:
            sentence_counts = itertools.accumulate(map(len, batches))
            for indices, outputs, sentence_count in zip(batches, batch_outputs, sentence_counts, strict=True):
                for row, index in enumerate(indices):
                    best_outputs = {name: values[row, 0] for name, values in outputs.items()}
                    text = self.tokenizer.decode(best_outputs["ids"].tolist())
                    translations[index] = Translation(text, sources[index], best_outputs)
                completed_line_count = line_count * sentence_count // len(sources)
                on_progress(completed_line_count - reported_line_count)
                reported_line_count = completed_line_count
        except KeyboardInterrupt:
            if use_threads:
                self._executors.pop(os.getpid()).shutdown(wait=False, cancel_futures=True)
            if self._cancel is not None:
                self._cancel()
            raise
        on_progress(line_count - reported_line_count)
        return [remove_source_prefix(translation, self.tokenizer.prefix_length) for translation in translations]

    def _get_executor(self) -> ThreadPoolExecutor:
        """Returns this process's thread pool: a forked child inherits the parent's pool but none of its threads."""
        process_id = os.getpid()
        if process_id not in self._executors:
            self._executors = {process_id: ThreadPoolExecutor(self.workers)}
        return self._executors[process_id]


def _split_into_chunks(lines: Iterable[Line], max_lines: int) -> Iterator[list[Line]]:
    chunk = []
    character_count = 0
    for line in lines:
        chunk.append(line)
        character_count += len(line) if isinstance(line, str) else 0
        if len(chunk) == max_lines or character_count >= _MAX_CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            character_count = 0
    if chunk:
        yield chunk
