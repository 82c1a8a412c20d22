"""Names the dynamic axes of an export's inputs and outputs. Two axes share a name only if their sizes are equal."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_align.exporting.functions import ForwardFunction, ReferenceBatch
from keras_align.exporting.samples import Axis
from keras_align.exporting.tensor_names import get_argument_names, make_unique

_BATCH_NAME = "batch"
_TARGET_AXIS = ("ids", 2)
_SPATIAL_NAMES = {1: "height", 2: "width"}


def name_dynamic_axes(
    function: ForwardFunction, batches: Sequence[ReferenceBatch], axis_groups: Sequence[Sequence[Axis]]
) -> dict[Axis, str]:
    """Infers which axes are equal from the runs of the Keras model.

    Args:
        function: The exported function.
        batches: Its inputs and outputs, at several shapes.
        axis_groups: The input axes, other than batch axes, that the model accepts only if they change together.

    Returns:
        The name of each dynamic axis, by the name of its tensor and its index.
    """
    specs = {**function.input_specs, **function.output_specs}
    arrays = [{**batch.inputs, **batch.outputs} for batch in batches]
    sizes = {axis: tuple(x[axis[0]].shape[axis[1]] for x in arrays) for axis in _list_dynamic_axes(specs)}
    group_indices = {axis: index for index, group in enumerate(axis_groups) for axis in group}
    names: dict[Axis, str] = {}

    def find_equal_names(axis: Axis) -> set[str]:
        equal_axes = [other for other in names if sizes[other] == sizes[axis]]
        if axis[0] in function.input_specs:
            return {names[other] for other in equal_axes if group_indices.get(other) == group_indices.get(axis)}
        if function.source_spec is not None and axis[1] == _TARGET_AXIS[1]:
            # The length of a search's results depends on the data, even if it always equaled the source's.
            return {names[other] for other in equal_axes if other == _TARGET_AXIS}
        has_varied = len(set(sizes[axis])) > 1
        return {names[other] for other in equal_axes if has_varied and other != _TARGET_AXIS}

    for axis in sorted(sizes, key=lambda axis: (axis[0] not in function.input_specs, axis != _TARGET_AXIS)):
        equal_names = find_equal_names(axis)
        if len(equal_names) == 1:
            (names[axis],) = equal_names
        else:
            (names[axis],) = make_unique([_propose_name(function, specs, axis, not names)], names.values())
    return names


def _list_dynamic_axes(specs: Mapping[str, tf.TensorSpec]) -> list[Axis]:
    shapes = {name: spec.shape for name, spec in specs.items() if spec.shape.rank}
    return [(name, index) for name, shape in shapes.items() for index, size in enumerate(shape) if size is None]


def _propose_name(function: ForwardFunction, specs: Mapping[str, tf.TensorSpec], axis: Axis, is_first: bool) -> str:
    name, index = axis
    if is_first and index == 0:
        return _BATCH_NAME
    if function.source_spec is not None and axis == _TARGET_AXIS:
        return "target_length"
    if function.takes_token_source and name in function.input_specs and index == 1:
        return "source_length"
    identifier = get_argument_names([name])[name]
    shape = specs[name].shape
    if shape.rank == 4 and shape[3] is not None and shape[1] is None and index in _SPATIAL_NAMES:
        return f"{identifier}_{_SPATIAL_NAMES[index]}"
    return f"{identifier}_length" if index == 1 else f"{identifier}_axis_{index}"
