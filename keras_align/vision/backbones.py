"""Wrapping any image model as a frozen function from uint8 pixels to a feature grid."""

import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from keras_align.arguments import require_range
from keras_align.errors import UserError
from keras_align.models.saving import load_model
from keras_align.types import FilePath

DEFAULT_BACKBONE = "hf://timm/resnet18.a1_in1k"
DEFAULT_IMAGE_SIDE = 224
MAX_IMAGE_SIDE = 2048
_PREPROCESSOR_CONFIG_NAME = "preprocessor_config.json"

Preprocess = Callable[[np.ndarray], np.ndarray]


class _PretrainedModel(NamedTuple):
    model: keras.Model
    preprocess: Preprocess | None = None  # maps pixels from 0 to 255 to the model's input
    image_side: int | None = None  # that the model was trained with


def load_backbone(source: FilePath | keras.Model = DEFAULT_BACKBONE, image_side: int | None = None) -> keras.Model:
    """Loads an image model and prepends its preprocessing.

    Args:
        source: A KerasHub preset or a local directory that holds one, which need the `vision` extra; a name from
            `keras.applications`, such as "ResNet50"; or a Keras model or `.keras` file that takes pixels from 0 to 255.
        image_side: Height and width of the input. Defaults to the model's, or else to 224.

    Returns:
        A frozen model from uint8 images (B, image_side, image_side, 3) to features (B, rows, columns, C).
    """
    if image_side is not None:
        require_range("image_side", image_side, minimum=1, maximum=MAX_IMAGE_SIDE)
    if isinstance(source, keras.Model):
        pretrained = _PretrainedModel(source)
    elif Path(source).suffix == ".keras":
        pretrained = _PretrainedModel(load_model(Path(source)))
    else:
        pretrained = _load_application(str(source), image_side) or _load_preset(str(source), image_side)
    model = pretrained.model
    model_shape = model.inputs[0].shape[1:] if getattr(model, "inputs", None) else (None, None, 3)
    image_side = image_side or model_shape[0] or pretrained.image_side or DEFAULT_IMAGE_SIDE
    image_shape = (image_side, image_side, 3)
    if len(model_shape) != 3 or any(size not in (None, image_shape[axis]) for axis, size in enumerate(model_shape)):
        raise UserError(f"A backbone gets images of shape {image_shape}, but '{model.name}' takes {model_shape}.")

    image = keras.Input(image_shape, dtype="uint8", name="image")
    pixels = keras.layers.Rescaling(1.0)(image)
    if pretrained.preprocess is not None:
        pixels = _create_preprocessing_layer(pretrained.preprocess)(pixels)
    grid = _reshape_to_grid(model(pixels, training=False))
    if grid.dtype != "float32":
        grid = keras.layers.Rescaling(1.0, dtype="float32")(grid)
    backbone = keras.Model(image, grid, name="backbone")
    backbone.trainable = False
    return backbone


def _load_application(name: str, image_side: int | None) -> _PretrainedModel | None:
    """Returns `None` if `keras.applications` has no model with this name, in any letter case."""
    class_names = {member.lower(): member for member in dir(keras.applications) if member[0].isupper()}
    class_name = class_names.get(name.lower())
    if class_name is None:
        return None
    # MobileNetV3 is in no submodule, and includes its preprocessing.
    modules = (module for _, module in inspect.getmembers(keras.applications, inspect.ismodule))
    preprocess = next((module.preprocess_input for module in modules if hasattr(module, class_name)), None)
    image_side = image_side or DEFAULT_IMAGE_SIDE
    try:
        model = getattr(keras.applications, class_name)(include_top=False, input_shape=(image_side, image_side, 3))
    except Exception as error:  # Keras reports a failed download as a plain Exception
        raise UserError(f"Cannot load the backbone {class_name}: {error}") from error
    return _PretrainedModel(model, preprocess)


def _load_preset(preset: str, image_side: int | None) -> _PretrainedModel:
    try:
        import keras_hub
    except ImportError as error:
        raise ImportError(
            f"The backbone {preset} is not in keras.applications, and KerasHub presets need the vision extra: "
            f'pip install ".[vision]" ({error})'
        ) from error
    try:
        converter = keras_hub.layers.ImageConverter.from_preset(preset)
        options = {}
        if converter is None:
            scale, offset, preset_side = _read_transformers_preprocessing(preset)
            options["image_shape"] = (image_side or preset_side, image_side or preset_side, 3)
        else:
            scale = converter.scale
            offset = converter.offset
            preset_side = (converter.image_size or [None])[0]
        model = keras_hub.models.Backbone.from_preset(preset, **options)
    except Exception as error:  # the hub clients' exceptions have no narrower common base
        raise UserError(f"Cannot load the backbone {preset}: {error}") from error

    def preprocess(pixels: np.ndarray) -> np.ndarray:
        return pixels * np.asarray(scale or 1.0) + np.asarray(offset or 0.0)

    # As a plain functional model, a backbone made of stock layers loads without KerasHub.
    return _PretrainedModel(keras.Model(model.inputs[0], model.output), preprocess, preset_side)


def _read_transformers_preprocessing(preset: str) -> tuple[list[float], list[float], int]:
    """Returns the scale, offset and image side of a Transformers checkpoint. KerasHub converts only its weights."""
    from huggingface_hub import hf_hub_download

    if Path(preset).is_dir():
        config_path = Path(preset, _PREPROCESSOR_CONFIG_NAME)
    else:
        config_path = Path(hf_hub_download(preset.removeprefix("hf://"), _PREPROCESSOR_CONFIG_NAME))
    config = json.loads(config_path.read_bytes())
    mean = np.array(config["image_mean"])
    std = np.array(config["image_std"])
    image_side = max(keras.tree.flatten(config.get("crop_size", config["size"])))
    return (1 / (255 * std)).tolist(), (-mean / std).tolist(), image_side


def _create_preprocessing_layer(preprocess: Preprocess) -> keras.Layer:
    """Returns `preprocess` as a 1×1 convolution. It is an affine map of the colors, so four pixels determine it."""
    probe_pixels = 255 * np.vstack([np.zeros(3), np.eye(3)]).astype(np.float32)
    black, *primaries = np.asarray(preprocess(probe_pixels[None, None]))[0, 0]
    layer = keras.layers.Conv2D(3, 1, name="preprocess")
    layer.build((None, None, None, 3))
    layer.set_weights([((primaries - black) / 255)[None, None], black])
    return layer


def _reshape_to_grid(features: keras.KerasTensor) -> keras.KerasTensor:
    if not isinstance(features, keras.KerasTensor) or not 2 <= len(features.shape) <= 4:
        raise UserError(f"A backbone must return one grid, sequence or vector of features. Received: {features}")
    if len(features.shape) == 4:
        return features
    grid_side = 1
    if len(features.shape) == 3:  # a vision Transformer's class tokens precede its patches
        grid_side = math.isqrt(features.shape[1])
        features = keras.layers.Cropping1D((features.shape[1] - grid_side**2, 0))(features)
    return keras.layers.Reshape((grid_side, grid_side, features.shape[-1]))(features)
