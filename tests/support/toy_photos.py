"""Images of one colored square, with captions, boxes and masks, and a backbone that is small enough for tests."""

import itertools
import json

import keras
import numpy as np
from PIL import Image, ImageDraw

COLORS = ["red", "green", "blue"]
BACKGROUNDS = ["white", "black"]


def build_backbone(seed=0):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(6, 8, strides=8, activation="tanh")]
    return keras.Sequential([keras.Input((16, 16, 3)), *layers])


def write_photos(directory, copies=4):
    """Writes images/, captions.csv and instances.json, and returns each image's caption by path."""
    (directory / "images").mkdir()
    generator = np.random.default_rng(0)
    captions = {}
    images = []
    annotations = []
    for image_id, (_, color, background) in enumerate(itertools.product(range(copies), COLORS, BACKGROUNDS), start=1):
        x, y = generator.integers(4, 20, 2).tolist()
        image = Image.new("RGB", (64, 48), background)
        ImageDraw.Draw(image).rectangle((x, y, x + 24, y + 24), color)
        path = directory / "images" / f"photo {image_id}.png"
        image.save(path)
        captions[path] = f"a {color} square on {background}"
        images.append({"id": image_id, "file_name": path.name, "width": 64, "height": 48})
        polygon = [[x, y, x + 24, y, x + 24, y + 24, x, y + 24]]
        for bbox, segmentation in ([x, y, 24, 24], polygon), ([x + 2, y + 2, 12, 12], []):
            annotations.append({"image_id": image_id, "category_id": 1, "bbox": bbox, "segmentation": segmentation})
    instances = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "square"}]}
    (directory / "instances.json").write_text(json.dumps(instances))
    rows = "".join(f"{path.name},{caption}\n" for path, caption in captions.items())
    (directory / "captions.csv").write_text(f"image,caption\n{rows}")
    return captions
