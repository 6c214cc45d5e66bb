"""Reads the label of each image in a directory from a table of file names and labels."""

import re
import warnings
from collections import Counter
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from gcdbench.data.class_names import SYNSET_PATTERN, is_synset
from gcdbench.data.file_index import FileIndex
from gcdbench.data.imagenet_labels import DEVKIT_NAME, read_validation_list
from gcdbench.data.tables import (
    SAMPLE_ROW_COUNT,
    Row,
    Table,
    get_cell,
    has_image_suffix,
    parse_class_index,
    read_table,
)
from gcdbench.errors import InputError

FILE_TITLE_PATTERN = re.compile(r"(image|img|file)?(id|name|path)?")
LABEL_TITLE_PATTERNS = [
    re.compile("label"),
    re.compile(
        r"(true|gt)?(labels?|class|category|target)(id|idx|index|name)?"
        r"|groundtruth|synset|wnid|predictionstring"
    ),
]
"""In order of preference. They match a title's lowercase letters."""
MISSING_VALUE_PATTERN = re.compile(r"#[\w/]+[!?]|#?n/a|na|nan|<na>|null|[-?]", re.IGNORECASE)
NON_LABEL_PATTERN = re.compile(r"\w+://.*|-?\d*\.\d*[1-9]\d*")
"""A URL or a fraction."""
BOX_COLUMN_COUNT = 4
BOX_PATTERN = re.compile(r"(?<!\w)[\d.]+([ ,;]+[\d.]+){3}(?!\w)")
"""A box within one cell, which is therefore no class name."""


class FileLabels(NamedTuple):
    labels_by_path: dict[Path, str]
    class_names: set[str]
    """All labels in the file, including those of images that are absent."""


def read_labels(
    label_path: Path, directory: Path, paths: list[Path], has_class_list: bool = False
) -> FileLabels:
    """Return the label of each of `paths`, and warn of rows whose images are absent.

    A missing-value marker or a word among numbers is an error, unless `has_class_list`.
    """
    if label_path.name.startswith(DEVKIT_NAME):
        return _build_file_labels(read_validation_list(label_path, paths))
    file_index = FileIndex(directory, paths)
    table, delimiter = read_table(label_path, file_index.has_file)
    if _has_one_label_per_line(table):
        return _build_file_labels(read_validation_list(label_path, paths))
    if not (lines_by_column := _find_file_cells(table, file_index)):
        raise InputError(
            f"{label_path} names no image files of {directory}. Give a row for each, as in "
            f"{paths[0].name},LABEL, and set dataset.labels to that file."
        )
    header = _pop_header(table, min(lines[0] for lines in lines_by_column.values()))
    file_column = _choose_file_column(label_path, header, table, lines_by_column)
    lines = lines_by_column[file_column]
    table = _select_file_rows(table, file_column, lines)
    if delimiter == " ":
        header, table = _join_trailing_words(header, table)
    sample_rows = [table[line] for line in lines[:SAMPLE_ROW_COUNT]]
    label_column = _choose_label_column(label_path, header, sample_rows, file_column)
    cell_counts = Counter(get_cell(row, label_column) for row in table.values())
    labels_by_cell = _parse_labels(cell_counts, has_class_list)
    labels_by_path: dict[Path, str] = {}
    matches = _match_rows(label_path, table, lines, file_column, file_index)
    for line, path in matches:
        location, cell = f"{label_path}, line {line}", get_cell(table[line], label_column)
        if cell and cell not in labels_by_cell:  # as a class, it would shift the other indices
            raise InputError(
                f"{location}, column {label_column + 1}: {cell!r} does not look like a label. "
                "Correct that cell, or if it is a class, set dataset.classes."
            )
        label = labels_by_cell.get(cell)
        if not label or labels_by_path.setdefault(path, label) != label:
            raise InputError(f"{location}: {table[line][file_column]} needs exactly one label.")
    if unlabeled_paths := [path for path in paths if path not in labels_by_path]:
        raise InputError(
            f"{label_path} has no label for {unlabeled_paths[0]}. Add it, or move the file."
        )
    if absent_lines := table.keys() - {line for line, _ in matches}:
        warnings.warn(
            f"{len(absent_lines):,} of the {len(table):,} rows of {label_path} name no image in "
            f"{directory} and are skipped, such as {table[min(absent_lines)][file_column]!r} on "
            f"line {min(absent_lines)}.",
            stacklevel=2,
        )
    return FileLabels(labels_by_path, set(labels_by_cell.values()) - {""})


def _build_file_labels(labels_by_path: dict[Path, str]) -> FileLabels:
    return FileLabels(labels_by_path, set(labels_by_path.values()))


def _has_one_label_per_line(table: Table) -> bool:
    rows = [list(filter(None, row)) for row in islice(table.values(), SAMPLE_ROW_COUNT)]
    labels = [row[0] for row in rows if len(row) == 1]
    label_count = sum(bool(parse_class_index(label)) or is_synset(label) for label in labels)
    return label_count > 0 and 2 * label_count >= len(rows)


def _find_file_cells(table: Table, file_index: FileIndex) -> dict[int, list[int]]:
    """Return, for each column, the lines on which it names a file that is present."""
    lines_by_column = {}
    for column in range(max(map(len, table.values()), default=0)):
        cells = {row[column] for row in table.values() if column < len(row)}
        if names := set(filter(file_index.has_file, cells)):
            lines_by_column[column] = [
                line for line, row in table.items() if get_cell(row, column) in names
            ]
    return lines_by_column


def _pop_header(table: Table, first_data_line: int) -> Row:
    """Remove the last row above the data that has titles, and return them in lowercase letters."""
    header: Row = ()
    header_line = 0
    for line in takewhile(lambda line: line < first_data_line, islice(table, SAMPLE_ROW_COUNT)):
        cells = list(filter(None, table[line]))
        titles = tuple(re.sub(r"[\W_]", "", cell.lower()) for cell in table[line])
        patterns = FILE_TITLE_PATTERN, *LABEL_TITLE_PATTERNS
        has_title = any(
            pattern.fullmatch(title) for pattern in patterns for title in titles if title
        )
        if has_title and len(cells) > 1 and not any(map(has_image_suffix, cells)):
            header, header_line = titles, line
    table.pop(header_line, None)
    return header


def _choose_file_column(
    label_path: Path, header: Row, table: Table, lines_by_column: dict[int, list[int]]
) -> int:
    """Choose among the columns that name files, as a URL or a number may do by coincidence."""
    ranks = {}
    for column, lines in lines_by_column.items():
        names = [table[line][column] for line in lines]
        title = get_cell(header, column)
        ranks[column] = (
            "://" not in names[0],
            has_image_suffix(names[0]),
            title == "file",
            bool(title and FILE_TITLE_PATTERN.fullmatch(title)),
            not any(pattern.fullmatch(title) for pattern in LABEL_TITLE_PATTERNS),
            len(set(names)),
            -len(names),
        )
    column, *tied_columns = [
        column for column, rank in ranks.items() if rank == max(ranks.values())
    ]
    for tied_column in tied_columns:
        rows = [table[line] for line in lines_by_column[column]]
        has_same_names = all(row[column] == get_cell(row, tied_column) for row in rows)
        if rows[0][column].isdecimal() and not has_same_names:
            raise InputError(
                f"{label_path}: columns {column + 1} and {tied_column + 1} both name image files. "
                "Give the right one the header 'file', and the labels the header 'label'."
            )
    return column


def _select_file_rows(table: Table, file_column: int, present_lines: list[int]) -> Table:
    """Keep the rows of present and of absent files, and drop titles, headers and totals."""
    line_set = set(present_lines)
    has_suffixes = has_image_suffix(table[present_lines[0]][file_column])
    is_file_name = has_image_suffix if has_suffixes else re.compile(r"\d").search
    return {
        line: row
        for line, row in table.items()
        if line in line_set
        or (len(row) - row.count("") > 1 and is_file_name(get_cell(row, file_column)))
    }


def _join_trailing_words(header: Row, table: Table) -> tuple[Row, Table]:
    """Undo the splitting of a last column that contains spaces, as in 'a.png great dane'."""
    widths = set(map(len, table.values()))
    if len(header) > max(widths):  # its titles contain spaces
        header = ()
    last_column = max(2, len(header) or min(widths)) - 1
    if max(widths) > last_column + 1:
        table = {
            line: (*row[:last_column], " ".join(row[last_column:])) for line, row in table.items()
        }
    return header, table


def _choose_label_column(label_path: Path, header: Row, rows: list[Row], file_column: int) -> int:
    """Choose by title; else the only column that can hold labels, of synsets, or beside a box."""
    column_count = max(map(len, [header, *rows]))
    cells_by_column = {
        column: [get_cell(row, column) for row in rows]
        for column in range(column_count)
        if column != file_column
    }
    columns = [
        column
        for column, cells in cells_by_column.items()
        if any(
            cell and not (NON_LABEL_PATTERN.fullmatch(cell) or has_image_suffix(cell))
            for cell in cells
        )
    ]
    preferences = [
        *(
            [column for column in cells_by_column if pattern.fullmatch(get_cell(header, column))]
            for pattern in LABEL_TITLE_PATTERNS
        ),
        [column for column in columns if all(map(SYNSET_PATTERN.match, cells_by_column[column]))],
        _find_columns_beside_box({column: cells_by_column[column] for column in columns}),
        columns or [column_count],  # whose empty cells the caller reports
    ]
    if len(candidates := next(filter(None, preferences))) != 1:
        raise InputError(
            f"{label_path}: which column holds the labels? The row {list(rows[0])} may have its "
            f"label in any of the columns {[column + 1 for column in candidates]}. Give each "
            "column a header, and exactly one the header 'label'."
        )
    return candidates[0]


def _find_columns_beside_box(cells_by_column: dict[int, list[str]]) -> list[int]:
    """Return the first or last column, or both, if the other four can be a box in each row.

    Only corners x1, y1, x2, y2 show that there is a box. But x, y, w, h is as possible: the start
    of label, x, y, w, h may look like corners by coincidence.
    """
    if len(cells_by_column) != BOX_COLUMN_COUNT + 1:
        return []
    columns, has_corners = [], False
    for column in min(cells_by_column), max(cells_by_column):
        box_columns = [cells for other, cells in cells_by_column.items() if other != column]
        rows = zip(*box_columns, strict=True)
        boxes = [[int(parse_class_index(cell) or -1) for cell in row] for row in rows]
        if min(map(min, boxes)) >= 0:
            has_corners |= all(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in boxes)
            if all(width and height for _, _, width, height in boxes):
                columns.append(column)
    return columns if has_corners else []


def _parse_labels(cell_counts: Counter[str], has_class_list: bool) -> dict[str, str]:
    """Return the label in each valid cell. It is empty if the cell holds none, or several."""
    index_texts = {cell: parse_class_index(cell) for cell in cell_counts}
    synsets = {  # a box or a description may follow a synset
        cell: set(SYNSET_PATTERN.findall(cell))
        for cell in cell_counts
        if SYNSET_PATTERN.match(cell)
    }
    for labels in (
        {cell: text for cell, text in index_texts.items() if text},
        {cell: min(names) if len(names) == 1 else "" for cell, names in synsets.items()},
    ):
        if 2 * sum(map(cell_counts.__getitem__, labels)) >= cell_counts.total():
            break
    else:
        labels = {
            cell: cell
            for cell in cell_counts
            if not (MISSING_VALUE_PATTERN.fullmatch(cell) or BOX_PATTERN.search(cell))
        }
    return {cell: cell for cell in cell_counts} | labels if has_class_list else labels


def _match_rows(
    label_path: Path, table: Table, lines: list[int], file_column: int, file_index: FileIndex
) -> list[tuple[int, Path]]:
    """Return the line and the file of each row, unless another row names that file more exactly."""
    matches, max_ranks = [], dict[Path, tuple[int, ...]]()
    for line in lines:
        (path, rank), *other_matches = file_index.find_files(table[line][file_column]).items()
        if other_matches:
            raise InputError(
                f"{label_path}, line {line}: {table[line][file_column]!r} names both {path} and "
                f"{other_matches[0][0]}. Give its path in the directory, with the suffix."
            )
        matches.append((line, path, rank))
        max_ranks[path] = max(rank, max_ranks.get(path, rank))
    return [(line, path) for line, path, rank in matches if rank == max_ranks[path]]
