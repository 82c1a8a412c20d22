"""The fused attention kernels of torch and JAX. TensorFlow has none."""

import keras

from keras_align.types import Tensor

_WIDTH_ALIGNMENT = 8
_MAX_WIDTH = 128
_MIN_COMPUTE_CAPABILITY = 8.0


def has_fused_attention(queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, is_padded: bool) -> bool:
    """Returns whether a kernel that stores no (T, S) tensor accepts the arguments of `compute_fused_attention`."""
    width = queries.shape[-1]
    if keras.backend.backend() == "tensorflow" or (is_causal and queries.shape[2] != keys.shape[2]):
        return False
    if values.shape[-1] != width or width % _WIDTH_ALIGNMENT or width > _MAX_WIDTH:
        return False
    dtype = keras.backend.standardize_dtype(queries.dtype)
    if keras.backend.backend() == "torch":
        import torch

        if queries.is_cuda:
            return dtype != "float64" and torch.cuda.get_device_capability(queries.device)[0] >= _MIN_COMPUTE_CAPABILITY
        return queries.is_cpu and not is_padded
    import jax

    if dtype not in ("float16", "bfloat16") or jax.default_backend() != "gpu":
        return False
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY


def compute_fused_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    is_causal: bool,
    scale: float,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Computes `softmax(scale·QKᵀ)·V`.

    Args:
        queries: Shape (B, H, T, D).
        keys: Shape (B, H, S, D).
        values: Shape (B, H, S, D).
        is_causal: Whether query t attends only to keys up to t. The two lengths must then be equal.
        scale: The factor of the dot products.
        query_lengths: Shape (B,), int32 and positive. The outputs and gradients of later queries are undefined.
        key_lengths: Shape (B,), int32 and positive. Later keys are masked, and their gradients are undefined.

    Returns:
        The output (B, H, T, D).
    """
    if keras.backend.backend() == "torch":
        import torch

        # With other strides, torch falls back to a kernel that stores the weights.
        queries, keys, values = (x if x.stride(-1) == 1 else x.contiguous() for x in (queries, keys, values))
        key_mask = None
        if key_lengths is not None and not is_causal:
            key_mask = torch.arange(keys.shape[2], device=keys.device) < key_lengths.reshape(-1, 1, 1, 1)
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, key_mask, is_causal=is_causal, scale=scale
        )
    import jax

    output = jax.nn.dot_product_attention(
        *(x.swapaxes(1, 2) for x in (queries, keys, values)),
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        implementation="cudnn",
    )
    return output.swapaxes(1, 2)
