"""The client's requests, parsed with TF Serving's protocol buffers, and sent to the real server if it is installed."""

import base64
import io
import json
import re
import runpy
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image
from tensorflow_serving.apis import predict_pb2

from keras_align.exporting.saved_model.status import UNREADABLE
from keras_align.runtime.images import read_image
from support.served_models import EXPORTS_DIRECTORY, get_request_arrays, make_image_file, make_regions

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]
CLIENT_PATH = EXPORTS_DIRECTORY / "tf_serving/client.py"
CLIENT = runpy.run_path(str(CLIENT_PATH))
SENTENCES = ["a dog runs", 'naïve "cats"\n']
SERVER_START_TIMEOUT_SECONDS = 60


def test_rest_request_feeds_its_signature(text_export):
    endpoint = CLIENT["Endpoint"]("example.invalid:1", "model", "alignment", "text")
    request = CLIENT["build_rest_request"](endpoint, [sentence.encode() for sentence in SENTENCES])
    assert request.get_method() == "POST"
    assert request.selector == "/v1/models/model:predict"
    body = json.loads(request.data)
    inputs = {name: [base64.b64decode(row[name]["b64"]) for row in body["instances"]] for name in body["instances"][0]}
    outputs = text_export(body["signature_name"], **inputs)
    assert [text.decode() for text in outputs["translation"]] == text_export.model.translate(SENTENCES)


def test_grpc_request_feeds_its_signature_and_the_response_is_parsed_by_row(image_export):
    files = [make_image_file("JPEG"), b"\x00no image\x00"]
    endpoint = CLIENT["Endpoint"]("example.invalid:1", "model", "serving_default", "image_bytes")
    request = predict_pb2.PredictRequest.FromString(CLIENT["build_grpc_request"](endpoint, files).SerializeToString())
    inputs = get_request_arrays(request)
    assert inputs["image_bytes"].tolist() == files
    outputs = image_export(request.model_spec.signature_name, **inputs, **make_regions([1, 1]))
    response = predict_pb2.PredictResponse(outputs={name: tf.make_tensor_proto(x) for name, x in outputs.items()})
    valid_row, invalid_row = CLIENT["parse_grpc_response"](response)
    assert valid_row["caption"] == outputs["caption"][0]
    assert invalid_row == {"caption": b"", "score": 0, "status": UNREADABLE}


@pytest.mark.parametrize(
    ("image_format", "mode", "orientation"),
    [("JPEG", "RGB", 6), ("PNG", "RGBA", 3), ("PNG", "I;16", 8), ("TIFF", "CMYK", 1)],
)
def test_client_sends_an_upright_png(image_format, mode, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (tmp_path / "original").write_bytes(make_image_file(image_format, mode, exif=exif))
    encoded = CLIENT["encode_image"](tmp_path / "original")
    encoded_image = Image.open(io.BytesIO(encoded))
    assert encoded_image.format == "PNG"
    assert not encoded_image.getexif()
    (tmp_path / "encoded").write_bytes(encoded)
    np.testing.assert_array_equal(read_image(tmp_path / "encoded"), read_image(tmp_path / "original"))


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH")
def test_real_server_responds_over_rest_and_grpc(text_export, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as grpc_socket, socket.create_server(("127.0.0.1", 0)) as rest_socket:
        grpc_port = grpc_socket.getsockname()[1]
        rest_port = rest_socket.getsockname()[1]
    config_directory = text_export.path / "assets.extra"
    model_config = (config_directory / "models.config").read_text()
    (tmp_path / "models.config").write_text(model_config.replace("/models/model", str(text_export.path.parent)))
    compose_file = (config_directory / "compose.yaml").read_text().replace("=/config/", f"={tmp_path}/")
    flags = [f"--port={grpc_port}", f"--rest_api_port={rest_port}", *re.findall(r"- (--\S+)", compose_file)]
    with subprocess.Popen(["tensorflow_model_server", *flags]) as server:
        try:
            for options in ([f"--address=127.0.0.1:{rest_port}"], ["--grpc", f"--address=127.0.0.1:{grpc_port}"]):
                command = [sys.executable, CLIENT_PATH, *options, *SENTENCES]
                for _ in range(SERVER_START_TIMEOUT_SECONDS):
                    process = subprocess.run(command, capture_output=True, text=True)
                    if not process.returncode or server.poll() is not None:
                        break
                    time.sleep(1)
                translations = [json.loads(line)["translation"] for line in process.stdout.splitlines()]
                assert translations == text_export.model.translate(SENTENCES), process.stderr
        finally:
            server.terminate()
