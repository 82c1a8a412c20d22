"""`keras-align score`."""

import json
import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from keras_align.metrics import Score
    from keras_align.metrics.corpus_reader import Corpus

_logger = logging.getLogger(__name__)

_INPUT_FILE = click.Path(exists=True, dir_okay=False)
_INDEX_BASE = click.IntRange(0, 1)
_METRIC_NAMES = ("bleu", "coco-bleu", "meteor", "rouge", "cider", "spice", "aer")


@dataclass(frozen=True)
class _MetricOptions:
    """The command's options that apply to only some metrics."""

    tokenized: bool
    bleu_tokenizer: str | None
    cider_corpus: tuple[str, ...]
    scene_graphs: bool
    hypotheses_base: int | None
    references_base: int | None

    def require_applicable(self, metric_names: list[str]) -> None:
        """Raises `click.UsageError` for an option that none of the selected metrics would use."""
        if self.scene_graphs and metric_names != ["spice"]:
            raise click.UsageError("--scene-graphs requires --metric spice and no other metric.")
        if self.tokenized and self.bleu_tokenizer is not None and set(metric_names) - {"spice"} == {"bleu"}:
            raise click.UsageError("--tokenized and --bleu-tokenizer both set the tokenizer of bleu; pass only one.")
        for option_name, is_set, applicable_metrics in (
            ("--tokenized", self.tokenized, ("bleu", "coco-bleu", "meteor", "rouge", "cider")),
            ("--bleu-tokenizer", self.bleu_tokenizer is not None, ("bleu",)),
            ("--cider-corpus", bool(self.cider_corpus), ("cider",)),
            ("--hypotheses-base", self.hypotheses_base is not None, ("aer",)),
            ("--references-base", self.references_base is not None, ("aer",)),
        ):
            if is_set and set(metric_names).isdisjoint(applicable_metrics):
                raise click.UsageError(
                    f"{option_name} applies only to --metric {', '.join(applicable_metrics)}. "
                    f"Selected metrics: {', '.join(metric_names)}"
                )


@click.command()
@click.option(
    "--hypotheses",
    "hypotheses_path",
    type=_INPUT_FILE,
    required=True,
    help="Text with one hypothesis per line, the output of `caption`, or COCO results (.json).",
)
@click.option(
    "--references",
    "reference_paths",
    type=_INPUT_FILE,
    required=True,
    multiple=True,
    help="Line-aligned text, or a captions file such as COCO annotations (.json). Repeat for more references.",
)
@click.option(
    "--metric",
    "selected_metrics",
    type=click.Choice(_METRIC_NAMES, case_sensitive=False),
    multiple=True,
    help="Repeat for several metrics.  [default: bleu; coco-bleu, rouge and cider if --references is a captions file]",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object that maps each metric name to its score.")
@click.option("--tokenized", is_flag=True, help="The text is already tokenized; split it on whitespace only.")
@click.option(
    "--bleu-tokenizer",
    metavar="NAME",
    help="For bleu: sacreBLEU's tokenizer, such as 13a, intl, zh, char or none.  [default: by writing system]",
)
@click.option(
    "--cider-corpus",
    type=_INPUT_FILE,
    multiple=True,
    help="For cider: the references in which to count document frequencies. Required for a single image.",
)
@click.option(
    "--scene-graphs", is_flag=True, help="For spice: parse each caption as a graph, as in ( cat , on , mat )."
)
@click.option(
    "--hypotheses-base", type=_INDEX_BASE, help="For aer: the first word's index in --hypotheses.  [default: inferred]"
)
@click.option(
    "--references-base", type=_INDEX_BASE, help="For aer: the first word's index in --references.  [default: inferred]"
)
def score(
    hypotheses_path: str,
    reference_paths: tuple[str, ...],
    selected_metrics: tuple[str, ...],
    as_json: bool,
    **metric_options: Any,
) -> None:
    """Score translations, captions or word alignments. All scores are scaled by 100."""
    options = _MetricOptions(**metric_options)
    metric_names = list(dict.fromkeys(selected_metrics))
    if "aer" not in metric_names:
        scores = _score_texts(hypotheses_path, reference_paths, metric_names, options)
    elif len(metric_names) == len(reference_paths) == 1:
        scores = {"aer": _score_alignments(hypotheses_path, reference_paths[0], options)}
    else:
        raise click.UsageError("--metric aer requires exactly one --references file and no other metric.")

    if as_json:
        click.echo(json.dumps({name: result.score for name, result in scores.items()}))
    else:
        for name, result in scores.items():
            click.echo(f"{name:7} {result.score:6.2f}  {result.signature}")


def _score_alignments(hypotheses_path: str, references_path: str, options: _MetricOptions) -> "Score":
    from keras_align.metrics import aer, read_alignments

    options.require_applicable(["aer"])
    predicted, gold = read_alignments(
        hypotheses_path, references_path, options.hypotheses_base, options.references_base
    )
    signature = f"AER|hypotheses-base:{predicted.base}|references-base:{gold.base}"
    return replace(aer(predicted.possible, gold.sure, gold.possible), signature=signature)


def _score_texts(
    hypotheses_path: str, reference_paths: tuple[str, ...], metric_names: list[str], options: _MetricOptions
) -> dict[str, "Score"]:
    from keras_align.metrics.corpus_reader import read_corpus

    corpus = read_corpus(hypotheses_path, reference_paths)
    if not metric_names:
        metric_names = ["coco-bleu", "rouge", "cider"] if corpus.is_paired_by_image else ["bleu"]
    elif corpus.is_paired_by_image and "bleu" in metric_names and "coco-bleu" not in metric_names:
        metric_names = [*metric_names, "coco-bleu"]  # the BLEU that captioning papers report
    options.require_applicable(metric_names)
    if corpus.unscored_images:
        _logger.warning(
            "Scoring %d images. Skipped %d that have references but no hypothesis; the first is %s.",
            len(corpus.hypotheses),
            len(corpus.unscored_images),
            corpus.unscored_images[0],
        )
    scores: dict[str, Score] = {}
    for metric_name in metric_names:
        scores |= _compute_metric(metric_name, corpus, options)
    return scores


def _compute_metric(name: str, corpus: "Corpus", options: _MetricOptions) -> dict[str, "Score"]:
    """Returns the metric's scores, keyed by the names under which they are printed."""
    from keras_align import metrics
    from keras_align.metrics.corpus_reader import read_references

    hypotheses = corpus.hypotheses
    references = corpus.references
    tokenized = options.tokenized
    if name == "bleu":
        tokenizer = options.bleu_tokenizer or ("none" if tokenized else None)
        return {name: metrics.bleu(hypotheses, references, tokenizer=tokenizer)}
    if name == "coco-bleu":
        scores_by_order = metrics.coco_bleu(hypotheses, references, tokenized=tokenized)
        return {f"bleu-{order}": result for order, result in scores_by_order.items()}
    if name == "meteor":
        return {name: metrics.meteor(hypotheses, references, tokenized=tokenized)}
    if name == "rouge":
        return {name: metrics.rouge_l(hypotheses, references, tokenized=tokenized)}
    if name == "cider":
        frequencies = None
        if options.cider_corpus:
            corpus_references = read_references(options.cider_corpus)
            frequencies = metrics.DocumentFrequencies.from_references(corpus_references, tokenized=tokenized)
        return {name: metrics.cider(hypotheses, references, document_frequencies=frequencies, tokenized=tokenized)}
    if options.scene_graphs:
        hypothesis_graphs = list(map(metrics.read_scene_graph, hypotheses))
        reference_graphs = [list(map(metrics.read_scene_graph, texts)) for texts in references]
        return {name: metrics.spice(hypothesis_graphs, reference_graphs)}
    return {name: metrics.spice(hypotheses, references)}
