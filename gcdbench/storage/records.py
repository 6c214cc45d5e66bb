"""Versioned JSON files."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gcdbench.errors import InputError
from gcdbench.storage.atomic import write_atomic

FORMAT_VERSION = 3

Record = dict[str, Any]


class CorruptFileError(InputError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is corrupt ({cause}). Restore or delete it.")


def read_record(path: Path, required_fields: dict[str, type] | None = None) -> Record:
    """Read a JSON object that has `required_fields`, by name and type."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(path, error) from None
    fields = record if isinstance(record, dict) else {}
    if isinstance(fields.get("format"), int) and record["format"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer gcdbench. Upgrade to read it.")
    for name, field_type in (required_fields or {"format": int}).items():
        if not isinstance(fields.get(name), field_type):
            raise CorruptFileError(path, f"field {name!r} is missing or invalid")
    return record


def write_record(path: Path, record: Record) -> None:
    header = {"format": FORMAT_VERSION, "created": get_timestamp()}
    write_atomic(path, json.dumps(header | record, indent=1, ensure_ascii=False) + "\n")


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
