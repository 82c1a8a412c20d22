"""Test inputs, and NumPy building blocks for the layers' reference implementations."""

import numpy as np


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def randomize_weights(layer):
    """Randomizes every weight, since zero biases and unit gains would hide an incorrect formula."""
    layer.set_weights([0.5 * draw_normal(*weight.shape, seed=seed) for seed, weight in enumerate(layer.weights)])


def build_with_random_weights(layer, *inputs):
    layer(*inputs)
    randomize_weights(layer)
    return layer


def make_length_mask(*lengths):
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def layer_norm(x, norm):
    gamma, beta = norm.get_weights()
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * gamma + beta


def apply_dense(layer, x):
    bias = layer.bias.numpy() if layer.use_bias else 0
    return x @ layer.kernel.numpy() + bias


def apply_soft_attention(layer, query, features):
    """Returns the context and the weights of a `SoftAttention` for one query (Dq,) and its features (N, C)."""
    projected_query = apply_dense(layer.query, query)
    keys = apply_dense(layer.key, features)
    if layer.score == "additive":
        scores = np.tanh(projected_query + keys) @ layer.get_weights()[0][:, 0]
    else:
        scores = keys @ projected_query / np.sqrt(layer.units)
    weights = softmax(scores)
    gate = sigmoid(apply_dense(layer.gate_layer, query)) if layer.gate else 1
    return gate * (weights @ features), weights


def apply_attention_pooling(layer, x):
    """Returns the output (D,) and the weights (H, T) of an `AttentionPooling` for one unpadded sequence (T, D)."""
    weights = softmax((np.tanh(apply_dense(layer.key, x)) @ layer.query.numpy()).T)
    head_features = np.split(x, layer.num_heads, axis=1)
    return np.concatenate([weights[head] @ features for head, features in enumerate(head_features)]), weights
