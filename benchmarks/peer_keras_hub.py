"""A worker process that trains the same Transformer, built from KerasHub's layers.

python peer_keras_hub.py BATCHES.npz PRECISION [xla]
"""

import sys

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from keras import ops
from timing import serve_requests
from transformer_weights import compute_position_encodings

import keras_align as ka


class Transformer(keras.Model):
    def __init__(self, vocabulary_size: int, size: ka.models.Size) -> None:
        super().__init__()
        self.size = size
        self.position_encodings = compute_position_encodings(size.width).astype("float32")
        self.embedding = keras.layers.ReversibleEmbedding(vocabulary_size, size.width)
        block_arguments = (size.intermediate_dim, size.num_heads, size.dropout, "relu", 1e-6)
        self.encoder_blocks = [
            keras_hub.layers.TransformerEncoder(*block_arguments, normalize_first=True) for _ in range(size.num_layers)
        ]
        self.decoder_blocks = [
            keras_hub.layers.TransformerDecoder(*block_arguments, normalize_first=True) for _ in range(size.num_layers)
        ]
        self.encoder_norm = keras.layers.LayerNormalization(epsilon=1e-6)
        self.decoder_norm = keras.layers.LayerNormalization(epsilon=1e-6)
        self.embedding_dropout = keras.layers.Dropout(size.dropout)
        self([np.ones((1, 2), "int32")] * 2)  # creates the weights
        # keras_align has no dropout on attention weights, so it is disabled here too. KerasHub has no option for that.
        for block in (*self.encoder_blocks, *self.decoder_blocks):
            for sublayer in vars(block).values():
                if isinstance(sublayer, keras.layers.MultiHeadAttention):
                    sublayer._dropout = 0.0
                    sublayer._dropout_layer.rate = 0.0

    def embed_tokens(self, tokens, positions, training=False):
        x = self.embedding(tokens) * self.size.width**0.5
        x += ops.cast(tf.gather(self.position_encodings, positions), x.dtype)
        return self.embedding_dropout(x, training=training)

    def encode_source(self, source, training=False):
        x = self.embed_tokens(source, tf.range(tf.shape(source)[1]), training)
        for block in self.encoder_blocks:
            x = block(x, padding_mask=source != 0, training=training)
        return self.encoder_norm(x)

    def compute_logits(self, x):
        return ops.cast(self.embedding(self.decoder_norm(x), reverse=True), "float32")

    def call(self, inputs, training=False):
        source, target = inputs
        memory = self.encode_source(source, training)
        x = self.embed_tokens(target, tf.range(tf.shape(target)[1]), training)
        for block in self.decoder_blocks:
            x = block(x, memory, encoder_padding_mask=source != 0, training=training)
        return self.compute_logits(x)


def serve_training(batches_path: str, precision: str, use_xla: bool) -> None:
    keras.config.set_dtype_policy(precision)
    *arrays, vocabulary_size = np.load(batches_path).values()
    model = Transformer(int(vocabulary_size), ka.models.Size())
    optimizer = keras.optimizers.Adam(1e-4, global_clipnorm=1.0)
    optimizer.build(model.trainable_weights)

    @tf.function(input_signature=[tf.TensorSpec((None, None), tf.int32)] * 3, jit_compile=use_xla)
    def train_step(source, target, labels):
        with tf.GradientTape() as tape:  # without label smoothing, for which Keras requires one-hot labels
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model([source, target], training=True))
            token_mask = tf.cast(labels != 0, tf.float32)
            loss = tf.reduce_sum(losses * token_mask) / tf.reduce_sum(token_mask)
        optimizer.apply([tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, model.trainable_weights)])
        return loss

    serve_requests(lambda: [float(train_step(*arrays[start : start + 3])) for start in range(0, len(arrays), 3)])


if __name__ == "__main__":
    serve_training(sys.argv[1], sys.argv[2], use_xla=sys.argv[3:] == ["xla"])
