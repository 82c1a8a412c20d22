"""Builds random functional models from our layers and stock ones, with inputs for them."""

import dataclasses

import keras
import numpy as np

import keras_align as ka

WIDTH = 8
MAX_LENGTH = 40
INPUT_NAMES = ("audio-frames", "1st input", "größe", "a.b", "Tokens", "tokens", "class", "inputs", "output_0", "x:0")
OUTPUT_KEYS = ("z-score", "2nd head", "Logits", "logits", "ids", "länge", "y.0", "Identity", "def", "p/q")

ours = ka.layers
stock = keras.layers


def add_residual(x):
    return stock.Add()([x, ours.FeedForward(12, "gelu")(x)])


def apply_nested_model(x):
    return keras.Sequential([keras.Input((None, WIDTH)), stock.Dense(WIDTH, "tanh"), ours.LayerNorm()])(x)


def apply_shared_layer(x):
    attention = ours.LuongAttention()
    return attention(attention(x, x), x)


def apply_cumulative_gate(x):
    return x * keras.ops.cumprod(keras.ops.tanh(stock.Dense(WIDTH)(x)), axis=1)


def select_best_position(x):
    indices = keras.ops.argmax(ours.SinusoidalEncoding()(x), axis=1, keepdims=True)
    return keras.ops.take_along_axis(x, indices, axis=1)[:, 0]


def attend_with_rnn(query, memory):
    layer = ours.AttentionRNN(stock.GRUCell(WIDTH), ours.LuongAttention(), WIDTH)
    return layer(query, memory, return_attention_scores=True)


# Each maps (B, T, WIDTH) to the same shape.
SEQUENCE_TRANSFORMS = (
    lambda x: ours.SinusoidalEncoding()(x),
    lambda x: ours.LearnedPositions(MAX_LENGTH)(x),
    lambda x: ours.TransformerEncoderBlock(2, 12)(x),
    lambda x: ours.MultiHeadAttention(2, 3, 5)(x, use_causal_mask=True),
    lambda x: ours.ScaledDotProductAttention()(x),
    lambda x: ours.MultiBranchAttention(2, 12)(x),
    lambda x: ours.UniversalTransformerBlock(2, 12, max_steps=2)(x),
    lambda x: ours.RecurrentEncoder(WIDTH // 2, "gru")(x),
    lambda x: ours.RecurrentEncoder(WIDTH, "lstm", bidirectional=False)(x),
    lambda x: ours.GatedConvolution(WIDTH)(x),
    lambda x: stock.Dense(WIDTH, "silu")(x),
    lambda x: stock.LayerNormalization()(x),
    lambda x: stock.BatchNormalization()(stock.Dropout(0.5)(x)),
    lambda x: stock.Conv1D(WIDTH, 3, padding="causal", activation="relu")(x),
    lambda x: stock.MultiHeadAttention(2, 4)(x, x),
    lambda x: ours.RMSNorm()(x),
    lambda x: ours.MultiHeadAttention(4, 2, num_key_value_heads=2, position_encoding="rotary")(x),
    lambda x: ours.MultiHeadAttention(2, position_encoding="alibi", sliding_window=3)(x, use_causal_mask=True),
    lambda x: ours.TransformerEncoderBlock(2, 12, position_encoding="relative", normalization="rms")(x),
    lambda x: ours.TransformerEncoderBlock(2, 12, activation="gelu_tanh", gated_feed_forward=True)(x),
    lambda x: stock.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True),
    lambda x: stock.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True),
    lambda x: stock.LSTM(WIDTH, return_sequences=True)(x),
    lambda x: stock.SimpleRNN(WIDTH, return_sequences=True, go_backwards=True)(x),
    lambda x: stock.Bidirectional(stock.GRU(WIDTH // 2, return_sequences=True))(x),
    lambda x: stock.TimeDistributed(stock.Dense(WIDTH, "selu"))(x),
    lambda x: stock.EinsumDense("btd,de->bte", (None, WIDTH), "mish", bias_axes="e")(x),
    lambda x: stock.RMSNormalization()(x),
    lambda x: stock.GroupNormalization(2)(x),
    lambda x: stock.SeparableConv1D(WIDTH, 3, padding="same", dilation_rate=2)(x),
    lambda x: stock.Conv1D(WIDTH, 2, padding="same", groups=2)(x),
    lambda x: stock.AveragePooling1D(2)(stock.Conv1DTranspose(WIDTH, 3, 2, "same")(x)),
    apply_cumulative_gate,
    add_residual,
    apply_nested_model,
    apply_shared_layer,
)
# Each takes a query (B, T, WIDTH) and a memory (B, S, WIDTH), and returns a context and scores.
CROSS_ATTENTIONS = (
    lambda query, memory: ours.BahdanauAttention(3)(query, memory, return_attention_scores=True),
    lambda query, memory: ours.LuongAttention()(query, memory, return_attention_scores=True),
    lambda query, memory: ours.SoftAttention(3, gate=True)(query, memory, return_attention_scores=True),
    lambda query, memory: ours.MultiHeadAttention(2)(query, memory, return_attention_scores=True),
    lambda query, memory: ours.TransformerDecoderBlock(2, 12)(query, memory, return_attention_scores=True),
    lambda query, memory: ours.MonotonicAttention(ours.LuongAttention())(query, memory, return_attention_scores=True),
    lambda query, memory: stock.Attention()([query, memory], return_attention_scores=True),
    lambda query, memory: stock.AdditiveAttention()([query, memory], return_attention_scores=True),
    lambda query, memory: stock.MultiHeadAttention(2, 4)(query, memory, return_attention_scores=True),
    lambda query, memory: stock.GroupQueryAttention(4, 2, 1)(query, memory, return_attention_scores=True),
    attend_with_rnn,
)
# Each maps (B, T, WIDTH) to (B, WIDTH).
POOLINGS = (
    lambda x: stock.GlobalAveragePooling1D()(x),
    lambda x: stock.GlobalMaxPooling1D()(x),
    lambda x: x[:, 0],
    lambda x: ours.BahdanauAttention(3)(x[:, 0], x),
    lambda x: ours.AttentionPooling()(x),
    lambda x: ours.AttentionPooling(5, num_heads=2)(x),
    lambda x: stock.Bidirectional(stock.LSTM(WIDTH // 2))(x),
    select_best_position,
)
SEQUENCE_KINDS = ("stock ids", "our ids", "masked frames", "frames with mask", "frames")


@dataclasses.dataclass
class SequenceInput:
    kind: str
    name: str
    mask_name: str
    vocabulary_size: int
    pad_id: int

    def build(self):
        """Returns the `Input`s by name, and the embedded sequence."""
        if self.kind == "stock ids":
            ids = keras.Input((None,), dtype="int64", name=self.name)
            return {self.name: ids}, stock.Embedding(self.vocabulary_size, WIDTH, mask_zero=True)(ids)
        if self.kind == "our ids":
            ids = keras.Input((None,), dtype="int32", name=self.name)
            return {self.name: ids}, ours.TokenEmbedding(self.vocabulary_size, WIDTH, self.pad_id)(ids)
        frames = keras.Input((None, 3), name=self.name)
        x = stock.Dense(WIDTH)(stock.Masking()(frames) if self.kind == "masked frames" else frames)
        if self.kind != "frames with mask":
            return {self.name: frames}, x
        mask = keras.Input((None,), dtype="bool", name=self.mask_name)
        return {self.name: frames, self.mask_name: mask}, ours.ScaledDotProductAttention()(x, query_mask=mask)

    def draw(self, rng, batch_size, length):
        mask = np.arange(length) < rng.integers(1, length + 1, (batch_size, 1))
        if self.kind == "stock ids":
            return {self.name: rng.integers(1, self.vocabulary_size, mask.shape, np.int64) * mask}
        if self.kind == "our ids":
            ids = rng.integers(self.pad_id + 1, self.vocabulary_size, mask.shape, np.int32)
            return {self.name: np.where(mask, ids, np.int32(self.pad_id))}
        frames = rng.uniform(-2, 2, (*mask.shape, 3)).astype("float32")
        if self.kind == "frames with mask":
            return {self.name: frames, self.mask_name: mask}
        return {self.name: frames * mask[..., None]}


class RandomModel:
    """A model that depends only on `seed`."""

    def __init__(self, seed):
        keras.utils.set_random_seed(seed)
        self._rng = np.random.default_rng(seed)
        names = self._shuffle(INPUT_NAMES)
        self._sequences = [
            SequenceInput(
                self._choose(SEQUENCE_KINDS),
                names.pop(),
                names.pop(),
                vocabulary_size=int(self._rng.integers(5, 3000)),
                pad_id=int(self._rng.integers(3)),
            )
            for _ in range(self._choose((1, 1, 2, 2, 2, 3)))
        ]
        inputs, tensors = self._build_layers()
        self._input_names = list(inputs)
        self._takes_dictionary = self._choose((False, True))
        outputs, self._output_getters = self._nest_outputs(tensors)
        self.model = keras.Model(self._pack_inputs(inputs), outputs)
        for weight in self.model.trainable_weights:  # zero biases and unit gains would hide a missing op
            weight.assign_add(self._rng.normal(0, 0.1, weight.shape).astype("float32"))

    def draw_inputs(self, batch_size, max_length):
        """Returns padded inputs, with an independent length for each sequence."""
        inputs = {}
        for sequence in self._sequences:
            length = self._rng.integers((max_length + 1) // 2, max_length + 1)
            inputs.update(sequence.draw(self._rng, batch_size, length))
        return inputs

    def predict(self, inputs):
        """Returns Keras's outputs under the names that the documentation promises for an export."""
        outputs = self.model(self._pack_inputs({name: keras.ops.array(x) for name, x in inputs.items()}))
        return {name: np.asarray(get_output(outputs)) for name, get_output in self._output_getters.items()}

    def _build_layers(self):
        inputs = {}
        tensors = []
        x = None
        for sequence in self._sequences:
            sequence_inputs, encoded = sequence.build()
            inputs.update(sequence_inputs)
            for _ in range(self._choose((1, 1, 1, 2) if x is None else (0, 0, 0, 1))):
                encoded = self._choose(SEQUENCE_TRANSFORMS)(encoded)
            if x is None:
                x = encoded
            else:
                x, scores = self._choose(CROSS_ATTENTIONS)(x, encoded)
                tensors.append(keras.tree.flatten(scores)[-1])
        logits = stock.Dense(3, self._choose((None, "softmax")))(self._choose(POOLINGS)(x))
        return inputs, [logits, x, *tensors]

    def _nest_outputs(self, tensors):
        """Returns the model's output structure, and for each exported name a function that indexes that structure."""
        keys = self._shuffle(OUTPUT_KEYS)[: len(tensors)]
        structure = self._choose(("list", "dictionary", "nested"))
        if structure == "dictionary":
            return dict(zip(keys, tensors, strict=True)), {key: lambda x, key=key: x[key] for key in keys}
        if structure == "list":
            names = [f"head-{index}" for index in range(len(tensors))]
            outputs = [stock.Identity(name=name)(tensor) for name, tensor in zip(names, tensors, strict=True)]
            return outputs, {name: lambda x, index=index: x[index] for index, name in enumerate(names)}
        outer_key, inner_key = keys[:2]
        getters = {f"{outer_key}_{inner_key}": lambda x: x[outer_key][inner_key]}
        for index in range(len(tensors) - 1):
            getters[f"{inner_key}_{index}"] = lambda x, index=index: x[inner_key][index]
        return {outer_key: {inner_key: tensors[0]}, inner_key: tensors[1:]}, getters

    def _pack_inputs(self, inputs):
        if self._takes_dictionary:
            return inputs
        values = [inputs[name] for name in self._input_names]
        return values if len(values) > 1 else values[0]

    def _choose(self, options):
        return options[self._rng.integers(len(options))]

    def _shuffle(self, options):
        return [options[index] for index in self._rng.permutation(len(options))]
