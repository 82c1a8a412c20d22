"""Reading a checkpoint's safetensors files, and assigning their arrays to layers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors

from keras_align import layers
from keras_align.errors import UserError

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_MAX_LISTED_NAMES = 5


class CheckpointWeights:
    """The named arrays of a checkpoint. It reads one at a time, and tracks which have been used.

    Args:
        paths: The safetensors file, or its shards.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is not a complete safetensors file: {error}") from error
            for name in file.keys():  # noqa: SIM118, since the file is not iterable
                if name in self._files:
                    raise UserError(f"The weight {name} is in more than one shard, including {path}.")
                self._files[name] = file
        self._unused_names = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of the weight `name`."""
        if name not in self:
            raise UserError(f"The checkpoint lacks the weight {name}, which its config.json implies.")
        return tuple(self._files[name].get_slice(name).get_shape())

    def read(self, name: str, shape: Sequence[int]) -> np.ndarray:
        """Returns the weight `name` in float32. It must have `shape` and finite values."""
        if self.get_shape(name) != tuple(shape):
            raise UserError(
                f"The weight {name} must have the shape {tuple(shape)}, which config.json implies. "
                f"Received: shape={self.get_shape(name)}"
            )
        dtype = self._files[name].get_slice(name).get_dtype()
        if dtype not in _FLOAT_DTYPES:
            raise UserError(
                f"The dtype of the weight {name} must be one of {', '.join(_FLOAT_DTYPES)}. Received: {dtype}"
            )
        array: np.ndarray = self._files[name].get_tensor(name).astype("float32", copy=False)
        if not np.isfinite(array).all():
            raise UserError(f"The weight {name} holds NaN or infinite values.")
        self.discard(name)
        return array

    def read_tied(self, names: Sequence[str], shape: Sequence[int]) -> np.ndarray:
        """Returns the first of `names` that the checkpoint has. Of weights that are tied, it may store only one."""
        stored_names = [name for name in names if name in self]
        if not stored_names:
            raise UserError(f"The checkpoint lacks the weight {' or '.join(dict.fromkeys(names))}.")
        return self.read(stored_names[0], shape)

    def discard(self, name: str) -> None:
        """Marks the weight `name`, if there is one, as used."""
        self._unused_names.discard(name)

    def require_all_used(self) -> None:
        """Raises `UserError` if a weight was neither read nor discarded."""
        if self._unused_names:
            names = sorted(self._unused_names)
            raise UserError(
                f"The checkpoint has {len(names)} weight(s) that the architecture in its config.json does not use: "
                f"{', '.join(names[:_MAX_LISTED_NAMES])}{', ...' if len(names) > _MAX_LISTED_NAMES else ''}"
            )

    def assign_dense(self, dense: keras.layers.Dense, *module_names: str, head_count: int = 1) -> None:
        """Assigns PyTorch `Linear` modules to `dense`. Several are fused, as [head 1: q k v][head 2: q k v]..."""
        input_width, units = dense.kernel.shape
        module_units = units // len(module_names)

        def fuse(arrays: list[np.ndarray]) -> np.ndarray:
            head_arrays = [array.reshape(head_count, module_units // head_count, -1) for array in arrays]
            return np.concatenate(head_arrays, axis=1).reshape(units, -1)

        kernels = [self.read(f"{name}.weight", (module_units, input_width)) for name in module_names]
        dense.kernel.assign(np.ascontiguousarray(fuse(kernels).T))
        if dense.use_bias:
            biases = [self.read(f"{name}.bias", (module_units,)) for name in module_names]
            dense.bias.assign(fuse(biases).ravel())

    def assign_attention(self, attention: layers.MultiHeadAttention, module_names: Sequence[str]) -> None:
        """Assigns the query, key, value and output projections `module_names`, in that order, to `attention`."""
        query, key, value, output = module_names
        if attention.has_fused_projection:
            self.assign_dense(attention.query_key_value, query, key, value, head_count=attention.num_heads)
        else:
            self.assign_dense(attention.query, query)
            self.assign_dense(attention.key_value, key, value, head_count=attention.num_heads)
        self.assign_dense(attention.combine, output)

    def assign_norm(self, norm: layers.LayerNorm | layers.RMSNorm, module_name: str) -> None:
        """Assigns the normalization module `module_name` to `norm`."""
        norm.gamma.assign(self.read(f"{module_name}.weight", norm.gamma.shape))
        if norm.subtracts_mean:
            norm.beta.assign(self.read(f"{module_name}.bias", norm.beta.shape))
