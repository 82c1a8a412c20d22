"""The names of an exported model's inputs and outputs."""

import itertools
import keyword
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import keras

from keras_align.types import Nest


def get_input_names(inputs: Nest) -> list[str]:
    """Names each input as the model is called: by its key in a flat dictionary, or else by its `Input`'s name."""
    is_flat_dictionary = isinstance(inputs, Mapping) and not any(keras.tree.is_nested(x) for x in inputs.values())
    keys_by_id = {id(x): str(key) for key, x in inputs.items()} if is_flat_dictionary else {}
    return make_unique([keys_by_id.get(id(x), x.name) for x in keras.tree.flatten(inputs)], reserved_names=())


def name_outputs(model: keras.Model, outputs: Nest, input_names: Collection[str]) -> dict[str, Nest]:
    """Names each output by its dictionary keys, joined with "_", or else by its layer or as "output".

    Args:
        model: The model.
        outputs: The result of calling it.
        input_names: The names that an output may not take, because ONNX has one namespace for both.

    Returns:
        The output tensors by name, in the order of the structure.
    """
    tensors = keras.tree.flatten(outputs)
    default_name = model.layers[-1].name if isinstance(model, keras.Sequential) else "output"
    layer_names = getattr(model, "output_names", None) or [default_name] * len(tensors)
    # Keras flattens dictionaries in the order of their sorted keys, and `output_names` follows that order.
    indices = keras.tree.pack_sequence_as(outputs, list(range(len(tensors))))
    key_paths = {index: path for path, index in _list_key_paths(indices, ())}
    names = ["_".join(path) or layer_names[index] for index, path in key_paths.items()]
    return dict(zip(make_unique(names, input_names), (tensors[index] for index in key_paths), strict=True))


def get_argument_names(input_names: Iterable[str]) -> dict[str, str]:
    """Maps input names to the names that `tf.function` accepts: ASCII identifiers that differ in more than case.

    Args:
        input_names: All of one signature's input names.

    Returns:
        The argument name for each input name. A name that is already acceptable is unchanged.
    """
    argument_names: dict[str, str] = {}
    for name in sorted(input_names, key=lambda name: (not name.isidentifier(), name)):
        argument_name = re.sub("[^A-Za-z0-9]", "_", name)
        if not argument_name[:1].isalpha() or keyword.iskeyword(argument_name) or argument_name == "self":
            argument_name = f"arg_{argument_name}"
        while argument_name.lower() in map(str.lower, argument_names.values()):
            argument_name += "_"
        argument_names[name] = argument_name
    return argument_names


def make_unique(names: Sequence[str], reserved_names: Collection[str]) -> list[str]:
    """Appends the first free suffix, `_1`, `_2`, ..., to each name that is reserved or occurs earlier."""
    unique_names: list[str] = []
    for name in names:
        if name in unique_names or name in reserved_names:
            used_names = {*unique_names, *names, *reserved_names}
            name = next(f"{name}_{number}" for number in itertools.count(1) if f"{name}_{number}" not in used_names)
        unique_names.append(name)
    return unique_names


def _list_key_paths(structure: Nest, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yields each leaf with its path. The path starts at the outermost dictionary, so it is empty outside one."""
    if isinstance(structure, Mapping):
        for key, value in structure.items():
            yield from _list_key_paths(value, (*path, str(key)))
    elif keras.tree.is_nested(structure):
        for index, value in enumerate(structure):
            yield from _list_key_paths(value, (*path, str(index)) if path else ())
    else:
        yield path, structure
