"""Requests translations or captions from TF Serving, over REST or gRPC, and prints one JSON object for each.

    python client.py "A dog runs on the beach."
    python client.py --images photo.jpg --grpc

REST requires only Python, `--images` requires pillow, and `--grpc` requires tensorflow-serving-api.
"""

import argparse
import base64
import io
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

ROWS_PER_REQUEST = 8
TIMEOUT_SECONDS = 60


class Endpoint(NamedTuple):
    """A signature with one string input, on a server."""

    address: str
    model_name: str
    signature_name: str
    input_name: str


def encode_image(path: str) -> bytes:
    """Returns the file's bytes if every export decodes them correctly, or else an upright PNG.

    The graph decodes few formats, and an export of format version 1 ignores EXIF orientation.
    """
    from PIL import ExifTags, Image, ImageOps

    with Image.open(path) as image:
        if image.format in ("JPEG", "PNG", "WEBP") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return Path(path).read_bytes()
        upright = ImageOps.exif_transpose(image)
        # Converting 16-bit grayscale would clip it to white, and PNG stores it unchanged.
        if not upright.mode.startswith("I;16"):
            upright = upright.convert("RGBA")
        file = io.BytesIO()
        upright.save(file, "PNG", compress_level=1)
        return file.getvalue()


def build_rest_request(endpoint: Endpoint, rows: list[bytes]) -> urllib.request.Request:
    instances = [{endpoint.input_name: {"b64": base64.b64encode(row).decode()}} for row in rows]
    body = json.dumps({"signature_name": endpoint.signature_name, "instances": instances}).encode()
    url = f"http://{endpoint.address}/v1/models/{endpoint.model_name}:predict"
    return urllib.request.Request(url, body, {"Content-Type": "application/json"})


def predict_over_rest(endpoint: Endpoint, rows: list[bytes]) -> list[dict[str, Any]]:
    try:
        with urllib.request.urlopen(build_rest_request(endpoint, rows), timeout=TIMEOUT_SECONDS) as response:
            return list(json.load(response)["predictions"])
    except urllib.error.HTTPError as error:
        raise OSError(error.read().decode(errors="replace")) from error


def build_grpc_request(endpoint: Endpoint, rows: list[bytes]) -> Any:
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2

    model_spec = {"name": endpoint.model_name, "signature_name": endpoint.signature_name}
    inputs = {endpoint.input_name: tf.make_tensor_proto(rows, tf.string)}
    return predict_pb2.PredictRequest(model_spec=model_spec, inputs=inputs)


def parse_grpc_response(response: Any) -> list[dict[str, Any]]:
    """Returns one dictionary of outputs per row, as the REST API does."""
    import tensorflow as tf

    columns = {name: tf.make_ndarray(tensor).tolist() for name, tensor in response.outputs.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def predict_over_grpc(endpoint: Endpoint, rows: list[bytes]) -> list[dict[str, Any]]:
    import grpc
    from tensorflow_serving.apis import prediction_service_pb2_grpc

    with grpc.insecure_channel(endpoint.address, [("grpc.max_receive_message_length", -1)]) as channel:
        service = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        try:
            return parse_grpc_response(service.Predict(build_grpc_request(endpoint, rows), TIMEOUT_SECONDS))
        except grpc.RpcError as error:
            raise OSError(error.details()) from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("items", nargs="+", help="texts to translate, or with --images, image files")
    parser.add_argument("--images", action="store_true", help="caption the image files")
    parser.add_argument("--grpc", action="store_true", help="use gRPC instead of REST")
    parser.add_argument("--address", help="host:port (default: localhost:8501, or localhost:8500 for gRPC)")
    parser.add_argument("--model", default="model", help="the model's name on the server (default: model)")
    parser.add_argument("--signature", choices=["serving_default", "alignment"], default="serving_default")
    arguments = parser.parse_args()

    predict_rows = predict_over_grpc if arguments.grpc else predict_over_rest
    encode_item = encode_image if arguments.images else str.encode
    default_address = "localhost:8500" if arguments.grpc else "localhost:8501"
    input_name = "image_bytes" if arguments.images else "text"
    endpoint = Endpoint(arguments.address or default_address, arguments.model, arguments.signature, input_name)
    try:
        for start in range(0, len(arguments.items), ROWS_PER_REQUEST):
            rows = [encode_item(item) for item in arguments.items[start : start + ROWS_PER_REQUEST]]
            for result in predict_rows(endpoint, rows):
                print(json.dumps(result, ensure_ascii=False, sort_keys=True, default=bytes.decode))
    except OSError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
