"""The functions behind the signatures of a model that takes token ids."""

import tensorflow as tf

from keras_align.exporting.saved_model import status
from keras_align.exporting.saved_model.graph_tokenizer import GraphTokenizer, split_language_codes
from keras_align.exporting.saved_model.grouped_search import GroupedSearch, Tensors
from keras_align.exporting.saved_model.sentence_splitting import join_sentences, split_sentences
from keras_align.runtime.lines import MAX_LINE_BYTES
from keras_align.runtime.seeds import SEED_COUNT, SENTENCE_SEED_STRIDE
from keras_align.runtime.tokenizer import MAX_PIECES
from keras_align.types import Tensor

TEXT_OUTPUT_SOURCES = ("ids", "lengths", "scores", "finished")  # the search outputs from which text is returned


def search_ids(
    search: GroupedSearch,
    max_source_length: int | None,
    source: Tensor,
    source_length: Tensor,
    seed: Tensor | None = None,
) -> Tensors:
    """The `ids` signature.

    The server pads a batch with each tensor's first element, so only `source_length` can mark the end of a row.

    Args:
        search: The export's search.
        max_source_length: The largest `source_length` that is searched, if there is a limit.
        source: Token ids, int32 (B, S).
        source_length: The count of valid ids in each row, int32 (B,).
        seed: For sampling, the seed of each row, int32 (B,).

    Returns:
        The outputs of the search, and `status`.
    """
    length_limit = max_source_length or tf.int32.max
    width = tf.shape(source)[1]
    lengths = tf.clip_by_value(source_length, 0, width)
    valid_ids = tf.boolean_mask(source, tf.sequence_mask(lengths, width))
    sources = tf.RaggedTensor.from_row_lengths(valid_ids, tf.cast(lengths, tf.int64), validate=False)
    is_readable = (lengths == source_length) & _is_in_vocabulary(search, sources)
    input_status = status.get_input_status(is_readable, lengths <= length_limit, lengths == 0)
    outputs = search.search_tokens(sources, input_status == status.OK, tf.minimum(width, length_limit), seeds=seed)
    return {**outputs, "status": status.get_output_status(input_status, outputs["finished"][:, 0])}


def translate_text(
    search: GroupedSearch,
    tokenizer: GraphTokenizer,
    max_source_length: int,
    with_alignment: bool,
    text: Tensor,
    seed: Tensor | None = None,
) -> Tensors:
    """The `serving_default` and `alignment` signatures.

    If the model's `source_spec.split_sentences` is true, each sentence of a row is translated separately. The row's
    `score` is then the sum of its sentences' scores, and its `alignment` is block diagonal. The source prefix is
    in neither `alignment` nor `source_pieces`.

    Args:
        search: The export's search.
        tokenizer: The export's tokenizer.
        max_source_length: The largest token count of a sentence.
        with_alignment: Whether to return the alignment, and the pieces and lengths of its axes.
        text: UTF-8 text, string (B,).
        seed: For sampling, the seed of each row, int32 (B,).

    Returns:
        `translation`, `score` and `status`, and the outputs that `with_alignment` adds.
    """
    is_utf8 = tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace") == text
    is_within_limit = tf.strings.length(text) <= MAX_LINE_BYTES
    text = tf.where(is_utf8 & is_within_limit, text, "")
    is_split = bool(search.function.source_spec.split_sentences)
    if is_split:
        sentences = split_source_sentences(text, tokenizer.reads_language_codes)
    else:
        sentences = tf.RaggedTensor.from_uniform_row_length(text, 1, validate=False)
    sentence_rows = sentences.value_rowids()

    def sum_by_row(values: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(values, sentence_rows, tf.size(text))

    def is_true_for_row(condition: Tensor) -> Tensor:
        return sum_by_row(tf.cast(~condition, tf.int32)) == 0

    sources = tokenizer.encode(sentences.values)
    source_lengths = tf.cast(sources.row_lengths(), tf.int32)
    # A blank sentence has only the source prefix and the EOS token.
    source_lengths = tf.where(source_lengths > tokenizer.prefix_length + 1, source_lengths, 0)
    row_source_lengths = sum_by_row(source_lengths)
    is_within_limit &= is_true_for_row(source_lengths <= max_source_length)
    if with_alignment:
        # The alignment's size is quadratic in the length of the whole row.
        is_within_limit &= row_source_lengths <= MAX_PIECES
    is_readable = is_utf8 & is_true_for_row(_is_in_vocabulary(search, sources))
    input_status = status.get_input_status(is_readable, is_within_limit, row_source_lengths == 0)
    if search.function.source_spec.split_sentences is None:
        has_several_sentences = split_sentences(text).row_lengths() > 1
        input_status = tf.where(has_several_sentences, status.SEVERAL_SENTENCES, input_status)

    is_searched = tf.gather(input_status == status.OK, sentence_rows) & (source_lengths > 0)
    source_lengths = tf.where(is_searched, source_lengths, 0)
    width = tf.maximum(tf.reduce_max(source_lengths), 1)
    output_names = (*TEXT_OUTPUT_SOURCES, "alignment") if with_alignment else TEXT_OUTPUT_SOURCES
    seeds = None if seed is None else _derive_sentence_seeds(seed, sentences, is_searched)
    best = {name: x[:, 0] for name, x in search.search_tokens(sources, is_searched, width, output_names, seeds).items()}

    translations = tokenizer.decode(best["ids"], best["lengths"])
    outputs = {
        "translation": join_sentences(sentences.with_values(translations)) if is_split else translations,
        "score": sum_by_row(best["scores"]),
        "status": status.get_output_status(input_status, is_true_for_row(best["finished"] | ~is_searched)),
    }
    if not with_alignment:
        return outputs

    source_ids = sources.to_tensor(shape=tf.stack([tf.size(source_lengths), width]))
    target_ids = best["ids"]
    alignment = best["alignment"]
    if tokenizer.prefix_length:
        # If no row was searched, these have a single column, which stays.
        first_column = tf.minimum(tokenizer.prefix_length, width - 1)
        source_ids = source_ids[:, first_column:]
        alignment = alignment[:, :, first_column:]
        source_lengths = tf.maximum(source_lengths - tokenizer.prefix_length, 0)
    row_source_lengths = sum_by_row(source_lengths)
    row_target_lengths = sum_by_row(best["lengths"])
    if is_split:
        source_ids = _concatenate_ids(source_ids, source_lengths, row_source_lengths)
        target_ids = _concatenate_ids(target_ids, best["lengths"], row_target_lengths)
        shape = tf.concat([tf.shape(target_ids), tf.shape(source_ids)[1:]], 0)
        alignment = _build_block_diagonal(alignment, sentences, best["lengths"], source_lengths, shape)
    return {
        **outputs,
        "alignment": alignment,
        "pieces": tokenizer.get_pieces(target_ids, row_target_lengths),
        "length": row_target_lengths,
        "source_pieces": tokenizer.get_pieces(source_ids, row_source_lengths, is_source=True),
        "source_length": row_source_lengths,
    }


def split_source_sentences(texts: Tensor, reads_language_codes: bool) -> tf.RaggedTensor:
    """Splits `texts` (B,) into sentences. With `reads_language_codes`, each one starts with its text's code."""
    if not reads_language_codes:
        return split_sentences(texts)
    codes, texts = split_language_codes(texts)
    sentences = split_sentences(texts)
    is_blank = tf.strings.strip(sentences.values) == ""
    sentence_codes = tf.where(is_blank, "", tf.gather(codes, sentences.value_rowids()))
    return sentences.with_values(sentence_codes + sentences.values)


def _derive_sentence_seeds(row_seeds: Tensor, sentences: tf.RaggedTensor, is_searched: Tensor) -> Tensor:
    """The graph counterpart of `runtime.seeds.derive_seed`, for the searched sentences of each row."""
    sentence_rows = sentences.value_rowids()
    preceding_counts = tf.cumsum(tf.cast(is_searched, tf.int64), exclusive=True)
    sentence_indices = preceding_counts - tf.gather(preceding_counts, tf.gather(sentences.row_starts(), sentence_rows))
    seeds = tf.cast(tf.gather(row_seeds, sentence_rows), tf.int64) + sentence_indices * SENTENCE_SEED_STRIDE
    return tf.cast(seeds % SEED_COUNT, tf.int32)


def _is_in_vocabulary(search: GroupedSearch, sources: tf.RaggedTensor) -> Tensor:
    vocabulary_size = search.function.source_vocabulary_size or tf.int32.max
    is_outside = (sources.values < 0) | (sources.values >= vocabulary_size)
    return tf.math.unsorted_segment_sum(tf.cast(is_outside, tf.int32), sources.value_rowids(), sources.nrows()) == 0


def _concatenate_ids(ids: Tensor, lengths: Tensor, row_lengths: Tensor) -> Tensor:
    """Concatenates the valid `ids` of consecutive sentences into padded rows of `row_lengths`."""
    valid_ids = tf.boolean_mask(ids, tf.sequence_mask(lengths, tf.shape(ids)[1]))
    rows = tf.RaggedTensor.from_row_lengths(valid_ids, row_lengths, validate=False)
    return rows.to_tensor(shape=tf.stack([tf.size(row_lengths), tf.maximum(tf.reduce_max(row_lengths), 1)]))


def _build_block_diagonal(
    alignments: Tensor, sentences: tf.RaggedTensor, target_lengths: Tensor, source_lengths: Tensor, shape: Tensor
) -> Tensor:
    """Places each sentence's alignment on the diagonal of its row's alignment, of `shape` (B, T, S)."""
    sentence_rows = tf.cast(sentences.value_rowids(), tf.int32)
    first_sentences = tf.gather(sentences.row_starts(), sentence_rows)
    lengths = tf.stack([target_lengths, source_lengths], axis=1)
    request_offsets = tf.cumsum(lengths, exclusive=True)
    row_offsets = request_offsets - tf.gather(request_offsets, first_sentences)
    block_origins = tf.concat([tf.expand_dims(sentence_rows, 1), row_offsets], 1)

    target_mask = tf.sequence_mask(target_lengths, tf.shape(alignments)[1])
    source_mask = tf.sequence_mask(source_lengths, tf.shape(alignments)[2])
    indices = tf.cast(tf.where(tf.expand_dims(target_mask, 2) & tf.expand_dims(source_mask, 1)), tf.int32)
    row_indices = tf.gather(block_origins, indices[:, 0]) + indices * [0, 1, 1]
    return tf.scatter_nd(row_indices, tf.gather_nd(alignments, indices), shape)
