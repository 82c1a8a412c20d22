"""Builders of the records and lines in regions files."""

import base64

import numpy as np


def build_record(image_id=139, bbox=(1, 2, 3, 4), category_id=1, **fields):
    """Returns a COCO annotation or detection."""
    return {"image_id": image_id, "bbox": list(bbox), "category_id": category_id, **fields}


def encode_array(values, dtype="<f4"):
    return base64.b64encode(np.array(values, dtype).tobytes()).decode()


def build_feature_line(image_id=139, boxes=((0, 0, 2, 2), (1, 2, 9, 7)), features=((1, 2, 3), (4, 5, 6))):
    """Returns the line of a bottom-up-attention file for a 12×8 image."""
    return f"{image_id}\t12\t8\t{len(boxes)}\t{encode_array(boxes)}\t{encode_array(features)}\n"
