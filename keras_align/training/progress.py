"""The position of a run, as its checkpoint and its manifest store it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

# The fields whose keys in the file format differ from their names.
_JSON_KEYS = {"validation_seconds": "pause_seconds", "snapshot_count": "averaged", "is_complete": "ended"}


@dataclasses.dataclass
class Progress:
    """Counters that a resumed run continues from.

    Attributes:
        steps: Number of updates so far, which also determines the position in the data.
        target_tokens: Number of unmasked target tokens trained on.
        seconds: Wall-clock training time, validation and checkpoints included.
        validations: One entry per validation: `steps`, the score under the metric's lower-case name, and for the
            weight average `averaged`, its number of snapshots.
        validation_seconds: Duration of the last validation together with its checkpoint.
        snapshot_count: Number of snapshots in the weight average.
        is_complete: Whether the last step has been taken.
    """

    steps: int = 0
    target_tokens: int = 0
    seconds: float = 0.0
    validations: list[dict[str, float]] = dataclasses.field(default_factory=list)
    validation_seconds: float = 0.0
    snapshot_count: int = 0
    is_complete: bool = False

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Inverts `to_dict`."""
        return cls(**{field.name: values[_JSON_KEYS.get(field.name, field.name)] for field in dataclasses.fields(cls)})

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object that is stored."""
        return {_JSON_KEYS.get(name, name): value for name, value in dataclasses.asdict(self).items()}

    @property
    def is_validated(self) -> bool:
        """Whether the current step has a validation score."""
        return bool(self.validations) and self.validations[-1]["steps"] == self.steps

    @property
    def tokens_per_second(self) -> float:
        """The mean throughput so far, in target tokens."""
        return self.target_tokens / self.seconds
