"""Defines a custom decoder, then trains, reloads and exports it.

It is the Average Attention Network (Zhang et al., 2018, "Accelerating Neural Transformer via an Average Attention
Network"): a gated running mean replaces self-attention, so the state is one vector regardless of the output length.
"""

import argparse

import keras
from keras import ops

import keras_align as ka
from keras_align.loading import load_translator


@keras.saving.register_keras_serializable("example")
class AverageDecoder(ka.layers.Decoder):
    def __init__(self, embedding, intermediate_dim, **kwargs):
        super().__init__(embedding, **kwargs)
        self.intermediate_dim = intermediate_dim

    def build(self, tokens_shape, memory_shape):
        width = self.embedding.width
        self.positions = ka.layers.SinusoidalEncoding()
        self.feed_forward = ka.layers.FeedForward(self.intermediate_dim)
        self.gates = keras.layers.Dense(2 * width, activation="sigmoid")
        self.attention = ka.layers.BahdanauAttention(width)
        self.norm = keras.layers.LayerNormalization()
        for layer in (self.positions, self.feed_forward, self.norm):
            layer.build((None, None, width))
        self.gates.build((None, None, 2 * width))
        self.attention.build((None, width), memory_shape)

    def compute_query(self, x, running_sum, count):
        """Mixes each token with the mean of the prefix that ends at it. Both `call` and `step` use this."""
        mean = self.feed_forward(running_sum / ops.cast(count, x.dtype))
        gates = self.gates(ops.concatenate([x, mean], axis=-1))
        input_gate, forget_gate = ops.split(gates, 2, axis=-1)
        return x + input_gate * x + forget_gate * mean

    def call(self, tokens, memory, memory_mask=None, return_attention_scores=False, training=None):
        x = self.positions(self.embedding(tokens))
        query = self.compute_query(x, ops.cumsum(x, axis=1), ops.cumsum(ops.ones_like(x), axis=1))
        attended, alignment = self.attention(query, memory, memory_mask=memory_mask, return_attention_scores=True)
        features = self.norm(query + attended)
        return (features, alignment) if return_attention_scores else features

    def start(self, memory, mask, max_length=None):
        running_sum = ops.zeros((ops.shape(mask)[0], 1, self.embedding.width), self.compute_dtype)
        return self.attention.project_memory(memory, mask), running_sum

    def step(self, token, index, context, state):
        x = self.positions(self.embedding(ops.expand_dims(token, 1)), start=index)
        running_sum = state + x
        query = self.compute_query(x, running_sum, index + 1)
        attended, alignment = self.attention.step(ops.squeeze(query, 1), context)
        features = self.norm(query + ops.expand_dims(attended, 1))
        return ops.squeeze(features, 1), running_sum, alignment


def build_model(tokenizer):
    embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, width=32)
    source = keras.Input((None,), dtype="int32", name="source")
    x = ka.layers.SinusoidalEncoding()(embedding(source))
    x = ka.layers.TransformerEncoderBlock(num_heads=2, intermediate_dim=64)(x)
    return ka.Seq2Seq(keras.Model(source, x), AverageDecoder(embedding, intermediate_dim=64), tokenizer=tokenizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4000, help="the number of generated training pairs")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--beam", type=int, default=4)
    arguments = parser.parse_args()

    pairs = ka.data.date_pairs(arguments.pairs)
    run_directory = "runs/average"
    options = ka.training.TrainingOptions(epochs=arguments.epochs)
    ka.training.train_translator(build_model, pairs, run_directory, options=options, vocabulary_size=350)
    # Loading the run requires the class to be registered. The exports do not depend on this file.
    export_paths = ka.export(ka.training.load_run(run_directory), "exports/average", beam_size=arguments.beam)
    for path in export_paths.values():
        print(path, *load_translator(path).translate(source for source, _ in pairs[:8]))
