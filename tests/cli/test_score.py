import gzip
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from keras_align import metrics
from support.commands import assert_one_line_error, invoke_command, invoke_successfully

HYPOTHESES = ["A dog runs on the grass.", "", "Two men ride red bikes"]
FIRST_REFERENCES = ["A brown dog runs on the grass.", "A cat sleeps", "Two men ride bikes."]
SECOND_REFERENCES = ["The dog runs", "A café", ""]
REFERENCES = [[text for text in texts if text] for texts in zip(FIRST_REFERENCES, SECOND_REFERENCES, strict=True)]
IMAGE_NAMES = ["dog.jpg", "my cat.PNG", "men.jpeg"]
NAMED_REFERENCES = [(name, text) for name, texts in zip(IMAGE_NAMES, REFERENCES, strict=True) for text in texts]
CAPTION_OUTPUT_LINES = [f"photos/{name}\t{text}\n" for name, text in zip(IMAGE_NAMES, HYPOTHESES, strict=True)]
COCO_RESULTS = [{"image_id": index, "caption": caption} for index, caption in enumerate(HYPOTHESES)]
COCO_ANNOTATIONS = [{"image_id": index, "caption": text} for index, texts in enumerate(REFERENCES) for text in texts]
COCO_IMAGES = [{"id": index, "file_name": name} for index, name in enumerate(IMAGE_NAMES)]
KARPATHY_IMAGES = [
    {"filename": name, "sentences": [{"raw": text} for text in texts]}
    for name, texts in zip(IMAGE_NAMES, REFERENCES, strict=True)
]
CAPTIONS_FILES = {
    "coco.json": json.dumps({"images": COCO_IMAGES, "annotations": COCO_ANNOTATIONS}),
    "karpathy.json": json.dumps({"images": KARPATHY_IMAGES}),
    "flickr.token": "".join(f"{name}#0\t{text}\n" for name, text in NAMED_REFERENCES),
    "captions.tsv": "".join(f"{name}\t{text}\n" for name, text in NAMED_REFERENCES),
    "captions.txt": "image,caption\n" + "".join(f"{name},{text}\n" for name, text in NAMED_REFERENCES),
    "metadata.jsonl": "".join(json.dumps({"file_name": name, "text": text}) + "\n" for name, text in NAMED_REFERENCES),
}
TEXT_ARGUMENTS = "--hypotheses out --references first --references second"
COCO_ARGUMENTS = "--hypotheses out.json --references gold.json"
CAPTION_ARGUMENTS = "--hypotheses out --references coco.json"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"out": HYPOTHESES, "first": FIRST_REFERENCES, "second": SECOND_REFERENCES}.items():
        Path(name).write_text("\n".join(lines) + "\n", "utf-8")
    for name, content in CAPTIONS_FILES.items():
        Path(name).write_text(content, "utf-8")
    Path("out.json").write_text(json.dumps(COCO_RESULTS[::-1]))
    Path("gold.json").write_text(json.dumps({"annotations": COCO_ANNOTATIONS}))


def invoke_score(arguments):
    return invoke_command("score", *arguments.split())


def compute_scores(arguments):
    return json.loads(invoke_successfully("score", *arguments.split(), "--json").stdout)


@pytest.mark.parametrize("file_arguments", [TEXT_ARGUMENTS, COCO_ARGUMENTS])
@pytest.mark.parametrize("tokenized", [False, True])
def test_json_output_matches_the_library(file_arguments, tokenized):
    scores_by_order = metrics.coco_bleu(HYPOTHESES, REFERENCES, tokenized=tokenized)
    expected = {f"bleu-{order}": result.score for order, result in scores_by_order.items()}
    expected["bleu"] = metrics.bleu(HYPOTHESES, REFERENCES, tokenizer="none" if tokenized else "13a").score
    expected["cider"] = metrics.cider(HYPOTHESES, REFERENCES, tokenized=tokenized).score
    expected["rouge"] = metrics.rouge_l(HYPOTHESES, REFERENCES, tokenized=tokenized).score
    options = "--metric bleu --metric coco-bleu --metric CIDEr --metric rouge" + " --tokenized" * tokenized
    assert compute_scores(f"{file_arguments} {options}") == pytest.approx(expected)


def test_default_metrics_depend_on_the_reference_format():
    assert invoke_score(TEXT_ARGUMENTS).stdout.split()[::2] == ["bleu", metrics.bleu(HYPOTHESES, REFERENCES).signature]
    assert list(compute_scores(COCO_ARGUMENTS)) == ["bleu-1", "bleu-2", "bleu-3", "bleu-4", "rouge", "cider"]
    assert list(compute_scores(f"{COCO_ARGUMENTS} --metric bleu")) == ["bleu", "bleu-1", "bleu-2", "bleu-3", "bleu-4"]


def test_bom_crlf_and_gzip_do_not_change_scores():
    expected_text_scores = compute_scores(f"{TEXT_ARGUMENTS} --metric rouge")
    expected_coco_scores = compute_scores(COCO_ARGUMENTS)
    for path in map(Path, ["out", "second", "gold.json"]):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n") + b"\r\n\r\n")
    Path("OUT.JSON.gz").write_bytes(gzip.compress(Path("out.json").read_bytes()))
    assert compute_scores(f"{TEXT_ARGUMENTS} --metric rouge") == expected_text_scores
    assert compute_scores(COCO_ARGUMENTS.replace("out.json", "OUT.JSON.gz")) == expected_coco_scores


@pytest.mark.parametrize("options", ["", "--metric cider --metric rouge"])
@pytest.mark.parametrize("line_ending", ["\t\n", "\n"], ids=["as-written", "trailing-tab-removed"])
def test_caption_output_is_scored_without_its_paths(options, line_ending):
    expected = compute_scores(f"{TEXT_ARGUMENTS} {options}")
    Path("out").write_text("".join(CAPTION_OUTPUT_LINES).replace("\t\n", line_ending))
    assert compute_scores(f"{TEXT_ARGUMENTS} {options}") == expected


@pytest.mark.parametrize("references_name", CAPTIONS_FILES)
def test_caption_output_is_paired_by_image_name(references_name):
    Path("out").write_text("".join(CAPTION_OUTPUT_LINES[::-1]))
    assert compute_scores(f"--hypotheses out --references {references_name}") == compute_scores(COCO_ARGUMENTS)


@pytest.mark.parametrize("name_template", ["{}.jpg", "val/COCO_val2014_{:012}.jpg", "{}"])
def test_caption_output_is_paired_by_the_id_in_its_file_names(name_template):
    lines = [f"{name_template.format(index)}\t{HYPOTHESES[index]}\n" for index in (2, 1, 0)]
    Path("out").write_text("".join(lines))
    assert compute_scores("--hypotheses out --references gold.json") == compute_scores(COCO_ARGUMENTS)


def test_csv_references_with_spaces_in_image_names_are_paired_by_image():
    Path("out").write_text("my cat.jpg\ta cat sleeps on the sofa\nmy dog.jpg\ta dog runs on the beach\n")
    Path("first").write_text("my dog.jpg,a dog runs on the beach\nmy cat.jpg,a cat sleeps on the sofa\n")
    assert compute_scores("--hypotheses out --references first --metric rouge") == {"rouge": pytest.approx(100)}


def test_spreadsheet_quoting_in_caption_output_is_removed():
    Path("out").write_text('a.jpg\t"A sign reads ""Stop"" in red"\nb.jpg\t"A quoted caption stays quoted"\n')
    Path("first").write_text('A sign reads "Stop" in red\n"A quoted caption stays quoted"\n')
    assert compute_scores("--hypotheses out --references first") == {"bleu": pytest.approx(100)}


def test_text_that_mentions_image_files_is_scored_as_text():
    Path("out").write_text("Open the file photo.jpg, then save it.\nRename it to copy.png\n")
    assert compute_scores("--hypotheses out --references out") == {"bleu": pytest.approx(100)}


def test_single_image_requires_a_cider_corpus_and_skipped_images_are_reported():
    Path("out.json").write_text(json.dumps([{"image_id": "0", "caption": HYPOTHESES[0]}]))
    assert "--cider-corpus" in invoke_score(COCO_ARGUMENTS).stderr
    assert "Skipped 2 that have references but no hypothesis; the first is 1." in invoke_score(COCO_ARGUMENTS).stderr
    expected = pytest.approx(metrics.cider(HYPOTHESES, REFERENCES).sentences[0])
    for corpus_options in ("gold.json", "first --cider-corpus second", *CAPTIONS_FILES):
        assert compute_scores(f"{COCO_ARGUMENTS} --cider-corpus {corpus_options}")["cider"] == expected


@pytest.mark.parametrize(
    ("file_name", "content", "arguments", "message"),
    [
        ("out", "a\nb\n", TEXT_ARGUMENTS, "out has 2 lines but first has 3: line 3 has"),
        ("out", "a\nb\nc\nd\n", TEXT_ARGUMENTS, "first has 3 lines but out has 4: line 4 has"),
        ("first", "a\nb\n\n", TEXT_ARGUMENTS, "first, line 3 is blank"),
        ("out", "a\rb\rc\n", TEXT_ARGUMENTS, "mixes CR and LF"),
        ("out", json.dumps(COCO_RESULTS, indent=1), TEXT_ARGUMENTS, "JSON whose name lacks .json"),
        ("out", '{"text": "a"}\n' * 3, TEXT_ARGUMENTS, "out is JSON Lines"),
        ("out.jsonl", '"a"\n' * 3, "--hypotheses out.jsonl --references first", "out.jsonl is JSON Lines"),
        ("first", '{"text": "a"}\n' * 3, "--hypotheses out --references first", "first is JSON Lines"),
        ("first", '{"text": "a"}\n' * 3, TEXT_ARGUMENTS, "first is JSON Lines"),
        ("out", '<?xml version="1.0"?>\n<tmx>\n</tmx>\n', TEXT_ARGUMENTS, "out is a TMX file"),
        ("first", '<refset>\n<seg id="1">a</seg>\n</refset>\n', TEXT_ARGUMENTS, "first is an SGML or XML file"),
        ("gold.json", "PAR1\x15\x04", COCO_ARGUMENTS, "gold.json is a Parquet file"),
        ("out", "a", "--hypotheses out --references gold.json", "out is plain text and gold.json is a JSON file"),
        ("first", "a", "--hypotheses out.json --references first", "out.json is a JSON file and first is plain text"),
        ("out", "a\n" * 5, "--hypotheses out --references captions.tsv", "cannot be paired"),
        ("out", "1\ta\n2\tb\n3\tc\n", TEXT_ARGUMENTS, "starts with an id or path and a tab"),
        ("out", "a.jpg,a\nb.jpg,b\nc.jpg,c\n", TEXT_ARGUMENTS, "out is a table of image names and captions"),
        ("out", "a.jpg\ta\nb.jpg\tb\nc\n", TEXT_ARGUMENTS, "out, line 3: expected an image path, a tab"),
        ("out", "dog.jpg\t0.5\ta\n", CAPTION_ARGUMENTS, "out, line 1: expected an image path, a tab"),
        ("out", "dog.jpg\ta\nfox.jpg\tb\n", CAPTION_ARGUMENTS, "out, line 2: image 'fox.jpg' has no reference"),
        ("out", "a/dog.jpg\ta\nb/dog.jpg\tb\n", CAPTION_ARGUMENTS, "line 2: image 'b/dog.jpg' has more than one"),
        ("first", "x.jpg,y,z\n", f"{COCO_ARGUMENTS} --cider-corpus first", 'named "image" and "caption"'),
        ("out.json", '[{"image_id": 7, "caption": "a"}]', COCO_ARGUMENTS, "image 7 has no reference"),
        ("out.json", json.dumps(COCO_RESULTS + COCO_RESULTS[1:]), COCO_ARGUMENTS, "image 1 has more than one"),
        ("out.json", '[{"image_id": 1, "caption": null}]', COCO_ARGUMENTS, "entry 1"),
        ("out.json", '{"annotations": []}', COCO_ARGUMENTS, "not a COCO result file"),
        ("gold.json", '{"images": []}', COCO_ARGUMENTS, 'no "annotations"'),
        ("gold.json", "{\n,", COCO_ARGUMENTS, "gold.json, line 2: not valid JSON"),
    ],
)
def test_invalid_file_gives_a_one_line_error(file_name, content, arguments, message):
    Path(file_name).write_bytes(content.encode())
    assert_one_line_error(invoke_score(arguments), message)


def test_empty_results_are_an_error():
    Path("out.json").write_text("[]")
    result = invoke_score(COCO_ARGUMENTS)
    assert result.exit_code == 1
    assert "nothing to score" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("metric_name", ["bleu", "aer"])
def test_archive_is_rejected_by_format_name(metric_name):
    with zipfile.ZipFile("out.zip", "w") as archive:
        archive.write("out")
    result = invoke_score(f"--hypotheses out.zip --references first --metric {metric_name}")
    assert_one_line_error(result, "out.zip is a ZIP or tar archive")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{TEXT_ARGUMENTS} --hypotheses first", "--hypotheses was given 2 times"),
        (f"{TEXT_ARGUMENTS} --cider-corpus first", "--cider-corpus applies only to --metric cider"),
        (f"{COCO_ARGUMENTS} --bleu-tokenizer intl", "--bleu-tokenizer applies only to --metric bleu"),
        (f"{TEXT_ARGUMENTS} --hypotheses-base 0", "--hypotheses-base applies only to --metric aer"),
        (f"{TEXT_ARGUMENTS} --references-base 1", "--references-base applies only to --metric aer"),
        (f"{TEXT_ARGUMENTS} --metric spice --tokenized", "--tokenized applies only to"),
        (f"{TEXT_ARGUMENTS} --tokenized --bleu-tokenizer intl", "--tokenized and --bleu-tokenizer"),
        (f"{TEXT_ARGUMENTS} --scene-graphs", "--scene-graphs requires --metric spice"),
        ("--hypotheses out --references first --metric aer --tokenized", "--tokenized applies only to"),
        ("--hypotheses out --references first --metric aer --metric bleu", "aer requires exactly one --references"),
    ],
)
def test_inapplicable_or_repeated_option_is_a_usage_error(arguments, message):
    result = invoke_score(arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_alignment_error_rate():
    Path("out").write_text("0-0 1-1 2-0\n\n")
    Path("first").write_text("1-1 2p2\n1-2\n")
    scores = compute_scores("--hypotheses out --references first --metric aer --references-base 1")
    assert scores == pytest.approx({"aer": 100 * (1 - (1 + 2) / (3 + 2))})


def test_spice_of_scene_graphs():
    pytest.importorskip("pycocoevalcap", reason='SPICE requires pip install ".[spice]"')
    Path("out").write_text("( cat , on , sofa )\n")
    Path("first").write_text("( couch )\n")
    assert compute_scores("--hypotheses out --references first --metric spice --scene-graphs") == {"spice": 50}


@pytest.mark.integration
def test_command_imports_no_framework():
    script = (
        "import atexit, sys, keras_align_launcher\n"
        "atexit.register(lambda: print({'keras', 'tensorflow', 'spacy'} & set(sys.modules)))\n"
        "keras_align_launcher.main()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "score", *COCO_ARGUMENTS.split()], text=True)
    assert "cider" in output
    assert output.endswith("set()\n")


@pytest.mark.parametrize("options", ["--metric bleu", "--metric rouge", "--metric rouge --tokenized"])
def test_nfd_text_scores_as_nfc_text(options):
    Path("out").write_text("un café très serré\n", "utf-8")
    Path("first").write_text("un cafe\u0301\ttre\u0300s\u2028serre\u0301\n", "utf-8")
    assert list(compute_scores(f"--hypotheses out --references first {options}").values()) == [pytest.approx(100)]


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [("一只狗在草地上跑。", "zh"), ("犬が芝生を走っている。", "char"), ("一只 狗 在 草地 上 跑 。", "13a")],
)
def test_bleu_tokenizer_is_selected_by_writing_system(reference, tokenizer):
    Path("out").write_text(reference[:-1] + "！", "utf-8")
    Path("first").write_text(reference, "utf-8")
    _, score, signature = invoke_score("--hypotheses out --references first").stdout.split()
    assert float(score) > 70
    assert f"tok:{tokenizer}|" in signature
