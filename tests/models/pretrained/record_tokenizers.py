"""Records the token ids and the decoded text of transformers' tokenizers. Run it in the peer environment:

    PYTHONPATH=tests python tests/models/pretrained/record_tokenizers.py tests/models/pretrained/tokenizers.json.gz

With `TOKENIZER_RECORDING=OUTPUT`, test_tokenizers.py compares with another recording, such as one of real checkpoints.
"""

import argparse
import gzip
import json
import random
import tempfile
from pathlib import Path

import transformers

from support.tokenizer_checkpoints import CHECKPOINT_WRITERS, EDGE_CASE_SENTENCES, write_checkpoint


def combine_sentences(sentences, count):
    """Returns `count` texts that each have an awkward sentence between the halves of one of `sentences`."""
    rng = random.Random(0)
    texts = []
    for sentence in rng.choices(sentences, k=count):
        index = rng.randrange(len(sentence) + 1)
        texts.append(sentence[:index] + rng.choice(EDGE_CASE_SENTENCES) + sentence[index:])
    return texts


def record_checkpoint(directory, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    config = json.loads((directory / "config.json").read_bytes())
    target_size = config.get("decoder_vocab_size") or config["vocab_size"]
    source_ids = tokenizer(sentences)["input_ids"]
    target_ids = tokenizer(text_target=sentences)["input_ids"]
    rng = random.Random(0)
    # A model can generate any id, including those that no text encodes to.
    random_ids = [rng.choices(range(target_size), k=8) for _ in range(len(sentences) // 4)]
    texts = tokenizer.batch_decode(target_ids + random_ids, skip_special_tokens=True)
    return {"source_ids": source_ids, "target_ids": target_ids, "random_ids": random_ids, "texts": texts}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="*", help="directories to record besides the small tokenizers")
    parser.add_argument("--sentences", type=Path, help="a text file; adds its lines, and 300 with awkward insertions")
    arguments = parser.parse_args()
    sentences = list(EDGE_CASE_SENTENCES)
    if arguments.sentences:
        lines = arguments.sentences.read_text("utf-8").splitlines()
        sentences += lines + combine_sentences(lines, 300)
    with tempfile.TemporaryDirectory() as parent_directory:
        directories = {name: write_checkpoint(name, Path(parent_directory)) for name in CHECKPOINT_WRITERS}
        directories |= {str(path.resolve()): path for path in arguments.checkpoints}
        checkpoints = {name: record_checkpoint(directory, sentences) for name, directory in directories.items()}
    recording = {"transformers": transformers.__version__, "sentences": sentences, "checkpoints": checkpoints}
    arguments.output.write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))


if __name__ == "__main__":
    main()
