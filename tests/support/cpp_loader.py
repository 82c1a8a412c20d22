"""Compiles run_saved_model.cc against the TensorFlow of a Python environment, and sends requests to it."""

import io
import struct
import subprocess
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.protobuf import saved_model_pb2


def read_meta_graph(version_directory):
    saved_model = saved_model_pb2.SavedModel.FromString((version_directory / "saved_model.pb").read_bytes())
    (meta_graph,) = saved_model.meta_graphs
    return meta_graph


def list_nodes(graph_def):
    """Returns the nodes of the graph and of every function in its library."""
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


class CppLoader:
    """Runs SavedModels in a process without Python, with the TensorFlow that is installed for `python_executable`."""

    def __init__(self, python_executable, build_directory):
        script = "import sysconfig; print(sysconfig.get_path('platlib'))"
        site_packages = Path(subprocess.check_output([python_executable, "-c", script], text=True).strip()).absolute()
        tensorflow_directory = site_packages / "tensorflow"
        self.sentencepiece_library = site_packages / "tensorflow_text/python/ops/_sentencepiece_tokenizer.so"
        self.executable = build_directory / "run_saved_model"
        source_path = Path(__file__).with_name("run_saved_model.cc")
        compiler_flags = ["-std=c++17", f"-I{tensorflow_directory}/include"]
        linker_flags = [f"-L{tensorflow_directory}", f"-Wl,-rpath,{tensorflow_directory}"]
        libraries = ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
        subprocess.run(
            ["g++", *compiler_flags, source_path, "-o", self.executable, *linker_flags, *libraries], check=True
        )

    def run_requests(self, version_directory, requests, with_sentencepiece=True):
        """Runs `requests`, each (signature name, inputs). Returns the linked operations' names and the responses."""
        signature_defs = read_meta_graph(version_directory).signature_def
        message = b"".join(_encode_request(signature_defs[name], inputs) for name, inputs in requests)
        command = [self.executable, version_directory]
        if with_sentencepiece:
            command.append(self.sentencepiece_library)
        process = subprocess.run(command, input=message, capture_output=True)
        if process.returncode:
            raise RuntimeError(process.stderr.decode(errors="replace")[-2000:])
        stream = io.BytesIO(process.stdout)
        operation_names = {operation.name for operation in op_def_pb2.OpList.FromString(_read_string(stream)).op}
        responses = [
            {key: _read_tensor(stream) for key in sorted(signature_defs[name].outputs)} for name, _ in requests
        ]
        return operation_names, responses


def _encode_request(signature_def, inputs):
    feeds = [_encode_tensor_name(signature_def.inputs[key]) + _encode_tensor(array) for key, array in inputs.items()]
    fetches = [_encode_tensor_name(signature_def.outputs[key]) for key in sorted(signature_def.outputs)]
    return b"".join([_encode_integers(len(feeds)), *feeds, _encode_integers(len(fetches)), *fetches])


def _encode_integers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _encode_string(data):
    return _encode_integers(len(data)) + data


def _encode_tensor_name(tensor_info):
    node_name, output_index = tensor_info.name.split(":")
    return _encode_string(node_name.encode()) + _encode_integers(int(output_index))


def _encode_tensor(array):
    header = _encode_integers(tf.as_dtype(array.dtype).as_datatype_enum, array.ndim, *array.shape)
    return header + b"".join(map(_encode_string, array.flat if array.dtype == object else [array.tobytes()]))


def _read_integer(stream):
    return struct.unpack("q", stream.read(8))[0]


def _read_string(stream):
    return stream.read(_read_integer(stream))


def _read_tensor(stream):
    dtype = tf.as_dtype(_read_integer(stream))
    shape = [_read_integer(stream) for _ in range(_read_integer(stream))]
    if dtype == tf.string:
        return np.array([_read_string(stream) for _ in np.ndindex(*shape)], object).reshape(shape)
    return np.frombuffer(_read_string(stream), dtype.as_numpy_dtype).reshape(shape)
