"""Summarizes an article with a T5 checkpoint's published settings, through ONNX and in transformers.

python benchmarks/pretrained_summary.py CHECKPOINT
"""

import sys
import tempfile

import transformers

import keras_align as ka
from keras_align.loading import load_translator

PREFIX = "summarize: "
# A fictional article, written by a language model.
ARTICLE = (
    "The town of Marlow Bay reopened its harbor bridge on Monday, two years after a winter storm tore away the central "
    "span and cut the fishing district off from the rest of the town. The new bridge cost 48 million dollars and was "
    "finished three months ahead of schedule, according to the county transport office. Hundreds of residents walked "
    "across it at dawn, before the first buses and delivery trucks were allowed through. During the closure, drivers "
    "faced a detour of nineteen miles around the estuary, and a small ferry carried students and workers across the "
    "water every half hour. Local businesses say that the detour cost them nearly a third of their customers. Two "
    "restaurants and the only pharmacy on the south bank closed for good. Mayor Helen Ortiz said that the reopening "
    "marked the end of the hardest period in the history of the town, and she thanked the ferry crews for working "
    "through two winters without a serious accident. Engineers raised the deck by six feet so that it stays above the "
    "highest storm tides expected in this century. The piers now rest on steel piles driven deep into the bedrock, and "
    "sensors inside the concrete will report any movement to an inspection team. The bridge also has a protected lane "
    "for bicycles, which the old crossing lacked. The state paid for most of the work from its disaster fund, but the "
    "town borrowed nine million dollars to cover the rest. To repay the loan, the council plans to charge trucks a "
    "toll of four dollars from next spring. Fishing companies oppose the toll and say that it will push buyers toward "
    "larger ports along the coast. The council will vote on the proposal in November, after two public hearings. The "
    "ferry will keep running on weekends during the summer, because it has become popular with visitors. Work on a "
    "new sea wall, the last part of the recovery plan, is due to begin next year."
)


def main() -> None:
    checkpoint = sys.argv[1]
    model = ka.models.load_pretrained(checkpoint, PREFIX)
    print(f"{len(model.tokenizer.encode([ARTICLE])[0])} source tokens; {model.search}")
    with tempfile.TemporaryDirectory() as directory:
        path = ka.export(model, directory, ["onnx"])["onnx"]
        print("ONNX:", *load_translator(path).translate([ARTICLE]), flush=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
    settings = dict(peer.config.task_specific_params["summarization"])
    ids = peer.generate(**tokenizer(settings.pop("prefix") + ARTICLE, return_tensors="pt"), **settings)
    print("transformers:", tokenizer.decode(ids[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
