import shutil
import sys

import pytest

from keras_align.metrics import meteor

coco_meteor = pytest.importorskip("pycocoevalcap.meteor.meteor", reason='METEOR requires pip install ".[meteor]"')


@pytest.fixture
def install_fake_java(monkeypatch, tmp_path):
    """Returns a function that installs a shell script as `java` on PATH."""
    if sys.platform == "win32":
        pytest.skip("requires a POSIX shell")

    def install_script(script):
        (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "java").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return install_script


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("java"), reason="METEOR requires Java")
def test_scores_match_pycocoevalcap_and_separators_are_literal():
    images = [
        ["a man rides\na bike", "a person is riding a bicycle"],
        ["", "a cat", "a pet"],
        ["two dogs running", "dogs run", "x", "two dogs\r\nrunning"],
        ["a café ||| sofa", "a café couch"],
        ["red bus", "red bus ||| green tree"],
    ]
    result = meteor([texts[0] for texts in images], [texts[1:] for texts in images], tokenized=True)

    # pycocoevalcap cannot pass "|||" to the scorer, so it receives the form that METEOR's normalization produces.
    escaped_images = [[" ".join(text.replace("|||", "| | |").split()) for text in texts] for texts in images]
    references = {index: texts[1:] for index, texts in enumerate(escaped_images)}
    hypotheses = {index: texts[:1] for index, texts in enumerate(escaped_images)}
    corpus_score, sentence_scores = coco_meteor.Meteor().compute_score(references, hypotheses)
    assert result.score == pytest.approx(100 * corpus_score)
    assert result.sentences == pytest.approx([100 * value for value in sentence_scores])
    assert result.sentences[1:3] == (0, 100)


@pytest.mark.integration
def test_captions_are_tokenized_before_scoring(install_fake_java):
    install_fake_java('while [ "$1" != -jar ]; do shift; done; cat "$3" "$4" >&2; exit 1')
    with pytest.raises(OSError, match="a dog 's toy\ntwo cats$"):
        meteor(["A dog's toy."], [["Two CATS!"]])


def test_missing_java_raises(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="requires Java"):
        meteor(["a"], [["a"]])


def test_missing_extra_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[meteor\]"'):
        meteor(["a"], [["a"]])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("script", "timeout", "message"),
    [
        ("echo OutOfMemoryError >&2; exit 1", None, "status 1 after 0 of 2 captions: OutOfMemoryError"),
        ("echo 'Segment 1 score: 0.5'; echo 'Final score: 0.5'", None, "status 0 after 1 of 2"),
        ("exec sleep 60", 0.2, "timed out after 0.2 s"),
    ],
)
def test_scorer_failure_or_timeout_raises(script, timeout, message, install_fake_java):
    install_fake_java(script)
    with pytest.raises(OSError, match=message):
        meteor(["a", "b"], [["a"], ["b"]], timeout=timeout)
