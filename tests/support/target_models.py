"""One small model of each kind in the support matrix, with a padded batch of inputs."""

import functools
from typing import NamedTuple

import keras
import numpy as np

import keras_align as ka
from support.conformance import VOCABULARY_SIZE, make_padded_ids

IGNORE_MASK_WARNING = "ignore:.*type (Bidirectional|LSTM).*was passed an input with a mask"
WIDTH = 16
TOKEN_IDS = make_padded_ids([9, 4, 6], 9)


class TargetModel(NamedTuple):
    model: keras.Model
    inputs: dict[str, np.ndarray]

    @property
    def static_shape(self):
        return {name: array.shape for name, array in self.inputs.items()}

    def compute_expected_outputs(self):
        if isinstance(self.model, ka.Seq2Seq):
            return self.model.generate(self.inputs["source"])
        return keras.tree.map_structure(np.asarray, self.model(self.inputs))


def embed_tokens():
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    initializer = keras.initializers.RandomNormal(stddev=1.0)
    return tokens, keras.layers.Embedding(VOCABULARY_SIZE, WIDTH, initializer, mask_zero=True)(tokens)


def build_bilstm_classifier():
    tokens, x = embed_tokens()
    x = keras.layers.Bidirectional(keras.layers.LSTM(WIDTH, return_sequences=True))(x)
    mask = keras.ops.not_equal(tokens, 0)  # Keras 3.16's `Bidirectional` uses its mask but does not pass it on
    pooled, weights = ka.layers.AttentionPooling(WIDTH)(x, x_mask=mask, return_attention_scores=True)
    outputs = {"probabilities": keras.layers.Dense(3, "softmax")(pooled), "weights": weights}
    return TargetModel(keras.Model({"tokens": tokens}, outputs), {"tokens": TOKEN_IDS})


def build_forecaster(horizon=5):
    """The model of examples/forecast_series.py. Its horizon is an input if `horizon` is `None`."""
    model_inputs = {"history": keras.Input((None, 4), name="history")}
    inputs = {"history": np.random.default_rng(0).standard_normal((3, 12, 4), np.float32)}
    if horizon is None:
        model_inputs["steps"] = keras.Input((), dtype="int32", name="steps")
        inputs["steps"] = np.full(3, 5, np.int32)
    history = model_inputs["history"]
    memory, state = ka.layers.RecurrentEncoder(WIDTH, bidirectional=False, return_state=True, dropout=0.1)(history)
    rnn = ka.layers.AttentionRNN(keras.layers.GRUCell(WIDTH), ka.layers.BahdanauAttention(WIDTH), project_output=True)
    forecast = rnn(history[:, -1:], memory, initial_state=state, steps=model_inputs.get("steps", horizon))
    return TargetModel(keras.Model(model_inputs, {"forecast": forecast}), inputs)


def build_act_model():
    tokens, x = embed_tokens()
    x, step_counts = ka.layers.UniversalTransformerBlock(2, WIDTH, max_steps=4, halting_bias=0.0)(x, return_steps=True)
    outputs = {"logits": keras.layers.Dense(3)(x), "step_counts": step_counts}
    return TargetModel(keras.Model({"tokens": tokens}, outputs), {"tokens": TOKEN_IDS})


def build_gcn():
    """Its nodes and its edges have different counts."""
    model_inputs = {
        "nodes": keras.Input((None, WIDTH), name="nodes"),
        "edge_index": keras.Input((None, 2), dtype="int32", name="edge_index"),
        "edge_labels": keras.Input((None,), dtype="int32", name="edge_labels"),
    }
    layer = ka.layers.GCNRelationEncoder(num_relations=3)
    x = layer(model_inputs["nodes"], edge_index=model_inputs["edge_index"], edge_labels=model_inputs["edge_labels"])
    rng = np.random.default_rng(0)
    layer.set_weights([rng.normal(0, 0.3, weight.shape) for weight in layer.weights])  # the initial gates are closed
    inputs = {
        "nodes": rng.standard_normal((2, 6, WIDTH), np.float32),
        "edge_index": rng.integers(0, 6, (2, 15, 2), np.int32),
        "edge_labels": rng.integers(0, 4, (2, 15), np.int32),
    }
    return TargetModel(keras.Model(model_inputs, {"features": x}), inputs)


def build_translator():
    model = ka.models.build("transformer", VOCABULARY_SIZE, width=WIDTH, num_layers=2, num_heads=2)
    return TargetModel(model.with_changes(search=ka.SearchOptions(beam_size=3, max_length=8)), {"source": TOKEN_IDS})


BUILDERS = {
    "bilstm": build_bilstm_classifier,
    "forecaster": build_forecaster,
    "forecaster-any-horizon": functools.partial(build_forecaster, horizon=None),
    "act": build_act_model,
    "gcn": build_gcn,
    "translator": build_translator,
}


@functools.cache
def get_target_model(name):
    keras.utils.set_random_seed(0)
    return BUILDERS[name]()
