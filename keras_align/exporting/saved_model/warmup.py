"""The requests that TF Serving runs before it accepts traffic, so that no caller waits for graph optimization."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from keras_align.exporting.saved_model.session import EXTRA_ASSETS_DIRECTORY
from keras_align.types import Arrays


def write_warmup_requests(version_directory: Path, requests: Mapping[str, Arrays]) -> None:
    """Writes one `PredictionLog` record per signature.

    Args:
        version_directory: The directory that contains `saved_model.pb`.
        requests: The inputs for each signature name.
    """
    with tf.io.TFRecordWriter(str(version_directory / EXTRA_ASSETS_DIRECTORY / "tf_serving_warmup_requests")) as writer:
        for signature_name, inputs in requests.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature_name
            for name, array in inputs.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
            writer.write(log.SerializeToString())
