"""An append-only log of an endpoint's responses, which resumed work replays.

A record holds a request's key and its parsed scores, never the response body, which may echo
credentials. Each process appends to a file of its own.
"""

import struct
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from time import time_ns
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

RECORD_HEADER = struct.Struct("<16sI")
"""The request key, and the byte count of the compressed scores."""
LOG_SUFFIX = ".responses"

Scores = NDArray[np.float64]


class ResponseLog:
    """Indexes the records that `directory` holds now, and appends new ones to it.

    Each indexed record is replayed once and in order, so that the repeated requests to a noisy
    service remain independent samples.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / f"{time_ns()}-{uuid4().hex}{LOG_SUFFIX}"
        self._locations: dict[bytes, list[tuple[Path, int, int]]] = defaultdict(list)
        for path in sorted(directory.glob(f"*{LOG_SUFFIX}")):
            with suppress(FileNotFoundError):
                self._index_file(path)
        for locations in self._locations.values():
            locations.reverse()

    def append(self, key: bytes, scores: Scores) -> None:
        """Record the `scores` [K] of the request with the 16-byte `key`."""
        payload = zlib.compress(scores.astype("<f8").tobytes(), 1)
        self._directory.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(RECORD_HEADER.pack(key, len(payload)) + payload)

    def pop(self, key: bytes) -> Scores | None:
        """Return the oldest scores [K] for `key` that have not been replayed, if there are any."""
        while locations := self._locations.get(key):
            path, offset, byte_count = locations.pop()
            # A crash can leave a partial record, which fails zlib's checksum.
            with suppress(FileNotFoundError, zlib.error), path.open("rb") as file:
                file.seek(offset)
                return np.frombuffer(zlib.decompress(file.read(byte_count)), "<f8")
        return None

    def clear(self) -> None:
        """Delete all records."""
        self._locations.clear()
        for path in self._directory.glob(f"*{LOG_SUFFIX}"):
            path.unlink(missing_ok=True)

    def _index_file(self, path: Path) -> None:
        with path.open("rb") as file:
            while len(header := file.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
                key, byte_count = RECORD_HEADER.unpack(header)
                self._locations[key].append((path, file.tell(), byte_count))
                file.seek(byte_count, 1)
