"""Stock Keras layers and `keras.ops` functions, as functions of tensors whose batch size and lengths are dynamic."""

import keras
import numpy as np
from keras import layers, ops

INPUT_SHAPES = {
    "x": (None, 8),
    "ids": (None,),
    "image": (None, None, 4),
    "volume": (None, None, None, 2),
    "matrix": (4, 4),
}


def draw_inputs(batch_size, length):
    rng = np.random.default_rng(length)
    shapes = {name: (batch_size, *(size or length for size in shape)) for name, shape in INPUT_SHAPES.items()}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {**inputs, "ids": rng.integers(0, 6, shapes["ids"], np.int32)}


class Apply(layers.Layer):
    """Calls a function on backend tensors, as the `call` of a user's layer does."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def split_heads(x):
    return ops.reshape(x, (ops.shape(x)[0], -1, 2, 4))


def loop_over_argmax(x):
    def step(index, total):
        update = ops.cast(ops.argmax(total, axis=-1, keepdims=True), "float32")
        return index + 1, ops.slice_update(total, [0, 0, index], update) + ops.cumprod(x, axis=2)

    return ops.while_loop(lambda index, _: index < 3, step, (0, x))[1]


def _apply_each(input_name, names, transform=lambda x: x, **kwargs):
    return {
        name: (input_name, lambda x, name=name: getattr(ops, name)(transform(x), **kwargs)) for name in names.split()
    }


def _apply_each_to_pair(input_name, names, get_second):
    return {
        f"{name}_{input_name}": (input_name, lambda x, name=name: getattr(ops, name)(x, get_second(x)))
        for name in names.split()
    }


# By name: the input, and a function of it.
OPERATIONS = {
    **_apply_each("x", "argmax argmin cumprod cumsum argsort sort flip logsumexp log_softmax sparsemax", axis=-1),
    **_apply_each("x", "max min mean sum prod std var median norm count_nonzero", axis=1),
    **_apply_each("x", "any all", lambda x: x > 0, axis=1),
    **_apply_each("x", "sin cos sinh cosh tanh arctan arcsinh erf erfc expm1 exp2 sign signbit round floor ceil trunc"),
    **_apply_each("x", "elu selu celu gelu silu softplus softsign log_sigmoid hard_sigmoid hard_silu hard_tanh relu6"),
    **_apply_each("x", "leaky_relu glu soft_shrink hard_shrink squareplus normalize tril triu diff nan_to_num"),
    **_apply_each("x", "tan arcsin arccos arctanh log1p", lambda x: 0.9 * ops.tanh(x)),
    **_apply_each("x", "log log2 log10 sqrt rsqrt reciprocal arccosh", lambda x: 1.1 + ops.abs(x)),
    **_apply_each("x", "isnan isinf isfinite", lambda x: 1 / ops.round(x)),
    **_apply_each("matrix", "trace diagonal", axis1=1, axis2=2),
    **_apply_each_to_pair("x", "arctan2 logaddexp divide_no_nan isclose", lambda x: ops.round(ops.flip(x, 2))),
    **_apply_each_to_pair("x", "mod floor_divide", lambda x: 0.7),
    **_apply_each_to_pair("ids", "mod floor_divide power maximum logical_xor", lambda x: 2),
    "argmax_over_time": ("x", lambda x: ops.argmax(x, axis=1, keepdims=True)),
    "argmax_of_signed_zeros": ("x", lambda x: ops.argmax(x * ops.relu(x - 9), axis=-1)),
    "cumprod_over_time": ("x", lambda x: ops.cumprod(ops.round(4 * ops.tanh(x)) / 4, axis=1)),
    "cumprod_of_integers": ("ids", lambda x: ops.cumprod(x - 2, axis=1)),
    "slice_update": ("x", lambda x: ops.slice_update(x, [0, 1, 7], 2 * x[:, :2, :3])),
    "new_axes": ("ids", lambda x: (x > 0)[:, None, None, :]),
    "new_axes_with_slices": ("image", lambda x: x[None, :, 1:, None, ..., -1, None]),
    "reversed_slice": ("x", lambda x: x[:, ::-1, ::2]),
    "loop": ("x", loop_over_argmax),
    "cond": ("x", lambda x: ops.cond(ops.sum(x) > 0, lambda: ops.cumprod(x, axis=2), lambda: -x)),
    "causal_attention": ("x", lambda x: ops.dot_product_attention(*[split_heads(x)] * 3, is_causal=True)),
    "einsum": ("x", lambda x: ops.einsum("btd,bsd->bts", x, x)),
    "einsum_with_heads": ("x", lambda x: ops.einsum("bthd,bshd->bhts", split_heads(x), split_heads(x))),
    "einsum_outer": ("x", lambda x: ops.einsum("bti,btj->btij", x, x)),
    "einsum_sum": ("x", lambda x: ops.einsum("btd->db", x)[0]),
    "einsum_weighted_sum": ("x", lambda x: ops.einsum("bt,btd->bd", x[..., 0], x)),
    "roll": ("x", lambda x: ops.roll(x, 2, axis=1)),
    "repeat": ("x", lambda x: ops.repeat(x, 2, axis=1)),
    "tile": ("x", lambda x: ops.tile(x, (1, 2, 1))),
    "reflect_pad": ("x", lambda x: ops.pad(x, ((0, 0), (2, 1), (0, 0)), "reflect")),
    "symmetric_pad": ("x", lambda x: ops.pad(x, ((0, 0), (2, 1), (0, 0)), "symmetric")),
    "clip": ("x", lambda x: ops.clip(x, -0.5, 1)),
    "clip_integers": ("ids", lambda x: ops.clip(x, 1, 3)),
    "top_k": ("x", lambda x: ops.top_k(x, 3)[1]),
    "one_hot": ("ids", lambda x: ops.one_hot(x, 6)),
    "multi_hot": ("ids", lambda x: ops.multi_hot(x, 6)),
    "take_along_axis": ("x", lambda x: ops.take_along_axis(x, ops.argsort(x, axis=1), axis=1)),
    "eye": ("ids", lambda x: ops.eye(ops.shape(x)[1]) * ops.cast(x[:, None], "float32")),
    "broadcast_to": ("ids", lambda x: ops.broadcast_to(x[:, :1] > 2, ops.shape(x))),
    "scatter_update": ("x", lambda x: ops.scatter_update(x, [[0, 1]], x[0, :1])),
    "segment_sum": ("matrix", lambda x: ops.transpose(ops.segment_sum(ops.transpose(x), ops.arange(4) % 3, 3))),
    "extract_patches": ("image", lambda x: ops.image.extract_patches(x, 2)),
    "resize_nearest": ("image", lambda x: ops.image.resize(x, (5, 7), "nearest")),
    "rgb_to_grayscale": ("image", lambda x: ops.image.rgb_to_grayscale(x[..., :3])),
    "rfft": ("x", lambda x: ops.concatenate(ops.rfft(x), axis=-1)),
}

# By name: the input, and a function of its symbolic tensor.
LAYERS = {
    "MultiHeadAttention": ("x", lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)),
    "GroupQueryAttention": ("x", lambda x: layers.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True)),
    "MaskedGroupQueryAttention": (
        "ids",
        lambda x: layers.GroupQueryAttention(4, 4, 2)(*[layers.Embedding(6, 8, mask_zero=True)(x)] * 2),
    ),
    "ImageAttention": ("image", lambda x: layers.MultiHeadAttention(2, 4)(x, x)),
    "Attention": ("x", lambda x: layers.Attention(score_mode="concat")([x, x], use_causal_mask=True)),
    "EinsumDense": ("x", lambda x: layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de")(x)),
    "Dot": ("x", lambda x: layers.Dot(2, normalize=True)([x, x])),
    "TimeDistributed": ("x", lambda x: layers.TimeDistributed(layers.Dense(3))(x)),
    "RepeatVector": ("x", lambda x: layers.RepeatVector(3)(x[:, 0])),
    "Permute": ("x", lambda x: layers.Permute((2, 1))(x)),
    "Flatten": ("image", lambda x: layers.Flatten()(x)),
    "PReLU": ("x", lambda x: layers.PReLU("ones", shared_axes=[1])(x)),
    "ReLU": ("x", lambda x: layers.ReLU(1.5, 0.1, 0.2)(x)),
    "Mish": ("x", lambda x: layers.Activation("mish")(x)),
    "RMSNormalization": ("x", lambda x: layers.RMSNormalization()(x)),
    "UnitNormalization": ("x", lambda x: layers.UnitNormalization()(x)),
    "GroupNormalization": ("image", lambda x: layers.GroupNormalization(2)(x)),
    "Normalization": ("x", lambda x: layers.Normalization(mean=1.0, variance=2.0)(x)),
    "Discretization": ("x", lambda x: layers.Discretization([-1.0, 0.0, 0.5])(x)),
    "CategoryEncoding": ("ids", lambda x: layers.CategoryEncoding(6, "count")(x)),
    "DilatedConv1D": ("x", lambda x: layers.Conv1D(3, 3, padding="causal", dilation_rate=2)(x)),
    "SeparableConv1D": ("x", lambda x: layers.SeparableConv1D(3, 3, padding="same")(x)),
    "Conv1DTranspose": ("x", lambda x: layers.Conv1DTranspose(3, 3, 2, "same")(x)),
    "MaxPooling1D": ("x", lambda x: layers.MaxPooling1D(2, padding="same")(x)),
    "AveragePooling1D": ("x", lambda x: layers.AveragePooling1D(3, 2, "same")(x)),
    "UpSampling1D": ("x", lambda x: layers.UpSampling1D()(x)),
    "Cropping1D": ("x", lambda x: layers.Cropping1D()(layers.ZeroPadding1D(2)(x))),
    "StridedConv2D": ("image", lambda x: layers.Conv2D(3, 3, 2, "same")(x)),
    "GroupedConv2D": ("image", lambda x: layers.Conv2D(4, 3, groups=2)(x)),
    "DilatedConv2D": ("image", lambda x: layers.Conv2D(3, 3, padding="same", dilation_rate=2)(x)),
    "SeparableConv2D": ("image", lambda x: layers.SeparableConv2D(3, 3, 2, "same", depth_multiplier=2)(x)),
    "Conv2DTranspose": ("image", lambda x: layers.Conv2DTranspose(3, 3, 2, "same")(x)),
    "MaxPooling2D": ("image", lambda x: layers.MaxPooling2D(3, 2, "same")(x)),
    "AveragePooling2D": ("image", lambda x: layers.AveragePooling2D(2, padding="same")(x)),
    "UpSampling2D": ("image", lambda x: layers.UpSampling2D()(x)),
    "BilinearUpSampling2D": ("image", lambda x: layers.UpSampling2D(interpolation="bilinear")(x)),
    "Resizing": ("image", lambda x: layers.Resizing(5, 7)(layers.Rescaling(0.5, 1)(x))),
    "CenterCrop": ("image", lambda x: layers.CenterCrop(3, 3)(layers.Resizing(5, 7)(x))),
    "Augmentation": ("image", lambda x: layers.RandomRotation(0.1)(layers.RandomFlip()(layers.GaussianNoise(1)(x)))),
    "Conv3D": ("volume", lambda x: layers.Conv3D(2, 2, padding="same")(x)),
    "Conv3DTranspose": ("volume", lambda x: layers.Conv3DTranspose(2, 2, 2)(x)),
    "MaxPooling3D": ("volume", lambda x: layers.MaxPooling3D()(x)),
    "AveragePooling3D": ("volume", lambda x: layers.AveragePooling3D(3, 2, "same")(x)),
    "UpSampling3D": ("volume", lambda x: layers.UpSampling3D()(x)),
}


def build_model(names):
    """Returns a model that has one output for each of `names`, and only the inputs that those need."""
    keras.utils.set_random_seed(0)
    inputs = {}
    outputs = {}
    for name in names:
        input_name, function = LAYERS.get(name) or OPERATIONS[name]
        if input_name not in inputs:
            dtype = "int32" if input_name == "ids" else "float32"
            inputs[input_name] = keras.Input(INPUT_SHAPES[input_name], dtype=dtype, name=input_name)
        outputs[name] = (function if name in LAYERS else Apply(function))(inputs[input_name])
    return keras.Model(inputs, outputs)
