"""The answers that unfinished images have received, which a resumed run replays.

Each process appends fixed-size records to its own files. A file is deleted once all its images are
finished. The journal is a cache: a step that it lacks is computed again, with the same result. An
endpoint's responses are kept apart, in its response log.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from gcdbench.data.images import Indices

MAX_TOTAL_BYTES = 2**29  # of all the journals in one parent directory
MAX_FILE_BYTES = 2**23
CHUNK_BYTES = 2**20  # read at a time, and written between two checks of the total size
STALE_AGE_SECONDS = 24 * 3600
CHECKSUM_TOLERANCE = 1e-3
JOURNAL_SUFFIX = ".journal"
LEGACY_SUFFIX = ".bin"  # an earlier format, whose counters have another meaning
MISSING_INDEX = -1


class Journal:
    """The journal of one attack. It keeps 4 bytes per record in memory, and reads on demand.

    Args:
        directory: The journal's own directory. Its siblings share the limit `MAX_TOTAL_BYTES`.
        image_indices: The images whose stored answers may be replayed.
    """

    def __init__(self, directory: Path, image_indices: Indices) -> None:
        self._directory = directory
        self._unfinished_images: dict[Path, set[int]] = {}
        self._output_path: Path | None = None
        self._output_bytes = self._allowance_bytes = 0
        self._dropped_images: set[int] = set()
        """Images that lack a step because the size limit was reached. No later one is written."""
        self._record_numbers: dict[int, NDArray[np.int32]] = {}
        """For each image and step, the position of its record in the concatenated input files."""
        self._input_paths: list[Path] = []
        self._input_offsets = [0]
        self._cached_records: dict[int, np.void] = {}

        for path in directory.glob(f"*{LEGACY_SUFFIX}"):
            path.unlink(missing_ok=True)
        # In order of creation, so that the newer of two records of one step takes precedence.
        paths = sorted(directory.glob(f"*{JOURNAL_SUFFIX}"))
        for path in paths:
            is_current = _parse_dtype(path) == _parse_dtype(paths[-1])
            with suppress(FileNotFoundError):  # another process has finished its images
                self._index_file(path, image_indices if is_current else image_indices[:0])
                os.utime(path)  # it is not stale

    @property
    def has_cached_steps(self) -> bool:
        """Whether any image has steps left to replay."""
        return bool(self._record_numbers)

    def get_cached_mask(
        self, image_indices: Indices, step: int, checksums: np.ndarray
    ) -> NDArray[np.bool_]:
        """Return the mask [N] of the images whose point at `step` has a stored answer.

        `checksums` [N] identify the points. An image's replay ends at its first mismatch or gap.
        """
        records = self._load_records(image_indices, step)
        is_cached = np.zeros(len(image_indices), bool)
        for row, (image, record) in enumerate(zip(image_indices.tolist(), records, strict=True)):
            if record is not None and abs(record["checksum"] - checksums[row]) < CHECKSUM_TOLERANCE:
                is_cached[row] = True
            else:
                self._end_replay(image)
        return is_cached

    def read(
        self, image_indices: Indices, step: int
    ) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
        """Return the counters [N,A] of `step` and its answers [N,W], of cached images."""
        records = cast(list[np.void], self._load_records(image_indices, step))
        counters = np.array([record["counter"] for record in records])
        return counters, np.array([record["answer"] for record in records])

    def write(
        self,
        image_indices: Indices,
        step: int | Indices,
        checksums: np.ndarray,
        counters: NDArray[np.uint64],
        answers: NDArray[np.float64],
    ) -> None:
        """Append one record per row, unless that would exceed `MAX_TOTAL_BYTES`.

        Args:
            image_indices: [N]. An image may occur once for each of several steps.
            step: The step of all rows, or [N].
            checksums: [N], of the queried points.
            counters: [N,A], what the step adds to its totals. A is the same in all calls.
            answers: [N,W], what the attack was told. W is the same in all calls.
        """
        rows: slice | NDArray[np.bool_] = slice(None)
        if self._dropped_images:
            rows = ~np.isin(image_indices, list(self._dropped_images))
        images = image_indices[rows]
        counter_width, answer_width = counters.shape[1], answers.shape[1]
        dtype = _build_dtype(counter_width, answer_width)
        if not (len(images) and self._reserve_bytes(len(images) * dtype.itemsize)):
            self._dropped_images.update(images.tolist())
            return
        records = np.empty(len(images), dtype)
        records["image"], records["checksum"] = images, checksums[rows]
        records["step"] = step[rows] if isinstance(step, np.ndarray) else step
        records["counter"], records["answer"] = counters[rows], answers[rows]
        records["digest"] = _compute_digests(records)

        path = self._output_path
        if path not in self._unfinished_images or self._output_bytes > MAX_FILE_BYTES:
            file_name = (
                f"{time.time_ns()}-{uuid4().hex}-{counter_width}-{answer_width}{JOURNAL_SUFFIX}"
            )
            path = self._output_path = self._directory / file_name
            self._unfinished_images[path], self._output_bytes = set(), 0
        self._unfinished_images[path].update(images.tolist())
        self._directory.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            self._output_bytes += file.write(records.view(np.uint8).data)

    def discard_images(self, image_indices: Iterable[int]) -> None:
        """Mark images as finished, and delete the files that hold no other image."""
        finished_images = set(image_indices)
        self._dropped_images -= finished_images
        for image in finished_images:
            self._end_replay(image)
        for path, unfinished_images in list(self._unfinished_images.items()):
            unfinished_images -= finished_images
            if not unfinished_images:
                path.unlink(missing_ok=True)
                del self._unfinished_images[path]

    def _end_replay(self, image: int) -> None:
        self._record_numbers.pop(image, None)
        self._cached_records.pop(image, None)

    def _index_file(self, path: Path, image_indices: Indices) -> None:
        first_number = self._input_offsets[-1]
        record_count = path.stat().st_size // _parse_dtype(path).itemsize
        self._input_paths.append(path)
        self._input_offsets.append(first_number + record_count)
        images, steps = np.full((2, record_count), MISSING_INDEX, np.int32)
        for start, records in _read_chunks(path, record_count):
            # A crash of the machine can leave zeros in place of all or part of a record.
            is_intact = records["digest"] == _compute_digests(records)
            images[start : start + len(records)] = np.where(
                is_intact, records["image"], MISSING_INDEX
            )
            steps[start : start + len(records)] = records["step"]
        self._unfinished_images[path] = set(np.unique(images).tolist()) - {MISSING_INDEX}

        rows = np.flatnonzero(np.isin(images, image_indices))
        rows = rows[np.argsort(images[rows], kind="stable")]
        for group in np.split(rows, np.flatnonzero(np.diff(images[rows])) + 1) if len(rows) else ():
            image = int(images[group[0]])
            record_numbers = self._record_numbers.get(image, np.empty(0, np.int32))
            if (missing_count := steps[group].max() + 1 - len(record_numbers)) > 0:
                record_numbers = np.concatenate(
                    [record_numbers, np.full(missing_count, MISSING_INDEX, np.int32)]
                )
            record_numbers[steps[group]] = first_number + group
            self._record_numbers[image] = record_numbers

    def _load_records(self, image_indices: Indices, step: int) -> list[np.void | None]:
        """Return each image's record of `step`, or None where there is none."""
        images, cache = image_indices.tolist(), self._cached_records
        record_numbers = {}
        for image in images:
            if image not in cache or cache[image]["step"] != step:
                cache.pop(image, None)
                numbers_by_step = self._record_numbers.get(image, ())
                if step < len(numbers_by_step) and numbers_by_step[step] != MISSING_INDEX:
                    record_numbers[image] = int(numbers_by_step[step])
        positions = np.array(list(record_numbers.values()), np.int64)
        file_indices = np.searchsorted(self._input_offsets, positions, side="right") - 1
        for file_index in np.unique(file_indices):
            path = self._input_paths[file_index]
            rows = positions[file_indices == file_index] - self._input_offsets[file_index]
            with suppress(FileNotFoundError):
                mapped_records = np.memmap(path, _parse_dtype(path), "r", shape=int(rows.max()) + 1)
                records = np.asarray(mapped_records)[rows]
                cache.update(zip(records["image"].tolist(), records, strict=True))
        return [cache.get(image) for image in images]

    def _reserve_bytes(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes fit within the limit that all journals share."""
        if byte_count > self._allowance_bytes:
            free_bytes = _reclaim_space(self._directory, byte_count)
            self._allowance_bytes = min(free_bytes, byte_count + CHUNK_BYTES)
            if byte_count > free_bytes:
                return False
        self._allowance_bytes -= byte_count
        return True


def _reclaim_space(directory: Path, required_bytes: int) -> int:
    """Return the free bytes, after deleting stale siblings of `directory` if too few are free."""
    stats_by_directory: dict[Path, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in directory.parent.glob(f"*/*{JOURNAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            stats_by_directory[path.parent][path] = path.stat()
    used_bytes = sum(
        stat.st_size for stats in stats_by_directory.values() for stat in stats.values()
    )
    cutoff_time = time.time() - STALE_AGE_SECONDS
    for sibling_directory, stats in stats_by_directory.items():
        is_stale = sibling_directory != directory and all(
            stat.st_mtime < cutoff_time for stat in stats.values()
        )
        if is_stale and used_bytes + required_bytes > MAX_TOTAL_BYTES:
            for path, stat in stats.items():
                path.unlink(missing_ok=True)
                used_bytes -= stat.st_size
    return MAX_TOTAL_BYTES - used_bytes


def _read_chunks(path: Path, record_count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first `record_count` records in chunks, each with the position of its first."""
    dtype = _parse_dtype(path)
    chunk_length = max(1, CHUNK_BYTES // dtype.itemsize)
    with path.open("rb") as file:
        for start in range(0, record_count, chunk_length):
            yield start, np.fromfile(file, dtype, min(chunk_length, record_count - start))


def _build_dtype(counter_width: int, answer_width: int) -> np.dtype:
    header = [("image", "<i8"), ("step", "<i8"), ("checksum", "<f8")]
    payload = [("counter", "<u8", (counter_width,)), ("answer", "<f8", (answer_width,))]
    return np.dtype([*header, *payload, ("digest", "<u8")])


def _parse_dtype(path: Path) -> np.dtype:
    return _build_dtype(*map(int, path.stem.split("-")[-2:]))


def _compute_digests(records: np.ndarray) -> NDArray[np.uint64]:
    """Return the complemented sum [N] of each record's other words. All zeros do not match it."""
    words = records.view("<u8").reshape(len(records), records.itemsize // 8)
    return ~words[:, :-1].sum(1)
