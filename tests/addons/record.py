"""Records the outputs of tensorflow-addons. It runs in that package's environment, without keras_align.

Usage: python record.py OUTPUT.npz [SEED_COUNT]
"""

import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow_addons import seq2seq

VOCABULARY_SIZE = 9
EMBEDDING_WIDTH = 4
MEMORY_WIDTH = 5
UNITS = 6
ATTENTION_UNITS = 3
BEAM_SIZE = 4
MAX_LENGTH = 10
SOURCE_LENGTHS = np.array([7, 2, 4], np.int32)
BATCH_SIZE = len(SOURCE_LENGTHS)
TARGET_LENGTH = 5
PAD_ID = 0
BOS_ID = 1
EOS_ID = 2

DEFAULTS = {
    "cell": "lstm",
    "weighted": False,  # Bahdanau's `normalize`, or Luong's `scale`
    "mode": None,
    "attention_units": ATTENTION_UNITS,
    "output_attention": True,
    "length_penalty": 0.0,
    "coverage_penalty": 0.0,
}
CASES = {
    "bahdanau": {"score": "bahdanau", "attention_units": None, "output_attention": False},
    "bahdanau-normalized": {"score": "bahdanau", "weighted": True, "cell": "gru", "length_penalty": 0.6},
    "luong": {"score": "luong", "coverage_penalty": 0.4},
    "luong-scaled": {
        "score": "luong",
        "weighted": True,
        "cell": "stack",
        "length_penalty": 1.0,
        "coverage_penalty": 0.2,
    },
    # No coverage penalty: tensorflow-addons includes the one-hot alignment before the first step in the coverage.
    "monotonic-parallel": {"score": "bahdanau", "weighted": True, "mode": "parallel", "length_penalty": 0.6},
    "monotonic-recursive": {"score": "luong", "weighted": True, "mode": "recursive"},
    "monotonic-hard": {"score": "luong", "mode": "hard", "cell": "gru"},
}


def create_cell(cell_type):
    if cell_type == "stack":
        return tf.keras.layers.StackedRNNCells([create_cell("lstm"), create_cell("lstm")])
    return {"gru": tf.keras.layers.GRUCell, "lstm": tf.keras.layers.LSTMCell}[cell_type](UNITS)


def create_attention(score, weighted, mode, **_):
    options = {"normalize" if score == "bahdanau" else "scale": weighted}
    if mode:
        options["mode"] = mode
    class_name = f"{score.title()}{'Monotonic' if mode else ''}Attention"
    return getattr(seq2seq, class_name)(UNITS, **options)


def collect_weights(attention, cell, attention_layer, head):
    query_layer = attention.query_layer
    weights = {
        "key": attention.memory_layer.kernel,
        "query": query_layer and query_layer.kernel,
        "combine": attention_layer and attention_layer.kernel,
        "head_kernel": head.kernel,
        "head_bias": head.bias,
        **{f"cell_{index}": weight for index, weight in enumerate(cell.weights)},
    }
    for name in ("attention_v", "attention_g", "attention_b", "scale_weight", "attention_score_bias"):
        weights[name] = getattr(attention, name, None)
    return {name: weight for name, weight in weights.items() if weight is not None}


def gather_beam_ids(search_output):
    """Returns the ids (B, K, T) in the order of the final lengths and scores.

    `predicted_ids` keeps the order of each batch item's last step, whereas lengths and scores are reordered until the
    last step of the batch. Backtracking from that step gives all three the same order.
    """
    steps = search_output.beam_search_decoder_output
    step_ids = tf.transpose(steps.predicted_ids, (1, 0, 2))
    parent_ids = tf.transpose(steps.parent_ids, (1, 0, 2))
    time_major_ids = seq2seq.gather_tree(step_ids, parent_ids, [len(step_ids)] * BATCH_SIZE, EOS_ID)
    ids = tf.transpose(time_major_ids, (1, 2, 0))
    for row_ids, predicted_ids in zip(ids, tf.transpose(search_output.predicted_ids, (0, 2, 1)), strict=True):
        assert sorted(row_ids.numpy().tolist()) == sorted(predicted_ids.numpy().tolist())
    return ids


def record_case(settings, seed):
    generator = np.random.default_rng(seed)

    def draw_normal(*shape):
        return np.asarray(generator.normal(scale=0.8, size=shape), np.float32)

    cell = create_cell(settings["cell"])
    attention = create_attention(**settings)
    attention_layer = settings["attention_units"] and tf.keras.layers.Dense(settings["attention_units"], use_bias=False)
    wrapper = seq2seq.AttentionWrapper(
        cell,
        attention,
        attention_layer=attention_layer,
        output_attention=settings["output_attention"],
        alignment_history=True,
    )
    head = tf.keras.layers.Dense(VOCABULARY_SIZE)
    table = draw_normal(VOCABULARY_SIZE, EMBEDDING_WIDTH)
    memory = draw_normal(BATCH_SIZE, SOURCE_LENGTHS.max(), MEMORY_WIDTH)
    tokens = generator.integers(3, VOCABULARY_SIZE, (BATCH_SIZE, TARGET_LENGTH))
    states = [draw_normal(BATCH_SIZE, UNITS) for _ in tf.nest.flatten(cell.state_size)]

    def create_initial_state(beam_size):
        tiled_memory, tiled_lengths, *tiled_states = seq2seq.tile_batch([memory, SOURCE_LENGTHS, *states], beam_size)
        attention.setup_memory(tiled_memory, tiled_lengths)
        zero_state = wrapper.get_initial_state(batch_size=BATCH_SIZE * beam_size, dtype=tf.float32)
        return zero_state.clone(cell_state=tf.nest.pack_sequence_as(zero_state.cell_state, tiled_states))

    def run_teacher_forcing():
        decoder = seq2seq.BasicDecoder(wrapper, seq2seq.TrainingSampler(), output_layer=head)
        lengths = [TARGET_LENGTH] * BATCH_SIZE
        outputs, state, _ = decoder(table[tokens], initial_state=create_initial_state(1), sequence_length=lengths)
        return {"logits": outputs.rnn_output, "alignment": tf.transpose(state.alignment_history.stack(), (1, 0, 2))}

    run_teacher_forcing()  # creates the weights
    weights = collect_weights(attention, cell, attention_layer, head)
    for weight in weights.values():
        weight.assign(draw_normal(*weight.shape))
    # keras_align's search suppresses the padding and BOS tokens, so the bias suppresses them here.
    head.bias.scatter_nd_update([[PAD_ID], [BOS_ID], [EOS_ID]], [-30.0, -30.0, 0.5])
    teacher_forced_outputs = run_teacher_forcing()

    search = seq2seq.BeamSearchDecoder(
        wrapper,
        BEAM_SIZE,
        output_layer=head,
        length_penalty_weight=settings["length_penalty"],
        coverage_penalty_weight=settings["coverage_penalty"],
        reorder_tensor_arrays=False,
        maximum_iterations=MAX_LENGTH,
    )
    search_output, final_state, _ = search(
        table, start_tokens=[BOS_ID] * BATCH_SIZE, end_token=EOS_ID, initial_state=create_initial_state(BEAM_SIZE)
    )
    return {
        "settings": json.dumps({**settings, "max_length": MAX_LENGTH}),
        "table": table,
        "memory": memory,
        "source_lengths": SOURCE_LENGTHS,
        "states": np.stack(states),
        "tokens": tokens,
        **weights,
        **teacher_forced_outputs,
        "beam_ids": gather_beam_ids(search_output),
        "beam_lengths": final_state.lengths,
        "beam_log_probs": final_state.log_probs,
        "beam_scores": search_output.beam_search_decoder_output.scores[:, -1],
    }


def main(output_path, seed_count="1"):
    arrays = {
        f"{case_name}-{seed}/{key}": np.asarray(value)
        for seed in range(int(seed_count))
        for case_index, (case_name, settings) in enumerate(CASES.items())
        for key, value in record_case({**DEFAULTS, **settings}, [seed, case_index]).items()
    }
    np.savez_compressed(output_path, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
