"""Small untrained models of each kind that is served, their inputs, and a wrapper for their SavedModels."""

import functools
import io
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import prediction_log_pb2

import keras_align as ka
from keras_align.models.captioners.backbone import with_backbone
from keras_align.runtime.images import read_image, resize_to_pixels
from keras_align.runtime.source_spec import SourceKind, SourceSpec

EXPORTS_DIRECTORY = Path(__file__).parents[2] / "exports"
IMAGE_SIDE = 16
SEARCH_OPTIONS = ka.SearchOptions(beam_size=2, max_length=6)


@functools.cache
def get_tokenizer():
    return ka.Tokenizer.learn(["a dog runs", "two cats sleep on a mat"], 300)


@functools.cache
def get_translator(split_sentences=False):
    """Returns a Transformer with dropout, which an export must disable."""
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", get_tokenizer(), width=8, num_layers=1, num_heads=2, dropout=0.3)
    source_spec = SourceSpec(SourceKind.TOKENS, split_sentences=split_sentences)
    return model.with_changes(search=SEARCH_OPTIONS, source_spec=source_spec)


@functools.cache
def get_captioner(with_image=True, with_regions=True):
    """Returns a captioner that attends over a grid of the image and over `region_count` boxes."""
    keras.utils.set_random_seed(0)
    inputs = []
    memories = []
    masks = []
    if with_image:
        image = keras.Input((IMAGE_SIDE, IMAGE_SIDE, 3), dtype="uint8", name="image")
        grid = keras.layers.Conv2D(8, 8, strides=8)(keras.ops.cast(image, "float32") / 255)
        grid = keras.layers.Reshape((-1, 8))(grid)
        inputs.append(image)
        memories.append(grid)
        masks.append(keras.ops.ones_like(grid[:, :, 0], "bool"))
    if with_regions:
        boxes = keras.Input((None, 4), name="boxes")
        region_count = keras.Input((), dtype="int32", name="region_count")
        region_numbers = keras.ops.cumsum(keras.ops.ones_like(boxes[:, :, 0], "int32"), 1)
        inputs += [boxes, region_count]
        memories.append(keras.layers.Dense(8)(boxes / 100))
        masks.append(region_numbers <= keras.ops.expand_dims(region_count, 1))
    encoder = keras.Model(inputs, [keras.ops.concatenate(memories, 1), keras.ops.concatenate(masks, 1)])
    embedding = ka.layers.TokenEmbedding(get_tokenizer().vocabulary_size, 8)
    decoder = ka.layers.TransformerDecoder(embedding, [ka.layers.TransformerDecoderBlock(2, 8)], None)
    return ka.Seq2Seq(encoder, decoder, tokenizer=get_tokenizer(), search=SEARCH_OPTIONS)


def build_gcn_captioner():
    """Returns GCN-LSTM as training saves it, with its backbone."""
    keras.utils.set_random_seed(0)
    image = keras.Input((IMAGE_SIDE, IMAGE_SIDE, 3), dtype="uint8")
    backbone = keras.Model(image, keras.layers.Conv2D(6, 4, strides=4)(keras.layers.Rescaling(1 / 255)(image)))
    model = ka.models.build("gcn-lstm", get_tokenizer(), width=8, grid=(4, 4, 6), class_names=("a", "b"))
    return with_backbone(model, backbone).with_changes(search=SEARCH_OPTIONS)


def make_image_file(image_format="PNG", mode="RGB", size=(40, 30), **save_options):
    """Returns the bytes of an image file of random pixels."""
    width, height = size
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 4), np.uint8))
    if "A" not in mode:
        image = image.convert("RGB")
    file = io.BytesIO()
    image.convert(mode).save(file, image_format, **save_options)
    return file.getvalue()


def decode_with_pillow(file, directory):
    """Returns the pixels that the runner passes to the model."""
    (directory / "image").write_bytes(file)
    return resize_to_pixels(read_image(directory / "image"), IMAGE_SIDE)


def make_regions(counts):
    boxes = np.random.default_rng(0).uniform(0, 100, (len(counts), max(counts), 4)).astype("float32")
    return {"boxes": boxes, "region_count": np.array(counts, np.int32)}


def make_text_request(*texts):
    return {"text": np.array([text.encode() if isinstance(text, str) else text for text in texts], object)}


def make_ids_request(ids, length=None):
    return {"source": np.array([ids], np.int32), "source_length": np.int32([len(ids) if length is None else length])}


class ExportedVersion:
    """Exports `model` as a SavedModel, and calls it as the server does: by signature, with named arrays."""

    def __init__(self, model, output_directory, **export_options):
        self.model = model
        self.path = ka.export(model, output_directory, ["saved_model"], **export_options)["saved_model"]

    @functools.cached_property
    def saved_model(self):
        return tf.saved_model.load(str(self.path))

    def __call__(self, signature_name="serving_default", /, **inputs):
        tensors = {name: tf.constant(array) for name, array in inputs.items()}
        return {name: x.numpy() for name, x in self.saved_model.signatures[signature_name](**tensors).items()}

    def read_warmup_requests(self):
        """Returns the inputs of the warm-up request of each signature."""
        records = tf.data.TFRecordDataset(str(self.path / "assets.extra/tf_serving_warmup_requests"))
        requests = [prediction_log_pb2.PredictionLog.FromString(x.numpy()).predict_log.request for x in records]
        return {request.model_spec.signature_name: get_request_arrays(request) for request in requests}


def get_request_arrays(request):
    return {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}


def assert_outputs_close(actual, expected):
    for name, expected_values in expected.items():
        if np.asarray(expected_values).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected_values, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], expected_values, err_msg=name)
