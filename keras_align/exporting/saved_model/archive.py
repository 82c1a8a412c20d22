"""Writes signatures and weights as a SavedModel, keeping every input's name as its key."""

import re
from collections.abc import Mapping
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_align.exporting.saved_model.graph_tokenizer import GraphTokenizer
from keras_align.exporting.saved_model.signatures import Signature
from keras_align.exporting.tensor_names import get_argument_names
from keras_align.types import Tensor

GRAPH_FILE_NAME = "saved_model.pb"


def write_archive(
    version_directory: Path, signatures: Mapping[str, Signature], model: keras.Model, tokenizer: GraphTokenizer | None
) -> None:
    """Writes the graph and the variables.

    Args:
        version_directory: The directory to create.
        signatures: The signatures by name.
        model: The model that the signatures call.
        tokenizer: The tokenizer that they call, if any.
    """
    archive = keras.export.ExportArchive()
    # Keras 3.15 stores a tracked layer's weights twice. Inside a module, the model is only searched for resources
    # such as lookup tables, and the archive takes the variables from the endpoints.
    resources = tf.Module()
    resources.model = model
    resources.tokenizer = tokenizer
    archive.track(resources)
    archive.add_variable_collection("variables", [weight.value for weight in model.weights])
    archive.add_variable_collection("trainable_variables", [weight.value for weight in model.trainable_weights])
    archive.add_variable_collection("non_trainable_variables", [weight.value for weight in model.non_trainable_weights])
    for name, signature in signatures.items():
        _add_endpoint(archive, name, signature)
    archive.write_out(str(version_directory), verbose=False)
    _restore_input_names(version_directory / GRAPH_FILE_NAME, signatures)


def _add_endpoint(archive: keras.export.ExportArchive, name: str, signature: Signature) -> None:
    def call_signature(*inputs: Tensor) -> dict[str, Tensor]:
        return signature.function(dict(zip(signature.input_specs, inputs, strict=True)))

    argument_names = get_argument_names(signature.input_specs)
    specs = [tf.TensorSpec(spec.shape, spec.dtype, argument_names[key]) for key, spec in signature.input_specs.items()]
    archive.add_endpoint(name, tf.function(call_signature, autograph=False), specs)


def _restore_input_names(graph_path: Path, signatures: Mapping[str, Signature]) -> None:
    """Replaces argument names with input names in the `SignatureDef`s and in the keywords of the Python functions.

    `tf.saved_model.save` has no option for a key that is not an argument name.
    """
    input_names = {
        signature_name: {argument: name for name, argument in get_argument_names(signature.input_specs).items()}
        for signature_name, signature in signatures.items()
    }
    if all(argument == name for names in input_names.values() for argument, name in names.items()):
        return
    saved_model = saved_model_pb2.SavedModel.FromString(graph_path.read_bytes())
    (meta_graph,) = saved_model.meta_graphs
    nodes = meta_graph.object_graph_def.nodes
    (signature_map,) = (nodes[child.node_id] for child in nodes[0].children if child.local_name == "signatures")
    for child in signature_map.children:
        names = input_names[child.local_name]
        inputs = meta_graph.signature_def[child.local_name].inputs
        serialized_inputs = {names[argument]: info.SerializeToString() for argument, info in inputs.items()}
        inputs.clear()
        for name, serialized_info in serialized_inputs.items():
            inputs[name].ParseFromString(serialized_info)
        keywords = nodes[child.node_id].bare_concrete_function.argument_keywords
        # Python matches keywords after replacing punctuation with "_". If that would merge two names, Python callers
        # keep using the argument names.
        if len({re.sub(r"\W", "_", name) for name in names.values()}) == len(names):
            keywords[:] = [names[argument] for argument in keywords]
    graph_path.write_bytes(saved_model.SerializeToString())
