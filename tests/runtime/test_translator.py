"""`Translator`, with a search that copies its input."""

import multiprocessing
import pickle
import signal
import threading

import numpy as np
import pytest

from keras_align.errors import InvalidItemsError, UserError
from keras_align.runtime.translator import Translator
from support.echo_model import NON_TERMINATING_LINE, EchoSearch, get_tokenizer, write_echo_export

SENTENCES = ["A dog runs on the beach.", "Two children play in the snow.", "A woman reads a book."]
PARAGRAPH = " ".join(SENTENCES)


def build_translator(**options):
    return Translator(EchoSearch(), get_tokenizer(), **options)


@pytest.mark.parametrize("workers", [1, 3])
def test_order_is_kept_across_batches_and_chunks_and_blank_lines_are_not_searched(workers):
    lines = ["a" * (index * 7 % 11) for index in range(40)]
    translator = build_translator(batch_size=3, workers=workers)
    assert [result.text for result in translator.stream(lines, lines_at_once=16)] == lines
    assert translator.search.decode_sources() == sorted(filter(None, lines))
    assert max(map(len, translator.search.batches)) == 3


def test_each_sentence_is_searched_separately_and_each_line_gives_one_line():
    translator = build_translator(split_sentences=True)
    lines = [PARAGRAPH, "", "你好。再见。"]
    assert translator.translate(lines) == lines
    assert translator.search.decode_sources() == sorted([*SENTENCES, "你好。", "再见。"])


def test_token_limit_applies_to_sentences_not_to_lines():
    line = " ".join([PARAGRAPH] * 50)
    assert build_translator(split_sentences=True).translate([line]) == [line]
    with pytest.raises(InvalidItemsError, match="Line 1, sentence 2 has 32 tokens and the limit is 30"):
        build_translator(split_sentences=True, max_source_length=30).translate([PARAGRAPH])


def test_paragraph_is_translated_whole_if_split_sentences_is_false():
    translator = build_translator(split_sentences=False)
    translator.translate(["One sentence.", PARAGRAPH, PARAGRAPH])
    assert translator.search.decode_sources() == [PARAGRAPH, PARAGRAPH, "One sentence."]


def test_paragraph_is_invalid_if_the_model_does_not_record_split_sentences(tmp_path):
    translator = Translator.load(write_echo_export(tmp_path, split_sentences=None))
    with pytest.raises(InvalidItemsError, match="Line 2 has several sentences.*--split-sentences") as error:
        translator.translate([SENTENCES[0], PARAGRAPH, SENTENCES[1]])
    assert error.value.results == [SENTENCES[0], "", SENTENCES[1]]


def test_outputs_of_a_split_line_cover_all_its_sentences():
    (result,) = build_translator(split_sentences=True).stream([PARAGRAPH])
    expected_ids = sum(get_tokenizer().encode(SENTENCES), [])
    token_count = len(expected_ids)
    assert [sentence.text for sentence in result.sentences] == SENTENCES
    assert result.source_ids == expected_ids
    expected_outputs = {
        "ids": expected_ids,
        "lengths": token_count,
        "log_probs": -token_count,
        "scores": -3,
        "finished": True,
        "alignment": np.eye(token_count),
        "steps": np.full(token_count, 2),
        "source_steps": np.full(token_count, 3),
    }
    np.testing.assert_equal(dict(result.outputs), expected_outputs)


def test_split_line_is_unfinished_if_any_sentence_is():
    (result,) = build_translator(split_sentences=True).stream([f"It is short. It is {'very ' * 30}long."])
    assert [sentence.finished for sentence in result.sentences] == [True, False]
    assert not result.finished


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [
        ("x" * 2000, "Line 101 has 2002 tokens and the limit is 1024"),
        ("é" * 600_000, "Line 101 is over the limit of 1,000,000 bytes"),
        ("caf\udce9", "Line 101 cannot be encoded as UTF-8"),
        (float("nan"), "Line 101 must be a string"),
    ],
    ids=["tokens", "bytes", "surrogate", "type"],
)
def test_invalid_line_is_reported_and_other_lines_are_translated(invalid_line, message):
    lines = ["a"] * 100 + [invalid_line] + ["b"] * 100
    expected = ["a"] * 100 + [""] + ["b"] * 100
    translator = build_translator(split_sentences=True)
    with pytest.raises(InvalidItemsError, match=f"1 of 201 lines.*{message}") as raised:
        translator.translate(lines)
    error = pickle.loads(pickle.dumps(raised.value))  # as it would return from a worker process
    assert error.results == expected
    assert list(error.errors) == [100]

    stream = translator.stream(lines, lines_at_once=64)
    results = [next(stream) for _ in lines]
    assert [result.text for result in results] == expected
    assert message in results[100].error
    with pytest.raises(InvalidItemsError):
        next(stream)


def test_invalid_arguments_raise():
    with pytest.raises(UserError, match="not one string"):
        build_translator().translate("a")
    with pytest.raises(UserError, match="lines_at_once=0"):
        build_translator().stream(["a"], lines_at_once=0)
    with pytest.raises(UserError, match="batch_size=0"):
        build_translator(batch_size=0)


def test_long_lines_are_read_ahead_in_smaller_chunks():
    lines = iter([" " * 400_000] * 10)
    next(build_translator().stream(lines))
    assert len(list(lines)) == 7


def test_progress_is_reported_per_batch_and_sums_to_the_line_count():
    increments = []
    translator = build_translator(batch_size=2, split_sentences=True)
    list(translator.stream_chunks([[PARAGRAPH, "", "a", "b"], ["c"]], increments.append))
    assert sum(increments) == 5
    assert max(increments) < 4


@pytest.mark.parametrize(
    ("stored", "argument", "expected_sentence_count"), [(True, None, 3), (True, False, 0), (None, True, 3)]
)
def test_load_uses_the_stored_setting_unless_overridden(stored, argument, expected_sentence_count, tmp_path):
    translator = Translator.load(write_echo_export(tmp_path, stored), split_sentences=argument)
    (result,) = translator.stream([PARAGRAPH])
    assert len(result.sentences) == expected_sentence_count


@pytest.mark.integration
def test_translator_works_after_a_fork(tmp_path):
    translator = Translator.load(write_echo_export(tmp_path), batch_size=1, workers=2)

    def assert_translates():
        assert translator.translate(SENTENCES * 9) == SENTENCES * 9

    assert_translates()
    child = multiprocessing.get_context("fork").Process(target=assert_translates)
    child.start()
    child.join(timeout=60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.integration
def test_interrupt_cancels_an_onnx_search_and_the_translator_is_reusable(tmp_path):
    translator = Translator.load(write_echo_export(tmp_path), workers=1)
    search = translator.search
    has_returned = threading.Event()

    def interrupt_during_search(source):
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        try:
            return search(source)
        finally:
            has_returned.set()

    translator.search = interrupt_during_search
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            translator.translate([NON_TERMINATING_LINE])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert has_returned.wait(timeout=60)
    translator.search = search
    assert translator.translate(["a"]) == ["a"]
