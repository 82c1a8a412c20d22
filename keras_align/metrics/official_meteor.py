"""METEOR 1.5 (Denkowski and Lavie, 2014), computed by the official Java scorer."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from keras_align.metrics.coco_tokenizer import format_caption_signature, prepare_captions
from keras_align.metrics.optional_dependencies import find_meteor_jar
from keras_align.metrics.score import Score

# The locale is fixed because Java's lowercasing and number formatting depend on it.
_JAVA_OPTIONS = (
    "-Xmx2G",
    "-XX:+UseSerialGC",
    "-Dfile.encoding=UTF-8",
    "-Duser.language=en",
    "-Duser.country=US",
)
_SENTENCE_SCORE_PATTERN = re.compile(r"^Segment \d+ score:\s+(\d\S*)$", re.MULTILINE)
_CORPUS_SCORE_PATTERN = re.compile(r"^Final score:\s+(\d\S*)$", re.MULTILINE)


def meteor(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    *,
    tokenized: bool = False,
    timeout: float | None = None,
) -> Score:
    """Computes METEOR 1.5 for English. Requires the `meteor` extra and Java, which takes seconds to start per call.

    Args:
        hypotheses: One caption per image.
        references: A list of reference captions per image.
        tokenized: Whether to skip `tokenize_caption`. METEOR's normalization always applies.
        timeout: The time limit in seconds. Defaults to 300, plus 1 per 20 references.

    Returns:
        A `Score` whose corpus score is computed from the statistics summed over all images.

    Raises:
        OSError: If Java is missing, fails or exceeds `timeout`.
    """
    process = _run_scorer(*prepare_captions(hypotheses, references, tokenized), timeout)
    sentence_scores = [float(value) for value in _SENTENCE_SCORE_PATTERN.findall(process.stdout)]
    corpus_match = _CORPUS_SCORE_PATTERN.search(process.stdout)
    if process.returncode or corpus_match is None or len(sentence_scores) != len(hypotheses):
        reason = process.stderr.strip()[:300] or process.stdout.strip()[-300:] or "no output"
        raise OSError(
            f"The METEOR scorer exited with status {process.returncode} after {len(sentence_scores)} of "
            f"{len(hypotheses)} captions: {reason}"
        )
    signature = format_caption_signature("METEOR 1.5|en|norm", tokenized)
    return Score.from_fractions(sentence_scores, signature, float(corpus_match[1]))


def _run_scorer(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], timeout: float | None
) -> subprocess.CompletedProcess[str]:
    """Passes the captions in files, because the scorer's stdin protocol parses `|||` as a separator."""
    jar_path = find_meteor_jar("meteor")
    java_path = shutil.which("java")
    if java_path is None:
        raise OSError("METEOR requires Java, but `java` is not on PATH. Install a JRE, such as default-jre-headless.")
    # The file format requires a fixed reference count. Only the best reference is scored, so repeats have no effect.
    reference_count = max(map(len, references))
    padded_references = [texts[index % len(texts)] for texts in references for index in range(reference_count)]
    if timeout is None:
        timeout = 300 + len(padded_references) / 20
    with tempfile.TemporaryDirectory() as directory:
        hypotheses_path = Path(directory, "hypotheses")
        references_path = Path(directory, "references")
        _write_captions(hypotheses_path, hypotheses)
        _write_captions(references_path, padded_references)
        scorer_options = ["-l", "en", "-norm", "-r", str(reference_count)]
        try:
            return subprocess.run(
                [java_path, *_JAVA_OPTIONS, "-jar", jar_path, hypotheses_path, references_path, *scorer_options],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"The METEOR scorer timed out after {timeout:g} s and was terminated.") from None


def _write_captions(path: Path, captions: Iterable[str]) -> None:
    path.write_text("".join(" ".join(caption.split()) + "\n" for caption in captions), "utf-8")
