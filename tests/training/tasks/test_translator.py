import os
import signal

import numpy as np
import pytest

import keras_align as ka
from keras_align.data.dates import date_pairs
from keras_align.errors import UserError
from keras_align.training import TrainingOptions, load_run, train_translator
from keras_align.training.hooks import LoggingHook
from keras_align.training.run_directory import RunDirectory
from keras_align.training.schedule import get_default_learning_rate
from support.toy_task import assert_same_weights

pytestmark = pytest.mark.xdist_group("train_translator")

DATES = date_pairs(120)
SIZES = {"width": 8, "num_layers": 1, "intermediate_dim": 8, "num_heads": 2, "dropout": 0.1}


def train_on_dates(run_directory, epochs=2, **arguments):
    options = TrainingOptions(epochs=epochs, batch_tokens=256)
    return train_translator("transformer", DATES, run_directory, options=options, verbose=False, **SIZES, **arguments)


@pytest.fixture(scope="module")
def date_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("dates")
    train_on_dates(run_directory)
    return run_directory


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_same_weights(date_run, tmp_path, monkeypatch):
    def interrupt_in_second_epoch(hook, result):
        if result.epochs_done > 1:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LoggingHook, "on_step_end", interrupt_in_second_epoch)
        patch.setattr(LoggingHook, "on_checkpoint_saved", lambda hook: None)
        train_on_dates(tmp_path)
    with pytest.raises(UserError, match="different epochs"):
        train_on_dates(tmp_path, epochs=3, resume=True)
    assert_same_weights(train_on_dates(tmp_path, resume=True), load_run(date_run))
    assert sorted(os.listdir(tmp_path)) == ["lexicon.npz", "logs", "model.keras", "run.json"]


@pytest.mark.integration
@pytest.mark.parametrize(("name", "value"), [("epochs", 3), ("validation", DATES[:2]), ("split_sentences", True)])
def test_resume_rejects_a_changed_argument(date_run, name, value):
    with pytest.raises(UserError, match=f"different {name}"):
        train_on_dates(date_run, resume=True, **{name: value})


@pytest.mark.integration
def test_date_model_does_not_split_sentences(date_run):
    assert load_run(date_run).source_spec.split_sentences is False


@pytest.mark.integration
def test_fine_tuning_derives_the_rate_from_the_initial_loss_and_infers_splitting_again(date_run, tmp_path):
    pairs = [("A dog runs through the park.", "Ein Hund läuft durch den Park.")]
    options = TrainingOptions(epochs=1, warmup=0.5)  # the only step is at the peak learning rate
    tuned_model = train_translator(None, pairs, tmp_path, options=options, verbose=False, init_from=date_run)
    parent_model = load_run(date_run)
    weight_pairs = zip(tuned_model.get_weights(), parent_model.get_weights(), strict=True)
    max_change = max(np.abs(tuned - parent).max() for tuned, parent in weight_pairs)
    inputs, (labels,) = ka.data.EncodedCorpus(pairs, parent_model.tokenizer).batch([0])
    logits = parent_model(list(inputs)).numpy()[0]
    token_losses = np.log(np.exp(logits).sum(axis=-1)) - logits[np.arange(len(labels)), labels]
    relative_loss = token_losses.mean() / np.log(logits.shape[-1])
    assert RunDirectory(tmp_path).read_manifest().relative_loss == pytest.approx(relative_loss, rel=1e-4)
    # Adam's first step changes each weight by the learning rate.
    assert max_change == pytest.approx(get_default_learning_rate(SIZES["width"], relative_loss), rel=0.01)
    assert tuned_model.tokenizer.model == parent_model.tokenizer.model
    assert tuned_model.source_spec.split_sentences is True


@pytest.mark.integration
def test_fine_tuning_validates_the_parent_in_the_training_direction(date_run, tmp_path, monkeypatch):
    references = []

    def record_references(hypotheses, batch_references):
        references.append(batch_references)
        return ka.metrics.bleu(hypotheses, batch_references)

    monkeypatch.setattr("keras_align.training.tasks.translator.bleu", record_references)
    (tmp_path / "train.csv").write_text("en,fr\na dog runs,un chien court\n")
    (tmp_path / "valid.csv").write_text("fr,en\nun chat,a cat\n")
    tuned_model = train_translator(
        None,
        ka.data.ParallelTable(tmp_path / "train.csv"),
        tmp_path / "run",
        ka.data.ParallelTable(tmp_path / "valid.csv"),
        TrainingOptions(epochs=1, learning_rate=1e-6),
        verbose=False,
        init_from=date_run,
        split_sentences=False,
    )
    assert references == [[["un chat"]]] * 2
    assert [entry["steps"] for entry in RunDirectory(tmp_path / "run").read_manifest().result.validations] == [0, 1]
    weight_pairs = zip(tuned_model.get_weights(), load_run(date_run).get_weights(), strict=True)
    assert 0 < max(np.abs(tuned - parent).max() for tuned, parent in weight_pairs) < 1e-5
    assert tuned_model.source_spec.split_sentences is False


@pytest.mark.integration
def test_fine_tuning_rejects_another_architecture_or_task(date_run, tmp_path):
    with pytest.raises(UserError, match="not a luong"):
        train_translator("luong", DATES, tmp_path, init_from=date_run)
    with pytest.raises(UserError, match="does not hold a captioner"):
        ka.training.train_captioner(None, ka.data.CaptionSplits([], [], []), tmp_path, init_from=date_run)


@pytest.mark.parametrize("arguments", [{"vocabulary_size": 8000}, {"width": 8}, {"architecture": ka.Seq2Seq}], ids=str)
def test_fine_tuning_rejects_arguments_of_a_new_model(tmp_path, arguments):
    (name,) = arguments
    with pytest.raises(UserError, match=f"omit `{name}`"):
        train_translator(pairs=DATES, folder=tmp_path, init_from="parent", **{"architecture": None, **arguments})
