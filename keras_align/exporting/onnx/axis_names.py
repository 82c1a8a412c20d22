"""Writes the shapes of an ONNX model's inputs and outputs."""

from collections.abc import Mapping

import onnx_ir as ir

from keras_align.exporting.functions import ForwardFunction
from keras_align.exporting.samples import Axis


def set_axis_names(graph: ir.Graph, function: ForwardFunction, axis_names: Mapping[Axis, str]) -> None:
    """Replaces tf2onnx's generated name of each axis with its size if that is static, and else with its name."""
    specs = {**function.input_specs, **function.output_specs}
    for value in (*graph.inputs, *graph.outputs):
        assert value.name is not None
        shape = specs[value.name].shape
        if shape.rank is None:
            continue
        converted_sizes = [None] * shape.rank if value.shape is None else list(value.shape)
        sizes: list[int | str | None] = []
        for index, (traced_size, converted_size) in enumerate(zip(shape, converted_sizes, strict=True)):
            size = converted_size if isinstance(converted_size, int) and converted_size >= 0 else traced_size
            sizes.append(axis_names.get((value.name, index)) if size is None else size)
        value.shape = ir.Shape(sizes)
