"""The stored white-box reference of one model, image set and threat model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from gcdbench.storage.records import get_timestamp, read_record, write_record

type Outcome = Literal["misclassified", "apgd", "black_box", "robust"]
"""What fools the undefended model: the clean image, APGD, only a black-box attack, or nothing."""

REQUIRED_FIELDS: dict[str, type] = {"created": str, "outcomes": dict, "skipped": str}


@dataclass
class WhiteBoxRecord:
    created: str = field(default_factory=get_timestamp)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By image key: the image's index, then a space and what identifies its content."""
    skipped: str = ""
    """Why APGD does not apply, if it does not."""

    @classmethod
    def load(cls, path: Path) -> Self:
        record = read_record(path, REQUIRED_FIELDS)
        return cls(**{name: record[name] for name in REQUIRED_FIELDS})

    def save(self, path: Path) -> None:
        write_record(path, vars(self))

    @property
    def outcomes_by_index(self) -> dict[int, Outcome]:
        return {int(key.partition(" ")[0]): outcome for key, outcome in self.outcomes.items()}
