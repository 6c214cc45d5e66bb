"""Encoded images in parquet shards, as Hugging Face datasets store them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np

from gcdbench.data.adapters import IMAGE_KEYS, LABEL_KEYS
from gcdbench.data.directory import FileImages
from gcdbench.data.image_io import EmbeddedFile, ImageSource, InputFormat
from gcdbench.data.images import Indices
from gcdbench.data.selection import Selection, choose_name, encode_labels
from gcdbench.errors import InputError, summarize_error

BLOCK_SIZE = 128
"""This many consecutive images are fetched together, since a row group has no random access."""
CACHED_BLOCK_COUNT = 8
READ_BATCH_SIZE = 32
READ_BUFFER_BYTES = 2**20


class ShardFiles(Sequence[ImageSource]):
    """The encoded images at `rows` of the concatenated shards. They are read on demand."""

    def __init__(self, paths: list[Path], column: str, rows: Indices) -> None:
        self.column, self.rows = column, rows
        self.groups: list[tuple[Path, int, int]] = []
        """The shard and the index of each row group, and its first row in that shard."""
        row_counts = []
        for path in paths:
            with _open_shard(path) as shard:
                first_row = 0
                for group_index in range(shard.num_row_groups):
                    self.groups.append((path, group_index, first_row))
                    row_counts.append(shard.metadata.row_group(group_index).num_rows)
                    first_row += row_counts[-1]
        self.group_starts = np.cumsum([0, *row_counts])
        self._get_block = lru_cache(CACHED_BLOCK_COUNT)(self._read_block)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self._get_block(index // BLOCK_SIZE)[self.rows[index]]

    def _read_block(self, block_index: int) -> dict[int, ImageSource]:
        rows = np.sort(self.rows[block_index * BLOCK_SIZE : (block_index + 1) * BLOCK_SIZE])
        groups = np.searchsorted(self.group_starts, rows, side="right") - 1
        return {
            row: file
            for group in np.unique(groups).tolist()
            for row, file in self._read_group(group, rows[groups == group].tolist())
        }

    def _read_group(self, group: int, rows: list[int]) -> Iterator[tuple[int, ImageSource]]:
        """Yield the images at the ascending `rows`, and read the row group no further."""
        path, group_index, first_row = self.groups[group]
        with _open_shard(path) as shard:
            batches = shard.iter_batches(
                READ_BATCH_SIZE, [group_index], [self.column], use_threads=False
            )
            batch, batch_start = next(batches), 0
            for row in rows:
                offset = row - int(self.group_starts[group])
                while offset >= batch_start + len(batch):
                    batch_start, batch = batch_start + len(batch), next(batches)
                value = batch[0][offset - batch_start].as_py()
                yield row, _convert_to_source(value, path, first_row + offset)


def read_shards(
    paths: list[Path], selection: Selection, input_format: InputFormat
) -> tuple[FileImages, list[str], bool]:
    """Return images whose labels index the returned names, and whether those are in class order."""
    directory = Path(commonpath(path.parent for path in paths))
    paths_by_name = {path.relative_to(directory).as_posix(): path for path in paths}
    names, _ = selection.select_split(list(paths_by_name), directory)
    paths = [paths_by_name[name] for name in names]
    location = paths[0] if len(paths) == 1 else directory
    with _open_shard(paths[0]) as shard:
        schema = shard.schema_arrow
    image_column, label_column = _choose_columns(schema, paths[0], selection.labels)
    class_names = _read_class_names(schema, label_column)
    label_arrays = []
    for path in paths:
        with _open_shard(path) as shard:
            if not {image_column, label_column} <= set(shard.schema_arrow.names) or (
                _read_class_names(shard.schema_arrow, label_column) != class_names
            ):
                raise InputError(
                    f"{path} and {paths[0]} differ in their columns or classes. Select the shards "
                    "of one dataset with a pattern, as in 'dataset.path=data/test-*.parquet'."
                )
            column = shard.read([label_column], use_threads=False)[0]
        if column.null_count:
            row = column.to_pylist().index(None)
            raise InputError(f"{path}, row {row} has no label. Add it, or remove the row.")
        label_arrays.append(np.array(column.to_pylist()))
    labels = np.concatenate([array for array in label_arrays if len(array)] or label_arrays)
    names, labels = encode_labels(labels, len(labels), location)
    if class_names:
        if (max_label := int(names[-1])) >= len(class_names):
            raise InputError(
                f"{location} has the label {max_label}, but names {len(class_names)} classes. "
                "Write it again with a name for each class."
            )
        names, labels = class_names, np.array(names).astype(np.int64)[labels]
    rows = selection.select_rows(labels, location)
    files = ShardFiles(paths, image_column, rows)
    return FileImages(files, labels[rows].tolist(), input_format), names, bool(class_names)


def _choose_columns(schema: Any, path: Path, label_name: Path | None) -> tuple[str, str]:
    from pyarrow import types

    def is_image(field_type: Any) -> bool:
        if types.is_struct(field_type):
            return field_type.get_field_index("bytes") >= 0
        return types.is_binary(field_type) or types.is_large_binary(field_type)

    image_columns = [field.name for field in schema if is_image(field.type)]
    other_columns = [name for name in schema.names if name not in image_columns]
    usual_columns = [name for name in image_columns if name.lower() in IMAGE_KEYS]
    if len(usual_columns or image_columns) != 1 or not other_columns:
        raise InputError(
            f"{path} has the columns {schema.names}. Expected one named 'image' with the bytes of "
            "image files, and one with labels."
        )
    label_column = choose_name(
        other_columns, LABEL_KEYS, f"the labels of {path}", "dataset.labels", label_name
    )
    return (usual_columns or image_columns)[0], label_column


def _read_class_names(schema: Any, label_column: str) -> list[str] | None:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(label_column)
    return feature.get("names") if isinstance(feature, dict) else None


def _convert_to_source(value: Any, path: Path, row: int) -> ImageSource:
    """A Hugging Face image holds the bytes of a file, or else its path."""
    if isinstance(value, dict):
        if value["bytes"] is None and value.get("path"):
            return path.parent / value["path"]
        value = value["bytes"]
    return EmbeddedFile(f"{path}, row {row}", value or b"")


@contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES) as shard:
            yield shard
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"Cannot read {path}: {summarize_error(error)}. Download it again."
        ) from error
