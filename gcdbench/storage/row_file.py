"""rows.csv: any number of processes may append to it, and any may be killed at any moment."""

import csv
import io
from collections.abc import Iterable
from math import inf
from pathlib import Path

import pandas as pd
from filelock import FileLock

from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.records import CorruptFileError
from gcdbench.storage.rows import COLUMN_DTYPES, Row, frame_to_rows

HEADER_LINE = ",".join(Row._fields).encode() + b"\n"
FORMAT_1_COLUMNS = Row._fields[: Row._fields.index("stopped")]
NEWER_COLUMN_DEFAULTS = {
    "stopped": False,
    "outside": None,
    "unbilled": 0,
    "refused": 0,
    "overflow_query": 0,
}


def drop_partial_line(content: bytes) -> bytes:
    """Return `content` without the incomplete last line that a killed writer may leave."""
    return content[: content.rfind(b"\n") + 1]


def read_rows(directory: Path) -> pd.DataFrame:
    """Read one row per image, in index order. Of duplicates, keep the most complete one."""
    path = directory / "rows.csv"
    header, *lines = (_read_complete_lines(path) or HEADER_LINE).splitlines(keepends=True)
    try:
        csv_bytes = b"".join([header, *(line for line in lines if line != header)])
        rows = pd.read_csv(io.BytesIO(csv_bytes), dtype=COLUMN_DTYPES)
        if missing_columns := [name for name in FORMAT_1_COLUMNS if name not in rows]:
            raise ValueError(f"column {missing_columns[0]!r} is missing")
        for column, default_value in NEWER_COLUMN_DEFAULTS.items():
            if column not in rows:
                rows[column] = pd.Series(default_value, rows.index, COLUMN_DTYPES[column])
        if list(rows) != list(Row._fields):
            rows = rows[list(Row._fields)]
    except (ValueError, TypeError) as error:
        raise CorruptFileError(path, error) from None
    rows["distance"] = rows.distance.astype("float32").astype(float)  # measured in float32
    if not rows.image.is_unique:
        progress = rows.queries.where(rows.stopped, inf)
        rows = rows.loc[progress.sort_values(ascending=False, kind="stable").index]
        rows = rows.drop_duplicates("image")
    return rows.sort_values("image", ignore_index=True)


def _read_complete_lines(path: Path) -> bytes:
    return drop_partial_line(path.read_bytes()) if path.exists() else b""


def _encode_rows(rows: Iterable[Row]) -> bytes:
    text_buffer = io.StringIO()
    csv.writer(text_buffer, lineterminator="\n").writerows(rows)
    return text_buffer.getvalue().encode()


class RowWriter:
    """Appends rows to the rows.csv in `directory`, under a file lock."""

    def __init__(self, directory: Path) -> None:
        self.path, self.lock = directory / "rows.csv", FileLock(directory / "rows.lock")

    def append(self, rows: list[Row]) -> None:
        with self.lock:
            with self.path.open("a+b") as file:
                file.seek(0)
                has_header = file.readline() == HEADER_LINE
                is_intact = has_header and file.seek(-1, io.SEEK_END) and file.read() == b"\n"
            if not is_intact:
                self.compact()
            with self.path.open("ab") as file:
                file.write(_encode_rows(rows))

    def compact(self) -> None:
        """Rewrite the file with one row per image, in index order, and the current columns."""
        with self.lock:
            write_atomic(
                self.path, HEADER_LINE + _encode_rows(frame_to_rows(read_rows(self.path.parent)))
            )
