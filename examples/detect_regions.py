"""Detects objects in images with DETR, and writes a file for the `--regions` option.

It requires PyTorch, so install it in a separate environment:

    python -m venv ~/detector && ~/detector/bin/pip install torch torchvision timm transformers
    ~/detector/bin/python examples/detect_regions.py photos/*.jpg --out regions.json
    keras-align caption RUN photos/*.jpg --regions regions.json

Use the same detector and settings for training and for captioning.
"""

import argparse
import json
import os
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForObjectDetection

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("images", nargs="+", type=Path, help="image files, or directories to search for them")
parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
parser.add_argument("--model", default="facebook/detr-resnet-50", help="a Hugging Face object detection model")
parser.add_argument("--threshold", type=float, default=0.3, help="minimum detection score (default: 0.3)")
parser.add_argument(
    "--min-boxes", "--fewest", type=int, default=5, help="boxes to keep per image regardless of score (default: 5)"
)
parser.add_argument("--max-boxes", "--most", type=int, default=20, help="maximum boxes per image (default: 20)")
arguments = parser.parse_args()

image_paths = []
for input_path in arguments.images:
    if input_path.is_dir():
        image_paths += sorted(path for path in input_path.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
    elif input_path.exists():
        image_paths.append(input_path)
    else:
        parser.error(f"{input_path} does not exist")
if not image_paths:
    parser.error("no images were found")
image_paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in image_paths))
# Image names are relative to the common parent directory, so that it can be moved.
root_directory = os.path.commonpath([path.parent for path in image_paths])

processor = AutoImageProcessor.from_pretrained(arguments.model)
detector = AutoModelForObjectDetection.from_pretrained(arguments.model, use_safetensors=True)
class_names = detector.config.id2label

detections = []
for image_path in image_paths:
    try:
        # keras-align also applies the EXIF orientation, so the boxes must be in the rotated image's coordinates.
        image = ImageOps.exif_transpose(Image.open(image_path)).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        parser.exit(1, f"{image_path} cannot be read: {error}\n")
    with torch.inference_mode():
        outputs = detector(**processor(images=image, return_tensors="pt"))
    (result,) = processor.post_process_object_detection(outputs, 0, target_sizes=[(image.height, image.width)])
    columns = [result[key].tolist() for key in ("scores", "labels", "boxes")]
    ranked_boxes = sorted(zip(*columns, strict=True), reverse=True)
    confident_count = sum(score >= arguments.threshold for score, _, _ in ranked_boxes)
    selected_boxes = ranked_boxes[: min(max(arguments.min_boxes, confident_count), arguments.max_boxes)]
    detections += [
        {
            "image_id": image_path.relative_to(root_directory).as_posix(),
            "category_id": label,
            "category_name": class_names[label],
            "bbox": [round(value, 1) for value in (x0, y0, x1 - x0, y1 - y0)],
            "score": round(score, 3),
        }
        for score, label, (x0, y0, x1, y1) in selected_boxes
    ]
    print(f"{image_path.name}: {', '.join(class_names[label] for _, label, _ in selected_boxes)}")

arguments.out.parent.mkdir(parents=True, exist_ok=True)
arguments.out.write_text(json.dumps(detections) + "\n")
