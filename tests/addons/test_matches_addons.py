"""Copies the weights of tensorflow-addons into this library's layers, and compares with the outputs of `record.py`.

`make test-addons` creates a new, larger recording and passes its path in `ADDONS_RECORDING`.
"""

import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_align as ka
from keras_align import layers as L
from keras_align.generation.beam_search import search


def load_recordings(path):
    """Returns the arrays and settings of each recorded case, by case name."""
    recordings = {}
    with np.load(path) as arrays:
        for array_name, array in arrays.items():
            case_name, key = array_name.split("/")
            recordings.setdefault(case_name, {})[key] = json.loads(str(array)) if key == "settings" else array
    return recordings


RECORDINGS = load_recordings(os.environ.get("ADDONS_RECORDING", Path(__file__).with_name("recorded.npz")))

parametrize_recordings = pytest.mark.parametrize("recording", RECORDINGS.values(), ids=RECORDINGS)


def create_cell(cell_type, units):
    if cell_type == "stack":
        return keras.layers.StackedRNNCells([create_cell("lstm", units), create_cell("lstm", units)])
    return {"gru": keras.layers.GRUCell, "lstm": keras.layers.LSTMCell}[cell_type](units)


def migrate_weights(recording):
    """Returns (decoder, head, memory, mask) with the recorded weights; see docs/guides/tensorflow-addons.md."""
    settings = recording["settings"]
    table = recording["table"]
    units = recording["states"].shape[-1]
    is_additive = settings["score"] == "bahdanau"
    has_gain = settings["weighted"]
    scorer = L.BahdanauAttention(units, normalize=has_gain) if is_additive else L.LuongAttention(scale=has_gain)
    decoder = L.AttentionDecoder(
        L.TokenEmbedding(*table.shape),
        create_cell(settings["cell"], units),
        L.MonotonicAttention(scorer, settings["mode"]) if settings["mode"] else scorer,
        settings["attention_units"],
        activation=None,
        output_attention=settings["output_attention"],
        project_output=False,
    )
    memory = tuple(map(tf.constant, (recording["memory"], *recording["states"])))
    decoder.build(recording["tokens"].shape, [tuple(tensor.shape) for tensor in memory])

    decoder.embedding.table.assign(table / table.shape[1] ** 0.5)
    decoder.cell.set_weights([recording[f"cell_{index}"] for index in range(len(decoder.cell.weights))])
    scorer.key.kernel.assign(recording["key"])
    if is_additive:
        scorer.query.kernel.assign(recording["query"])
        scorer.v.assign(recording["attention_v"][:, None])
    if is_additive and has_gain:
        scorer.query.bias.assign(recording["attention_b"])
    if has_gain:
        scorer.gain.assign(recording["attention_g" if is_additive or settings["mode"] else "scale_weight"])
    if settings["mode"]:
        decoder.attention.bias.assign(recording["attention_score_bias"])
    if settings["attention_units"]:
        decoder.combine.kernel.assign(recording["combine"])
    head = keras.layers.Dense(len(table))
    head.build((None, len(recording["head_kernel"])))
    head.set_weights([recording["head_kernel"], recording["head_bias"]])
    return decoder, head, memory, tf.sequence_mask(recording["source_lengths"])


def list_hypotheses(ids, lengths):
    return [tuple(tokens[:length].tolist()) for tokens, length in zip(ids, lengths, strict=True)]


@parametrize_recordings
def test_teacher_forced_logits_and_alignment_match(recording):
    decoder, head, memory, mask = migrate_weights(recording)
    features, alignment = decoder(recording["tokens"], memory, memory_mask=mask, return_attention_scores=True)
    np.testing.assert_allclose(head(features), recording["logits"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(alignment, recording["alignment"], atol=1e-5, rtol=0)


@parametrize_recordings
def test_beam_search_hypotheses_and_scores_match(recording):
    _, beam_size, step_count = recording["beam_ids"].shape
    settings = {name: recording["settings"][name] for name in ("length_penalty", "coverage_penalty", "max_length")}
    options = ka.SearchOptions(beam_size=beam_size, n_best=beam_size, max_length_ratio=None, **settings)
    outputs = search(*migrate_weights(recording), ka.SpecialIds(), options)
    actual = {name: tensor.numpy() for name, tensor in outputs.items()}

    for row, expected_lengths in enumerate(recording["beam_lengths"]):
        actual_hypotheses = list_hypotheses(actual["ids"][row], actual["lengths"][row])
        expected_hypotheses = list_hypotheses(recording["beam_ids"][row], expected_lengths)
        assert sorted(actual_hypotheses) == sorted(expected_hypotheses)
        order = np.array([actual_hypotheses.index(hypothesis) for hypothesis in expected_hypotheses])
        log_probs = actual["log_probs"][row, order]
        np.testing.assert_allclose(log_probs, recording["beam_log_probs"][row], rtol=1e-5, atol=1e-5)
        # tensorflow-addons counts the EOS token, and adds coverage, only from the step after a hypothesis ends.
        ends_before_last_step = expected_lengths < step_count
        has_final_score = ends_before_last_step | ~actual["finished"][row, order]
        scores = actual["scores"][row, order][has_final_score]
        np.testing.assert_allclose(scores, recording["beam_scores"][row][has_final_score], rtol=1e-5, atol=1e-5)
        assert (np.diff(order[ends_before_last_step]) > 0).all()
