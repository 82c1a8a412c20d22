"""TF Serving's request batching, as `bundle_factory_util.cc`, `batching_session.cc` and `batching_util.cc` do it."""

import re

import numpy as np

from support.served_models import assert_outputs_close


class BatchingError(Exception):
    """The server would fail every request in the batch."""


class SimulatedServer:
    """Serves an `ExportedVersion` with the flags of a compose file; by default, the version's own."""

    def __init__(self, version, compose_path=None):
        compose_path = compose_path or version.path / "assets.extra/compose.yaml"
        flags = dict(re.findall(r"^ +- --(\w+)=(\S+)", compose_path.read_text(), re.MULTILINE))
        parameters_path = version.path / "batching_params.pbtxt"
        self.version = version
        self.parameters = None
        if flags.get("enable_batching") != "true":
            return
        if flags.get("enable_per_model_batching_parameters") != "true":
            file_name = flags.get("batching_parameters_file", "").removeprefix("/config/")
            self.parameters = _parse_parameters((compose_path.parent / file_name).read_text() if file_name else "")
        elif parameters_path.exists():
            self.parameters = _parse_parameters(parameters_path.read_text())

    @property
    def is_batching(self):
        return self.parameters is not None

    def predict_concurrently(self, signature_name, requests):
        """Returns the response to each of `requests`, which arrive within one batch timeout."""
        if not self.is_batching:
            return [self.version(signature_name, **request) for request in requests]
        row_counts = [_count_rows(request) for request in requests]
        if max(row_counts) > int(self.parameters["max_batch_size"]):
            raise BatchingError("Task size is larger than maximum input batch size")
        pads_inputs = self.parameters["pad_variable_length_inputs"] == "true"
        return run_batched(self.version, signature_name, requests, pads_inputs)

    def assert_responses_unchanged(self, signature_name, requests):
        """Asserts that each response equals the unbatched one, and returns the responses."""
        responses = self.predict_concurrently(signature_name, requests)
        assert_responses_unchanged(self.version, signature_name, requests, responses)
        return responses


def run_batched(version, signature_name, requests, pads_inputs=True):
    """Merges `requests` into one batch, runs it, and splits its outputs."""
    row_counts = [_count_rows(request) for request in requests]
    batch = {name: _merge_tensors([request[name] for request in requests], pads_inputs) for name in requests[0]}
    outputs = version(signature_name, **batch)
    if any(np.shape(output)[:1] != (sum(row_counts),) for output in outputs.values()):
        raise BatchingError("An output's 0th dimension does not equal the sum of the inputs' 0th dimensions")
    ends = np.cumsum(row_counts)
    return [
        {name: x[end - count : end] for name, x in outputs.items()} for count, end in zip(row_counts, ends, strict=True)
    ]


def assert_responses_unchanged(version, signature_name, requests, responses):
    """Only generation's outputs, which come with their lengths, may gain trailing zeros or empty strings."""
    for request, response in zip(requests, responses, strict=True):
        expected = version(signature_name, **request)
        assert response.keys() == expected.keys()
        if "length" in expected or "lengths" in expected:
            expected = {
                name: _pad_array(x, response[name].shape, _get_padding_value(x)) for name, x in expected.items()
            }
        assert {name: np.shape(x) for name, x in response.items()} == {
            name: np.shape(x) for name, x in expected.items()
        }
        assert_outputs_close(response, expected)


def _get_padding_value(array):
    return b"" if array.dtype == object else 0


def _parse_parameters(text):
    defaults = {"max_batch_size": "1000", "pad_variable_length_inputs": "false"}
    return defaults | dict(re.findall(r"^(\w+)(?: \{ value)?: (\w+)", text, re.MULTILINE))


def _count_rows(request):
    leading_shapes = {array.shape[:1] for array in request.values()}
    if len(leading_shapes) > 1 or () in leading_shapes:
        raise BatchingError("Every input must have the same 0th dimension")
    return leading_shapes.pop()[0]


def _merge_tensors(tensors, pads_inputs):
    row_shape = tuple(np.max([tensor.shape for tensor in tensors], axis=0)[1:])
    padded_tensors = []
    for tensor in tensors:
        if tensor.shape[1:] != row_shape:
            if not pads_inputs:
                raise BatchingError("Tensors from different tasks have different shapes and padding is turned off")
            if not tensor.size:
                raise BatchingError("Got empty tensor in batch of non-empty tensors")
            tensor = _pad_array(tensor, (len(tensor), *row_shape), tensor.flat[0])
        padded_tensors.append(tensor)
    return np.concatenate(padded_tensors)


def _pad_array(array, shape, value):
    padded = np.full(shape, value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
