"""What the encoder of a generating model takes as input."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Self

from .errors import UserError


class SourceKind(enum.StrEnum):
    """The meaning of the encoder's first input."""

    TOKENS = "tokens"  # padded token ids (B, S), which are the only input
    IMAGE = "image"  # uint8 pixels (B, H, W, 3)
    REGION_FEATURES = "region_features"  # precomputed features of each region (B, N, C)
    TENSORS = "tensors"  # anything else, such as audio frames or a backbone's feature grid


class TaskMismatchError(UserError):
    """A captioner was asked to translate, or a translator to caption."""


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """Describes the inputs of a `Seq2Seq`'s encoder. It is saved with the model and in each export's manifest.

    Attributes:
        kind: The meaning of the first input.
        has_regions: Whether the inputs include padded regions, of which `region_count` are valid.
        has_backbone: Whether the encoder is an image backbone followed by an encoder of its features.
        split_sentences: Whether the model was trained on single sentences, so that longer text is split into
            sentences before translation. `None` if that is unknown: text with several sentences is then rejected.
    """

    kind: SourceKind
    has_regions: bool = False
    has_backbone: bool = False
    split_sentences: bool | None = None

    @classmethod
    def infer(cls, input_names: Sequence[str], is_token_input: bool, has_backbone: bool = False) -> Self:
        """Derives the specification of an encoder for which none was given or stored.

        Args:
            input_names: The names of the encoder's inputs.
            is_token_input: Whether the encoder's only input has the rank and dtype of token ids.
            has_backbone: See the attribute.

        Returns:
            The specification, with `split_sentences=None`.
        """
        if "image" in input_names:
            kind = SourceKind.IMAGE
        elif "region_features" in input_names:
            kind = SourceKind.REGION_FEATURES
        else:
            kind = SourceKind.TOKENS if is_token_input else SourceKind.TENSORS
        return cls(kind, has_regions="region_count" in input_names, has_backbone=has_backbone)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Inverts `dataclasses.asdict`."""
        return cls(**{**values, "kind": SourceKind(values["kind"])})

    @property
    def is_text(self) -> bool:
        """Whether the model takes token ids."""
        return self.kind == SourceKind.TOKENS

    @property
    def is_captioner(self) -> bool:
        """Whether the model takes an image, as pixels or as region features."""
        return self.kind in (SourceKind.IMAGE, SourceKind.REGION_FEATURES)

    def require_translator(self) -> None:
        """Raises `TaskMismatchError` unless the model takes token ids."""
        if self.is_captioner:
            raise TaskMismatchError("This model captions images.")
        if not self.is_text:
            raise TaskMismatchError("This model does not take text: its encoder's input is not a batch of token ids.")

    def require_captioner(self) -> None:
        """Raises `TaskMismatchError` unless the model takes an image."""
        if not self.is_captioner:
            raise TaskMismatchError("This model does not take images.")
