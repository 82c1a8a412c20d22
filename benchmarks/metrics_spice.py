"""Evaluates SPICE against human ratings and the official scorer, and its parser against human scene graphs.

python benchmarks/metrics_spice.py DATA
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau, pearsonr
from timing import time_call

from keras_align import metrics
from keras_align.runner import read_lines


def compare_scores(directory: Path) -> None:
    rows = [json.loads(line) for line in read_lines(directory / "flickr8k_expert_spice.jsonl")]
    seconds, result = time_call(lambda: metrics.spice([row["test"] for row in rows], [row["refs"] for row in rows]))
    print(f"Flickr8k-Expert, {len(rows)} captions, in {seconds:.0f} s")
    scores_by_scorer = {
        "keras_align": np.array(result.sentences),
        "official": 100 * np.array([row["spice"]["f"] for row in rows]),
    }
    ratings = np.array([row["expert_ratings"] for row in rows])
    for scorer_name, scores in scores_by_scorer.items():
        tau = kendalltau(np.repeat(scores, ratings.shape[1]), ratings.ravel(), variant="c").statistic
        print(f"  {scorer_name:11} mean {scores.mean():.2f}, Kendall tau-c against each human rating {tau:.4f}")
    print(f"  Pearson correlation between the scorers {pearsonr(*scores_by_scorer.values()).statistic:.4f}")


def compare_graphs(directory: Path) -> None:
    rows = list(csv.DictReader(read_lines(directory / "test.csv")))
    captions = [row["caption"] for row in rows]
    human_graphs = [[metrics.read_scene_graph(row["scene_graph"])] for row in rows]
    official_outputs = dict(line.split("\t") for line in read_lines(directory / "SPICE_parsing_outputs.txt"))
    official_graphs = [metrics.read_scene_graph(official_outputs[caption]) for caption in captions]
    print(f"FACTUAL test set, {len(rows)} captions: tuple F1 against the human graphs")
    for parser_name, hypotheses in (("keras_align", captions), ("official", official_graphs)):
        print(f"  {parser_name:11} {metrics.spice(hypotheses, human_graphs).score:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with spice/")
    directory = parser.parse_args().data / "spice"
    compare_scores(directory)
    compare_graphs(directory)


if __name__ == "__main__":
    main()
