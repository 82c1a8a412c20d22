"""Translates with the LiteRT interpreter alone, using the calls that an Android or iOS app makes.

pip install -r ../en-de/requirements-litert.txt
python client.py ../en-de/model.tflite "A dog runs on the beach."
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from sentencepiece import SentencePieceProcessor

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", type=Path, help="the path of model.tflite")
parser.add_argument("sentences", nargs="+", help="one sentence per argument")
arguments = parser.parse_args()

manifest = json.loads(Path(f"{arguments.model}.json").read_bytes())
((input_name, input_dtype),) = manifest["inputs"].items()
tokenizer_path = arguments.model.with_name(manifest["tokenizer"])
if tokenizer_path.suffix == ".zip":
    # An imported checkpoint maps pieces to its own ids and may have a source prefix. An app ports
    # keras_align_runtime/vocabulary.py, which is in the export; this script imports it from there.
    sys.path.append(str(arguments.model.parent))
    from keras_align_runtime.tokenizer import Tokenizer

    tokenizer = Tokenizer(tokenizer_path.read_bytes())
    rows = tokenizer.encode(arguments.sentences)
else:
    tokenizer = SentencePieceProcessor(model_proto=tokenizer_path.read_bytes())
    rows = tokenizer.encode(arguments.sentences, add_eos=True)
run_search = Interpreter(str(arguments.model)).get_signature_runner("serving_default")

for row in rows:
    source_ids = np.array([row], input_dtype)
    outputs = run_search(**{input_name: source_ids})
    print(tokenizer.decode(outputs["ids"][0, 0].tolist()))
