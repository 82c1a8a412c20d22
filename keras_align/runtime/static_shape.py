"""Running a search that was exported for one input shape on batches of any smaller length."""

from collections.abc import Mapping

import numpy as np

from .batching import pad_to_shape
from .errors import UserError
from .manifest import TensorInfo
from .types import Arrays, RunFunction


def run_padded(
    run: RunFunction, input_infos: Mapping[str, TensorInfo], padding_value: int, inputs: Mapping[str, np.ndarray]
) -> Arrays:
    """Pads and splits a batch to the shapes of a static-shape export, and runs it.

    Args:
        run: Runs the export on inputs of exactly its shapes.
        input_infos: The export's inputs.
        padding_value: Fills the axes after the first: the padding id for token ids, and otherwise 0.
        inputs: A batch with at least one row.

    Returns:
        The outputs, with one row per input row. Their other axes keep the export's sizes.
    """
    padded_inputs = {
        name: _pad_rows(name, inputs[name], info.shape, padding_value) for name, info in input_infos.items()
    }
    first_name, first_info = next(iter(input_infos.items()))
    assert first_info.shape is not None
    batch_size = first_info.shape[0]
    assert batch_size is not None
    row_count = len(inputs[first_name])
    batch_outputs = []
    for start in range(0, row_count, batch_size):
        # Copies of the last row are valid input, and finish at the same step as that row.
        row_indices = np.minimum(np.arange(start, start + batch_size), row_count - 1)
        batch_outputs.append(run({name: array[row_indices] for name, array in padded_inputs.items()}))
    return {name: np.concatenate([outputs[name] for outputs in batch_outputs])[:row_count] for name in batch_outputs[0]}


def _pad_rows(name: str, array: np.ndarray, shape: tuple[int | None, ...] | None, padding_value: int) -> np.ndarray:
    row_shape = tuple(filter(None, (shape or ())[1:]))
    if array.ndim != len(row_shape) + 1 or np.greater(array.shape[1:], row_shape).any():
        raise UserError(
            f"This static-shape export takes rows of `{name}` of shape at most {row_shape}. "
            f"Received: {name}.shape={array.shape}"
        )
    return pad_to_shape(array, (len(array), *row_shape), padding_value)
