"""NumPy implementations of a Transformer block's sublayers, for one unpadded sequence and a built layer's weights."""

import numpy as np
from keras import ops


def to_float64(tensor):
    return np.asarray(ops.convert_to_numpy(tensor), np.float64)


def perturb_weights(layer, seed=0):
    """Adds noise to the unconstrained weights, because zero biases and unit scales would hide a mistake."""
    rng = np.random.default_rng(seed)
    for weight in layer.trainable_weights:
        if weight.constraint is None:
            weight.assign(to_float64(weight) + rng.normal(0, 0.2, tuple(weight.shape)))


def apply_dense(layer, x):
    return x @ to_float64(layer.kernel) + to_float64(layer.bias)


def apply_layer_norm(layer, x):
    standardized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return standardized * to_float64(layer.gamma) + to_float64(layer.beta)


def apply_feed_forward(layer, x):
    return apply_dense(layer.contract, np.maximum(apply_dense(layer.expand, x), 0))


def compute_heads(layer, x, memory=None, causal=False):
    """Returns a list of each attention head's output (T, D / H)."""

    def project_heads(dense, inputs):
        return np.split(apply_dense(dense, inputs), layer.num_heads, -1)

    if memory is None:
        projections = [np.split(head, 3, -1) for head in project_heads(layer.query_key_value, x)]
    else:
        head_pairs = zip(project_heads(layer.query, x), project_heads(layer.key_value, memory), strict=True)
        projections = [(queries, *np.split(keys_and_values, 2, -1)) for queries, keys_and_values in head_pairs]
    heads = []
    for queries, keys, values in projections:
        weights = np.exp(queries @ keys.T / np.sqrt(queries.shape[-1]))
        if causal:
            weights = np.tril(weights)
        heads.append(weights / weights.sum(-1, keepdims=True) @ values)
    return heads


def apply_attention(layer, x, memory=None, causal=False):
    return apply_dense(layer.combine, np.concatenate(compute_heads(layer, x, memory, causal), -1))


def apply_residual(residual, x, sublayer):
    if residual.norm_first:
        return x + sublayer(apply_layer_norm(residual.norm, x))
    return apply_layer_norm(residual.norm, x + sublayer(x))
