"""The cap and the rate limit on requests, for one endpoint or for all jobs of a command."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Lock

from filelock import FileLock

from gcdbench.models.endpoint.errors import EndpointError
from gcdbench.storage.atomic import write_atomic


@dataclass
class Usage:
    request_count: int = 0
    next_request_time: float = 0
    """In seconds since the epoch, which processes share."""


class RequestLimiter:
    """Thread-safe, and process-safe once `shared_path` is set.

    Attributes:
        max_requests: The cap on the request count.
        sent_count: The number of requests that this object has admitted.
        shared_path: The file that holds the usage of all processes, or None to keep it in memory.
    """

    def __init__(self, max_requests: int, rate: float | None) -> None:
        self.max_requests, self.sent_count = max_requests, 0
        self.shared_path: Path | None = None
        self._interval_seconds = 1 / rate if rate else 0
        self._usage, self._lock = Usage(), Lock()

    def try_acquire(self) -> float:
        """Count one request and return 0, or return the seconds to wait before another try."""
        with self._lock_usage() as usage:
            self._check_capacity(usage, 1)
            if (wait_seconds := usage.next_request_time - time.time()) > 0:
                return wait_seconds
            usage.request_count += 1
            usage.next_request_time = time.time() + self._interval_seconds
            self.sent_count += 1
        return 0

    def delay_requests(self, seconds: float) -> None:
        """Admit no request for `seconds`."""
        with self._lock_usage() as usage:
            usage.next_request_time = max(usage.next_request_time, time.time() + seconds)

    def require_capacity(self, request_count: int) -> None:
        """Raise an EndpointError if `request_count` more requests would exceed the cap."""
        with self._lock_usage() as usage:
            self._check_capacity(usage, request_count)

    def get_remaining_count(self) -> int:
        """Return the number of requests that the cap still allows."""
        with self._lock_usage() as usage:
            return max(0, self.max_requests - usage.request_count)

    def _check_capacity(self, usage: Usage, request_count: int) -> None:
        if usage.request_count + request_count > self.max_requests:
            raise EndpointError(
                f"{usage.request_count:,} requests were sent, and {request_count:,} more would "
                f"exceed the cap of {self.max_requests:,}. To resume, repeat the command with a "
                "higher model.max_requests; in Python, increase endpoint.max_requests and repeat "
                "the call with the same endpoint."
            )

    @contextmanager
    def _lock_usage(self) -> Iterator[Usage]:
        with self._lock:
            if (path := self.shared_path) is None:
                yield self._usage
                return
            with FileLock(path.with_suffix(".lock")).acquire(poll_interval=0.001):
                usage = Usage(**json.loads(path.read_text())) if path.exists() else Usage()
                yield usage
                write_atomic(path, json.dumps(asdict(usage)))
