"""The values that a client needs to prepare a model's inputs and to interpret its outputs."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

from .errors import UserError

_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    "image_side": int,
    "mask_side": int,
    "feature_width": int,
    "class_names": (list, tuple),
    "relation_names": dict,
    "attention_grid": (list, tuple),
    "ids_differ_from_file_names": bool,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Metadata(Mapping[str, Any]):
    """A model's metadata. As a mapping, it is the JSON object that is saved: the fields that are set, and `custom`.

    Attributes:
        image_side: Height and width of the `image` input, in pixels.
        mask_side: Height and width of each instance mask in the `masks` input.
        feature_width: Size of the last axis of the `region_features` input.
        class_names: The detector's class names. Class id `i` is `class_names[i - 1]`; id 0 is unknown.
        relation_names: For each output that holds relation labels, the names of labels 1, 2, ...
        attention_grid: Rows and columns of the grid that the last axis of `alignment` flattens.
        ids_differ_from_file_names: Whether the training images' ids differed from the numbers in their file names.
        custom: The user's JSON values, which the library stores but does not read.
    """

    image_side: int | None = None
    mask_side: int | None = None
    feature_width: int | None = None
    class_names: list[str] | None = None
    relation_names: dict[str, list[str]] | None = None
    attention_grid: list[int] | None = None
    ids_differ_from_file_names: bool | None = None
    custom: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, expected_type in _FIELD_TYPES.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, expected_type):
                raise UserError(f"`metadata['{name}']` has the wrong type. Received: {name}={value!r:.80}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Inverts `dict(metadata)`."""
        fields = {name: value for name, value in values.items() if name in _FIELD_TYPES}
        custom = {name: value for name, value in values.items() if name not in _FIELD_TYPES}
        return cls(**fields, custom=custom)

    def __getitem__(self, name: str) -> Any:
        return self._get_items()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_items())

    def __len__(self) -> int:
        return len(self._get_items())

    def _get_items(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELD_TYPES if getattr(self, name) is not None}
        return {**self.custom, **fields}
