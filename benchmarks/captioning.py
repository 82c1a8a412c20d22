"""Trains the captioners on UCM-Captions and on COCO, and prints every metric on their test splits.

    python benchmarks/captioning.py DATA [--runs runs/captions] [--only NAME ...] [--split validation]

DATA contains ucm_captions/ (dataset.json, images/), coco_captions/ (annotations/captions_val2017.json and
detections_val2017.json, val2017/, splits/) and vrd/. After an interruption, the same command resumes.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # as the keras-align command does

import numpy as np
from timing import print_table

import keras_align as ka
from keras_align.training.tasks.caption_examples import ImageSet


class Experiment(NamedTuple):
    dataset_name: str
    architecture: str | None
    arguments: dict[str, Any]  # of `train_captioner`
    training_options: dict[str, Any]


REDUCED_REGULARIZATION = {"coverage_weight": 0.1, "dropout": 0.2}
RESNET_ARGUMENTS = {"backbone": "hf://timm/resnet50.a1_in1k", **REDUCED_REGULARIZATION}
DINOV2_ARGUMENTS = {"backbone": "hf://facebook/dinov2-small", **REDUCED_REGULARIZATION}
UCM_OPTIONS = {"epochs": 6, "batch_tokens": 1024, "learning_rate": 2e-3}
COCO_GRID_OPTIONS = {"epochs": 8, "batch_tokens": 1024, "learning_rate": 3e-3}
EXPERIMENTS = {
    "ucm-resnet-50": Experiment("ucm", "show-attend-tell", RESNET_ARGUMENTS, UCM_OPTIONS),
    "ucm-dinov2": Experiment("ucm", "show-attend-tell", DINOV2_ARGUMENTS, UCM_OPTIONS),
    "show-tell": Experiment("coco", "show-tell", {}, COCO_GRID_OPTIONS),
    "show-attend-tell": Experiment("coco", "show-attend-tell", REDUCED_REGULARIZATION, COCO_GRID_OPTIONS),
    "up-down": Experiment("coco", "up-down", {"regions": True}, {"epochs": 6}),
    "gcn-lstm": Experiment("coco", "gcn-lstm", {"regions": True, "relations": True}, {"epochs": 6}),
    "self-critical": Experiment(
        "coco", None, {"regions": True, "init_from": "up-down", "self_critical": True}, {"epochs": 8}
    ),
}
METRICS: dict[str, Callable[..., ka.metrics.Score]] = {
    "BLEU-4": lambda hypotheses, references: ka.metrics.coco_bleu(hypotheses, references)[4],
    "METEOR": ka.metrics.meteor,
    "ROUGE-L": ka.metrics.rouge_l,
    "CIDEr-D": ka.metrics.cider,
    "SPICE": ka.metrics.spice,
}
BASELINE_LABEL = "up-down"
COMPARED_LABELS = ["self-critical", "gcn-lstm", "gcn-lstm, semantic graph alone", "gcn-lstm, spatial graph alone"]


def read_dataset(data_directory: Path, dataset_name: str) -> ka.data.CaptionSplits:
    if dataset_name == "ucm":
        ucm_directory = data_directory / "ucm_captions"
        return ka.data.read_captions(ucm_directory / "dataset.json", ucm_directory / "images")
    coco_directory = data_directory / "coco_captions"
    captions_path = coco_directory / "annotations/captions_val2017.json"
    split_paths = [coco_directory / f"splits/{split}.txt" for split in ("train", "val", "test")]
    return ka.data.read_captions(captions_path, coco_directory / "val2017", split_paths)


def load_or_train_relation_classifier(data_directory: Path, runs_directory: Path) -> ka.layers.RelationClassifier:
    run_directory = runs_directory / "relations"
    if not run_directory.exists():
        ka.training.train_relations(data_directory / "vrd/annotations_train.json", run_directory)
    return ka.training.load_relations(run_directory)


def build_model_variants(name: str, model: ka.Seq2Seq) -> dict[str, ka.Seq2Seq]:
    """Returns `model` and, if it is fused, each of its two independently trained captioners."""
    variants = {name: model}
    if isinstance(model.head, ka.layers.FusedHead):
        for graph_name, mixture_weights in (("semantic", [1.0, 1e-30]), ("spatial", [1e-30, 1.0])):
            head = ka.layers.FusedHead(model.head.heads, mixture_weights)
            variants[f"{name}, {graph_name} graph alone"] = model.with_changes(head=head)
    return variants


def train_and_caption(
    name: str, data_directory: Path, runs_directory: Path, split: str
) -> tuple[dict[str, list[str]], list[list[str]]]:
    """Returns each model variant's captions for `split`, and the references."""
    experiment = EXPERIMENTS[name]
    splits = read_dataset(data_directory, experiment.dataset_name)
    arguments = dict(experiment.arguments)
    if "regions" in arguments:
        detections_path = data_directory / "coco_captions/annotations/detections_val2017.json"
        arguments["regions"] = ka.data.read_regions(detections_path)
    if "relations" in arguments:
        arguments["relations"] = load_or_train_relation_classifier(data_directory, runs_directory)
    if "init_from" in arguments:
        arguments["init_from"] = runs_directory / arguments["init_from"]
    options = ka.training.TrainingOptions(**experiment.training_options)
    trained_model = ka.training.train_captioner(
        experiment.architecture, splits, runs_directory / name, options=options, resume=True, **arguments
    )

    model, backbone = ka.models.without_backbone(trained_model)
    assert backbone is not None and model.tokenizer is not None
    images = getattr(splits, split)
    image_set = ImageSet(images, model, ka.vision.FeatureCache(backbone), arguments.get("regions"))
    inputs = image_set.load_inputs(range(len(image_set)))
    captions = {}
    for label, variant in build_model_variants(name, model).items():
        captions[label] = [model.tokenizer.decode(ids.tolist()) for ids in variant.generate(inputs)["ids"][:, 0]]
    return captions, [image.captions for image in images]


def print_bootstrap_interval(label: str, differences: np.ndarray) -> None:
    resampled_means = np.random.default_rng(0).choice(differences, (10_000, len(differences))).mean(1)
    low, high = np.percentile(resampled_means, [2.5, 97.5])
    print(f"{label} minus {BASELINE_LABEL}: {differences.mean():+.1f} CIDEr-D, 95% interval {low:+.1f} to {high:+.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs/captions"))
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    arguments = parser.parse_args()

    ka.training.use_one_core_a_kernel()
    rows = []
    cider_scores = {}
    for name in arguments.only:
        captions, references = train_and_caption(name, arguments.data, arguments.runs, arguments.split)
        minutes = json.loads((arguments.runs / name / "run.json").read_text())["result"]["seconds"] / 60
        for label, hypotheses in captions.items():
            scores = {metric_name: metric(hypotheses, references) for metric_name, metric in METRICS.items()}
            cider_scores[label] = np.array(scores["CIDEr-D"].sentences)
            rows.append([label, *(f"{result.score:.1f}" for result in scores.values()), f"{minutes:.1f}"])
    print_table(["Model", *METRICS, "Minutes"], rows)

    for label in COMPARED_LABELS:
        if label in cider_scores and BASELINE_LABEL in cider_scores:
            print_bootstrap_interval(label, cider_scores[label] - cider_scores[BASELINE_LABEL])


if __name__ == "__main__":
    main()
