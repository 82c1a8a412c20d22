"""Saves models, runs and exports, with their outputs. It runs on the released commit's package and test helpers.

python write_artifacts.py OUTPUT_DIRECTORY
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import click
import conformance
import keras
import numpy as np
import toy_photos

import keras_align as ka
from keras_align.cli import cli
from keras_align.data.dates import date_pairs
from keras_align.loading import load_captioner, load_translator

TRANSLATOR_OPTIONS = ["--model", "transformer", "--width", 16, "--num-layers", 1, "--batch-tokens", 200, "--dropout", 0]
EXPORT_PATHS = ["export/saved_model", "export/model.onnx", "export/model.tflite"]


def run_command(*arguments):
    cli.main(list(map(str, arguments)), standalone_mode=False)


def randomize_weights(model):
    """Perturbs biases and gains too, so that a weight that is not loaded changes the outputs."""
    generator = np.random.default_rng(0)
    for weight in model.trainable_weights:
        if weight.constraint is None:
            weight.assign(weight.numpy() + 0.05 * generator.standard_normal(weight.shape))


def save_model(model, inputs, path):
    randomize_weights(model)
    model.save(path.with_name(f"{path.name}.keras"))
    outputs = [keras.ops.convert_to_numpy(output) for output in keras.tree.flatten(model(inputs))]
    arrays = {f"input_{index}": array for index, array in enumerate(inputs)}
    arrays |= {f"output_{index}": array for index, array in enumerate(outputs)}
    np.savez(path.with_name(f"{path.name}.npz"), parameter_count=model.count_params(), **arrays)


def write_models(directory):
    directory.mkdir()
    target = conformance.padded_ids([5, 3], 5, seed=1)
    for case in conformance.collect("LAYERS"):
        save_model(case.model(), [target, conformance.padded_ids([4, 7], 7)], directory / f"layer-{case}")
    for index, case in enumerate(conformance.collect("MODELS")):
        model = case.model()
        source = case.source(model, [4, 7], 7)
        save_model(model, [*source.values(), target], directory / f"model-{index}-{case.builder}")


def write_translator(directory):
    directory.mkdir()
    pairs = date_pairs(60)
    for name, lines in zip(("source.txt", "target.txt"), zip(*pairs, strict=True), strict=True):
        (directory / name).write_text("\n".join(lines), encoding="utf-8")
    data_options = ["--source", directory / "source.txt", "--target", directory / "target.txt"]
    train_arguments = ["train", *data_options, *TRANSLATOR_OPTIONS, "--epochs", 80, "--learning-rate", 0.01]
    run_command(*train_arguments, "--out", directory / "run")
    run_command("export", directory / "run", "--out", directory / "export")
    run_command("export", directory / "run", "--out", directory / "int8", "--format", "onnx", "--quantize", "int8")
    write_interrupted_run([*train_arguments, "--out", directory / "interrupted"])

    sentences = [source for source, _ in pairs[:6]]
    paths = ["run", *EXPORT_PATHS, "int8/model.onnx"]
    outputs = {path: load_translator(directory / path).translate(sentences) for path in paths}
    expected = {"inputs": sentences, "outputs": outputs, "train_arguments": list(map(str, train_arguments))}
    (directory / "expected.json").write_text(json.dumps(expected))


def write_interrupted_run(arguments):
    load_batch = ka.data.EncodedCorpus.batch
    batch_count = 0

    def interrupt_midway(corpus, rows):
        nonlocal batch_count
        batch_count += 1
        if batch_count == 100:
            os.kill(os.getpid(), signal.SIGINT)
        return load_batch(corpus, rows)

    ka.data.EncodedCorpus.batch = interrupt_midway
    with contextlib.suppress(click.ClickException):
        run_command(*arguments)
    ka.data.EncodedCorpus.batch = load_batch
    assert (arguments[-1] / "checkpoint.keras").exists()


def write_captioner(directory):
    directory.mkdir()
    toy_photos.backbone().save(directory / "backbone.keras")
    image_paths = list(map(str, toy_photos.write_photos(directory)))[:6]
    data_options = ["--captions", directory / "captions.csv", "--images", directory / "images"]
    model_options = ["--model", "show-attend-tell", "--width", 16, "--backbone", directory / "backbone.keras"]
    run_command(
        "train", *data_options, *model_options, "--batch-tokens", 100, "--epochs", 30, "--out", directory / "run"
    )
    run_command("export", directory / "run", "--out", directory / "export")
    outputs = {path: load_captioner(directory / path).caption(image_paths) for path in ["run", *EXPORT_PATHS]}
    (directory / "expected.json").write_text(json.dumps({"inputs": image_paths, "outputs": outputs}))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(exist_ok=True)
    write_models(output_directory / "models")
    write_translator(output_directory / "translator")
    write_captioner(output_directory / "captioner")
