"""`keras-align import`, and the other commands on its run."""

import numpy as np
import pytest

import keras_align as ka
from support.commands import assert_one_line_error, invoke_command, invoke_successfully
from support.pretrained_checkpoints import SENTENCES, TARGETS, update_config, write_pretrained


def import_with_pairs(variant, directory):
    """Returns the run directory, the command's result, and the arguments that name the pairs."""
    checkpoint = write_pretrained(variant, directory)
    update_config(checkpoint, max_length=6, repetition_penalty=1.2)
    (directory / "source.txt").write_text("\n".join(SENTENCES))
    (directory / "target.txt").write_text("\n".join(TARGETS))
    pair_arguments = ["--source", directory / "source.txt", "--target", directory / "target.txt"]
    run = directory / "run"
    result = invoke_successfully("import", checkpoint, "--out", run, "--source-prefix", "translate: ", *pair_arguments)
    return run, result, pair_arguments


@pytest.mark.integration
def test_run_has_the_prefix_the_search_defaults_and_a_lexicon(tmp_path):
    run, result, _ = import_with_pairs("flan", tmp_path)
    assert "ignored: repetition_penalty=1.2" in result.stderr
    model = ka.training.load_run(run)
    assert (model.tokenizer.source_prefix, model.search.max_length) == ("translate: ", 5)
    assert len(ka.training.load_lexicon(run).translations) == model.tokenizer.source_vocabulary_size
    assert_one_line_error(invoke_command("import", tmp_path / "flan/t5", "--out", run), "already holds files")


def test_failed_import_leaves_no_directory(tmp_path):
    assert_one_line_error(invoke_command("import", tmp_path, "--out", tmp_path / "run"), "no config.json")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_imported_run_aligns_fine_tunes_and_exports(tmp_path):
    run, _, pair_arguments = import_with_pairs("marian_separate", tmp_path)
    links = invoke_successfully("align", run, *pair_arguments).stdout.splitlines()
    assert [len(line.split()) for line in links] == [len(target.split()) for target in TARGETS]

    tuned_run = tmp_path / "tuned"
    invoke_successfully("train", "--init-from", run, *pair_arguments, "--epochs", 2, "--out", tuned_run)
    model = ka.training.load_run(tuned_run)
    initial_bias = ka.training.load_run(run).head.embedding.logit_bias
    assert not np.array_equal(model.head.embedding.logit_bias, initial_bias)

    export = tmp_path / "export"
    invoke_successfully("export", tuned_run, "--out", export, "--shortlist")
    expected = ka.models.with_shortlist(model, *ka.training.load_lexicon(tuned_run)).translate(SENTENCES)
    for name in ("model.onnx", "model.tflite", "saved_model"):
        result = invoke_successfully("translate", export / name, input="\n".join(SENTENCES))
        assert result.stdout.splitlines() == expected
