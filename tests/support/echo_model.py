"""A translator that copies its input, as a search function and as an ONNX export. Neither needs TensorFlow."""

import functools
import io
import shutil
from pathlib import Path

import numpy as np
import sentencepiece
from onnx import parser

from keras_align.runtime.manifest import Manifest, TensorInfo, get_manifest_path
from keras_align.runtime.source_spec import SourceKind, SourceSpec
from keras_align.runtime.tokenizer import Tokenizer

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "keras_align"
NON_TERMINATING_LINE = "x" * 900
# The loop runs for 2^60 iterations if the source has over 800 tokens, and otherwise not at all.
_ONNX_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
echo (int32[B, S] source) => (int32[B, 1, S] ids)
<int64[1] axes = {1}, int64 one = {1}, int64 threshold = {800}, int64 many = {1152921504606846976}>
{
    shape = Shape(source)
    width = Gather(shape, one)
    is_long = Greater(width, threshold)
    copy = Loop(many, is_long, source) <
        body = body (int64 step, bool condition, int32[B, S] value) => (bool next_condition, int32[B, S] next_value) {
            next_condition = Identity(condition)
            next_value = Abs(value)
        }
    >
    ids = Unsqueeze(copy, axes)
}
"""


@functools.cache
def get_tokenizer():
    """Returns a tokenizer with one token per character, plus one at the start and EOS."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b"]),
        model_writer=model,
        model_type="char",
        vocab_size=263,
        byte_fallback=True,
        normalization_rule_name="identity",
        pad_id=0,
        unk_id=3,
        minloglevel=2,
    )
    return Tokenizer(model.getvalue())


class EchoSearch:
    """Copies its input with a diagonal alignment and a log probability of -1 per token, and records each batch."""

    def __init__(self):
        self.batches = []

    def __call__(self, source):
        self.batches.append(source)
        mask = source != 0
        lengths = mask.sum(axis=1)
        outputs = {
            "ids": source,
            "lengths": lengths,
            "log_probs": -lengths.astype("float32"),
            "scores": np.full(len(source), -1, "float32"),
            "finished": lengths < 100,
            "alignment": np.eye(source.shape[1], dtype="float32") * mask[:, :, None],
            "steps": mask * 2,
            "source_steps": mask * 3,
        }
        return {name: value[:, None] for name, value in outputs.items()}

    def decode_sources(self):
        """Returns the text of every row that was searched, sorted."""
        return sorted(get_tokenizer().decode(row.tolist()) for batch in self.batches for row in batch)


def write_echo_export(directory, split_sentences=True):
    """Writes an export directory, including `runner.py`, and returns the path of `model.onnx`."""
    tokenizer = get_tokenizer()
    model_path = directory / "model.onnx"
    model_path.write_bytes(parser.parse_model(_ONNX_MODEL).SerializeToString())
    (directory / tokenizer.file_name).write_bytes(tokenizer.model)
    manifest = Manifest(
        inputs={"source": TensorInfo("int32")},
        outputs={"ids": TensorInfo("int32")},
        search={"beam_size": 4},
        source_spec=SourceSpec(SourceKind.TOKENS, split_sentences=split_sentences),
        tokenizer=tokenizer.file_name,
    )
    manifest.write(get_manifest_path(model_path))
    shutil.copytree(PACKAGE_DIRECTORY / "runtime", directory / "keras_align_runtime")
    shutil.copyfile(PACKAGE_DIRECTORY / "exporting" / "runner_script.py", directory / "runner.py")
    return model_path
