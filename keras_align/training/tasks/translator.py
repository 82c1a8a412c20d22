"""Training a translator on sentence pairs."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_align import models
from keras_align.data import EncodedCorpus, learn_lexicon
from keras_align.errors import UserError
from keras_align.generation.options import LENGTH_MARGIN, SearchOptions
from keras_align.metrics import bleu
from keras_align.models.saving import require_serializable
from keras_align.runtime.tokenizer import require_token_count
from keras_align.text import Tokenizer
from keras_align.training.options import TrainingOptions
from keras_align.training.run_directory import RunDirectory, load_lexicon
from keras_align.training.task import Task, train
from keras_align.training.tasks.initial_model import (
    Architecture,
    get_model_settings,
    get_tokenizer,
    load_parent_model,
    validate_model_arguments,
)
from keras_align.training.tasks.sentence_level import infer_split_sentences
from keras_align.training.tasks.sentence_pairs import Pairs, align_columns, get_column_names, log_pairs
from keras_align.types import FilePath

_logger = logging.getLogger(__name__)

_DEFAULT_VOCABULARY_SIZE = 8000


def train_translator(
    architecture: Architecture,
    pairs: Pairs,
    folder: FilePath,
    validation: Pairs | None = None,
    options: TrainingOptions | None = None,
    vocabulary_size: int | None = None,
    resume: bool = False,
    verbose: bool = True,
    init_from: FilePath | None = None,
    split_sentences: bool | None = None,
    **model_options: Any,
) -> models.Seq2Seq:
    """Learns a vocabulary and trains a translator into a run directory.

    Args:
        architecture: A name from `ka.models.TRANSLATORS`, or a function from a tokenizer to a `Seq2Seq`. With
            `init_from`, `None` or the name of that run's model.
        pairs: (source, target) sentences that can be iterated repeatedly, such as a list or `ka.data.ParallelText`.
        folder: The run directory. It must be new or empty unless `resume` is true.
        validation: Pairs on which greedy BLEU selects the model. A `ka.data.ParallelTable` is read in the direction
            of the training table, by column name.
        options: The training options; by default `TrainingOptions()`.
        vocabulary_size: The maximum number of tokens to learn; by default 8,000.
        resume: Whether to continue from the directory's checkpoint, if it has one. The settings and the data must be
            the same.
        verbose: Whether to write progress to stderr.
        init_from: A run to fine-tune. Its model and vocabulary are kept, and its weights are a candidate for the
            best model.
        split_sentences: Whether the model's input is split into sentences before translation. By default, inferred
            from `pairs`.
        **model_options: Passed to `ka.models.build`, or to the `architecture` function.

    Returns:
        The model with the best validation BLEU or, without `validation`, the last.
    """
    if iter(pairs) is pairs:
        raise UserError("`pairs` is read more than once, so it cannot be an iterator; pass a list.")
    new_model_arguments = {"vocabulary_size": vocabulary_size, **model_options}
    validate_model_arguments(architecture, models.TRANSLATORS, init_from, new_model_arguments)
    max_vocabulary_size = _DEFAULT_VOCABULARY_SIZE if vocabulary_size is None else vocabulary_size
    column_names = get_column_names(pairs)
    training_pairs = align_columns(pairs, column_names)
    aligned_validation = align_columns(validation or (), column_names)
    validation_pairs = list(aligned_validation)

    def build_model() -> models.Seq2Seq:
        if init_from is not None:
            return load_parent_model(init_from, architecture, is_captioner=False)
        tokenizer = Tokenizer.learn(itertools.chain.from_iterable(training_pairs), max_vocabulary_size)
        if callable(architecture):
            model = architecture(tokenizer, **model_options)
            require_serializable(model)
            return model
        return models.build(str(architecture), tokenizer, **model_options)

    def encode_corpus(model: models.Seq2Seq) -> EncodedCorpus:
        corpus = EncodedCorpus(training_pairs, get_tokenizer(model))
        for message in corpus.describe_skipped_pairs():
            _logger.warning(message)
        model.search = _fit_max_length_ratio(model.search, corpus)
        if init_from is not None:
            model.search = _widen_length_limits(model.search, corpus)
        _set_split_sentences(model, corpus, split_sentences, is_fine_tuning=init_from is not None)
        return corpus

    def create_validator(model: models.Seq2Seq) -> Callable[[], float] | None:
        return _create_bleu_validator(model, validation_pairs) if validation_pairs else None

    def describe_corpus(corpus: EncodedCorpus, run: RunDirectory) -> None:
        log_pairs("training", training_pairs)
        log_pairs("validation", aligned_validation)
        _save_lexicon(corpus, run, init_from)

    settings = get_model_settings(architecture, init_from, max_vocabulary_size, model_options)
    settings["split_sentences"] = split_sentences
    settings["validation_data"] = hashlib.sha256(json.dumps(list(map(list, validation_pairs))).encode()).hexdigest()
    task = Task(
        settings,
        build_model,
        encode_corpus,
        create_validator,
        metric="BLEU",
        describe=describe_corpus,
        is_fine_tuning=init_from is not None,
    )
    return train(task, folder, options, resume, verbose)


def _set_split_sentences(
    model: models.Seq2Seq, corpus: EncodedCorpus, override: bool | None, is_fine_tuning: bool
) -> None:
    value = model.source_spec.split_sentences
    if override is not None:
        value = override
    elif is_fine_tuning:
        value = infer_split_sentences(corpus, default=value)
    elif value is None:  # otherwise the user's builder has set it, or it was loaded from a checkpoint
        value = infer_split_sentences(corpus, default=False)
    model.source_spec = dataclasses.replace(model.source_spec, split_sentences=value)
    if value:
        _logger.info("The model will translate each sentence of a line separately; --no-split-sentences disables that.")
    elif value is not None:
        _logger.info("The model will translate each line whole; --split-sentences splits lines into sentences.")


def _save_lexicon(corpus: EncodedCorpus, run: RunDirectory, init_from: FilePath | None) -> None:
    # A fine-tuned model still generates its parent's tokens, so a lexicon without the parent's would be incomplete.
    is_parent_lexicon_missing = init_from is not None and not RunDirectory(init_from).lexicon_path.exists()
    if run.lexicon_path.exists() or is_parent_lexicon_missing:
        return
    lexicon = learn_lexicon(corpus)
    if init_from is not None:
        lexicon = lexicon.joined(load_lexicon(init_from))
    lexicon.save(run.lexicon_path)


def _fit_max_length_ratio(search: SearchOptions, corpus: EncodedCorpus) -> SearchOptions:
    """Raises `max_length_ratio` for a corpus whose targets are much longer than its sources."""
    if search.max_length_ratio is None:
        return search
    source_lengths, target_lengths = corpus.lengths.T
    required_ratio = 1.25 * float(np.quantile((target_lengths - LENGTH_MARGIN) / source_lengths, 0.999))
    return dataclasses.replace(search, max_length_ratio=max(search.max_length_ratio, round(required_ratio, 2)))


def _widen_length_limits(search: SearchOptions, corpus: EncodedCorpus) -> SearchOptions:
    """Allows every target length of `corpus`: a parent's limits, such as a summary's minimum, are for its own task."""
    target_lengths = corpus.lengths[:, 1]
    return search.with_changes(
        min_length=min(search.min_length, int(target_lengths.min())),
        max_length=max(search.max_length, int(target_lengths.max())),
    )


def _create_bleu_validator(model: models.Seq2Seq, pairs: list[tuple[str, str]]) -> Callable[[], float]:
    translator = model.translator(beam_size=1)
    sources = [source for source, _ in pairs]
    references = [[target] for _, target in pairs]
    for line_number, ids in enumerate(translator.tokenizer.encode(sources), start=1):
        require_token_count(f"Validation line {line_number}", len(ids))
    translator.translate(sources[:1])  # traces the search now, so that the first validation's duration excludes that
    return lambda: bleu(translator.translate(sources), references).score
