"""Annotated relations between regions, in the layout of Visual Relationship Detection (Lu et al., 2016)."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_align.data.json_files import read_json
from keras_align.data.regions.region_file import MAX_COORDINATE, MAX_REGIONS
from keras_align.errors import UserError
from keras_align.types import FilePath

# A name that is not a class maps to the first name in its group that is.
_SYNONYM_GROUPS = (
    ("person", "man", "woman", "boy", "girl", "child", "people"),
    ("bike", "bicycle"),
    ("motorbike", "motorcycle"),
    ("plane", "airplane", "aeroplane"),
    ("hydrant", "fire hydrant"),
    ("bag", "handbag", "backpack"),
    ("suitcase", "luggage"),
    ("ball", "sports ball"),
    ("cup", "wine glass", "mug"),
    ("sofa", "couch"),
    ("plant", "potted plant", "pottedplant"),
    ("table", "dining table", "diningtable"),
    ("monitor", "tv", "television", "tvmonitor"),
    ("phone", "cell phone"),
    ("bear", "teddy bear"),
    ("oven", "microwave"),
    ("refrigerator", "fridge"),
)


class AnnotatedObject(NamedTuple):
    name: str
    box: tuple[float, float, float, float]  # x0, y0, x1, y1


class Relation(NamedTuple):
    subject: AnnotatedObject
    predicate: str
    object: AnnotatedObject


def relation_class_ids(names: Iterable[str], class_names: Sequence[str]) -> list[int]:
    """Maps a detector's class names to the class ids of a `RelationClassifier`.

    Args:
        names: The detector's class names.
        class_names: The classifier's class names, whose ids start at 1.

    Returns:
        For each name, the id of the same name, else that of a synonym, else 0 for unknown.
    """
    class_ids = {_normalize_name(name): class_id for class_id, name in enumerate(class_names, start=1)}
    synonym_ids: dict[str, int] = {}
    for group in _SYNONYM_GROUPS:
        group_id = next((class_ids[name] for name in group if name in class_ids), 0)
        synonym_ids |= dict.fromkeys(group, group_id)
    return [class_ids.get(name) or synonym_ids.get(name, 0) for name in map(_normalize_name, names)]


def read_relations(path: FilePath) -> dict[str, list[Relation]]:
    """Reads relation annotations.

    Args:
        path: The JSON file. Integer labels are indices into objects.json and predicates.json in the same directory.

    Returns:
        The relations of each image, keyed by its name.
    """
    images = read_json(path)
    if not (isinstance(images, dict) and all(isinstance(entries, list) for entries in images.values())):
        raise UserError(f'{path} is not a relations file: expected {{"image.jpg": [relation, ...], ...}}.')
    objects = _LabelNames(Path(path).with_name("objects.json"))
    predicates = _LabelNames(Path(path).with_name("predicates.json"))
    relations: dict[str, list[Relation]] = {image: [] for image in images}
    for image, entries in images.items():
        for number, entry in enumerate(entries, start=1):
            try:
                relations[image].append(_parse_relation(entry, objects, predicates))
            except UserError as error:
                raise UserError(f"{path}, image {image!r}, relation {number}: {error}") from None
        if len(list_objects(relations[image])) > MAX_REGIONS:
            raise UserError(f"{path}: image {image!r} has more than {MAX_REGIONS} related objects.")
    return relations


def list_objects(relations: Iterable[Relation]) -> list[AnnotatedObject]:
    """Returns the distinct subjects and objects of `relations`, in order of appearance."""
    return list(dict.fromkeys(item for relation in relations for item in (relation.subject, relation.object)))


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


class _LabelNames:
    """Maps labels to names through a JSON list, which is required only for integer labels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = read_json(path) if path.is_file() else None

    def __getitem__(self, label: int | str) -> str:
        if isinstance(label, str):
            return _normalize_name(label)
        if not (isinstance(self.names, list) and 0 <= label < len(self.names) and isinstance(self.names[label], str)):
            raise UserError(f"label {label} needs a name in {self.path}, a JSON list of names.")
        return _normalize_name(self.names[label])


def _parse_relation(entry: Any, objects: _LabelNames, predicates: _LabelNames) -> Relation:
    match entry:
        case {"subject": subject, "predicate": int() | str() as predicate, "object": object_}:
            return Relation(_parse_object(subject, objects), predicates[predicate], _parse_object(object_, objects))
    raise UserError(f'expected a "subject", a "predicate" and an "object". Received: {entry!r:.80}')


def _parse_object(entry: Any, objects: _LabelNames) -> AnnotatedObject:
    match entry:
        case {"category": int() | str() as category, "bbox": [top, bottom, left, right] as box}:
            is_in_range = all(isinstance(value, int | float) and abs(value) <= MAX_COORDINATE for value in box)
            if is_in_range and top <= bottom and left <= right:
                return AnnotatedObject(objects[category], (left, top, right, bottom))
    raise UserError(f'expected a "category" and a "bbox" of ymin, ymax, xmin, xmax. Received: {entry!r:.80}')
