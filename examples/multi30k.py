"""Trains an English-German translator on Multi30k, exports it, and scores the ONNX file on the 2016 test set.

    python examples/multi30k.py [DATA_DIRECTORY] [--minutes 10]

Missing files are downloaded. Multi30k (Elliott et al., 2016) is licensed for non-commercial research and education.
"""

import argparse
import os
import urllib.request
from pathlib import Path

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # doubles training speed on CPUs where it is not the default

import keras_align as ka
from keras_align.runner import Translator

DATASET_URL = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw"


def read_split(data_directory: Path, split: str) -> ka.data.ParallelText:
    paths = [data_directory / f"{split}.{language}.gz" for language in ("en", "de")]
    for path in paths:
        if not path.exists():
            with urllib.request.urlopen(f"{DATASET_URL}/{path.name}", timeout=60) as response:
                content = response.read()
            data_directory.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return ka.data.ParallelText(*paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, nargs="?", default=Path("data/multi30k"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--run", default="runs/multi30k")
    parser.add_argument("--out", default="exports/multi30k")
    arguments = parser.parse_args()

    ka.training.use_one_core_a_kernel()
    train_pairs = read_split(arguments.data_directory, "train")
    validation_pairs = read_split(arguments.data_directory, "val")
    test_pairs = read_split(arguments.data_directory, "test_2016_flickr")
    options = ka.training.TrainingOptions(minutes=arguments.minutes)
    model = ka.training.train_translator(
        "transformer", train_pairs, arguments.run, validation_pairs, options, resume=True
    )
    export_paths = ka.export(model, arguments.out)

    translations = Translator.load(export_paths["onnx"]).translate(source for source, _ in test_pairs)
    references = [[target] for _, target in test_pairs]
    print(f"BLEU {ka.metrics.bleu(translations, references).score:.2f}")


if __name__ == "__main__":
    main()
