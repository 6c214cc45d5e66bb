"""Reads a text table as a spreadsheet, a script or an editor saves it."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from gcdbench.data.class_names import normalize_unicode
from gcdbench.data.image_io import IMAGE_SUFFIXES
from gcdbench.errors import InputError

MAX_TABLE_BYTES = 2**28
DELIMITERS = ",;\t| "
"""In order of preference. The space stands for any run of spaces and tabs."""
SAMPLE_ROW_COUNT, SAMPLE_LENGTH = 1000, 2**17
"""The delimiter is chosen on at most this many of the first rows and characters."""
NUMBER_PATTERN = re.compile(r"(?!\d+,\d{3}$)\+?\d{1,9}([.,]\d*)?([eE][+-]?\d{1,3})?")
"""Spreadsheets and NumPy write 10 as 10,0 or as 1E+01. But 1,000 may be a thousand."""

type Row = tuple[str, ...]
type Table = dict[int, Row]
"""The rows that are not empty, by line number."""


def read_table(path: Path, is_file_name: Callable[[str], bool]) -> tuple[Table, str]:
    """Return the rows and their delimiter, which is the one that isolates most file names."""
    text = read_text(path)
    sample_text = text[:SAMPLE_LENGTH]

    def rank_delimiter(delimiter: str) -> tuple[int, int, int]:
        sample = islice(_parse_rows(path, sample_text, delimiter, is_file_name), SAMPLE_ROW_COUNT)
        rows = [row for _, row in sample if len(row) > 1]
        return (
            sum(any(map(is_file_name, row)) for row in rows),
            sum(any(map(has_image_suffix, row)) for row in rows),
            2 * len(rows) > min(sample_text.count("\n"), SAMPLE_ROW_COUNT),
        )

    delimiter = max(DELIMITERS, key=rank_delimiter)
    return dict(_parse_rows(path, text, delimiter, is_file_name)), delimiter


def read_column(path: Path) -> dict[int, str]:
    """Return the lines that are not empty, by line number, without a spreadsheet's empty cells."""
    lines = enumerate(read_text(path).split("\n"), 1)
    cells = {number: normalize_unicode(line).strip(f'{DELIMITERS}"') for number, line in lines}
    return {number: cell for number, cell in cells.items() if cell}


def get_cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def parse_class_index(cell: str) -> str | None:
    """Return the decimal digits of `cell` if it is a non-negative integer in any notation."""
    if cell.isdecimal():
        return cell
    if not NUMBER_PATTERN.fullmatch(cell):
        return None
    number = float(cell.replace(",", "."))
    return str(int(number)) if number.is_integer() and number < 1e9 else None


def read_text(path: Path) -> str:
    """Decode a file of labels or class names, and normalize its line endings."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_TABLE_BYTES >> 20} MB. Remove the rows of absent images."
        )
    content = path.read_bytes()
    text = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None or content.startswith(b"PK\x03\x04"):  # a zip archive, such as .xlsx
        raise InputError(f"{path} is not a text file. Save it as CSV or plain text, in UTF-8.")
    return str(text).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")


def _parse_rows(
    path: Path, text: str, delimiter: str, is_file_name: Callable[[str], bool]
) -> Iterator[tuple[int, Row]]:
    lines = io.StringIO(text.replace("\t", " ") if delimiter == " " else text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    normalize_cell = str.strip if text.isascii() else normalize_unicode
    try:
        for cells in reader:
            row = tuple(map(normalize_cell, cells))
            if delimiter == " ":
                row = row if all(row) else tuple(filter(None, row))
                row = _join_file_name(row, is_file_name) if len(row) > 2 else row
            if any(row):
                yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _join_file_name(words: Row, is_file_name: Callable[[str], bool]) -> Row:
    """Rejoin a leading file name that contains spaces, as in 'my cat.png 3'."""
    index = next((index for index, word in enumerate(words) if has_image_suffix(word)), 0)
    if not index or "://" in words[index]:
        return words
    name = " ".join(words[: index + 1])
    has_own_column = words[0].isdecimal() or is_file_name(words[index])
    return words if has_own_column and not is_file_name(name) else (name, *words[index + 1 :])
