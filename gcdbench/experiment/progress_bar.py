"""One progress bar over all cells of a command, or periodic log lines without a terminal."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from threading import Event, Thread
from time import monotonic
from typing import Any, TextIO

from tqdm.auto import tqdm

from gcdbench.experiment.workload import Workload, format_duration
from gcdbench.progress import QueryCounter, QueryCounts

REFRESH_INTERVAL_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 30
RATE_WINDOW_SECONDS = 120
MIN_RATE_WINDOW_SECONDS = 5
MAX_TEXT_PARTS = 7


@dataclass
class CellProgress:
    """The progress of one cell.

    Attributes:
        title: What the bar calls the cell.
        workload: Its estimate.
        counter: Counts the queries that it makes in this process.
        read_launched_counts: Returns the counts of the queries that it makes under a launcher.
        is_finished: Whether it is known in this process to have ended.
        cell_count: The number of cells whose work it does; see `merge`.
    """

    title: str
    workload: Workload = field(default_factory=Workload)
    counter: QueryCounter = field(default_factory=QueryCounter)
    read_launched_counts: Callable[[], QueryCounts] = QueryCounts
    is_finished: bool = False
    cell_count: int = 1

    def merge(self, other: "CellProgress") -> None:
        """Take over the work that `other` has not begun."""
        pending_count = other.workload.max_query_count - other.counter.get_counts().reserved
        pending_workload = other.workload._replace(max_query_count=max(0, pending_count))
        self.workload = self.workload.add(pending_workload)
        self.cell_count += other.cell_count
        other.cell_count, other.is_finished = 0, True

    def get_counts(self) -> QueryCounts:
        """Return its counts, with the stages that have not begun included in `remaining`."""
        local, launched = self.counter.get_counts(), self.read_launched_counts()
        completed = local.completed + launched.completed
        reserved = local.reserved + launched.reserved
        if self.is_finished or launched.is_finished:
            return QueryCounts("", completed, 0, reserved, True)
        remaining = local.remaining + launched.remaining
        remaining += max(0, self.workload.max_query_count - reserved)
        return QueryCounts(local.stage_name or launched.stage_name, completed, remaining, reserved)


class ProgressBar:
    """Shows the queries of `cells`, out of a total that falls as attacks succeed."""

    def __init__(self, cells: Sequence[CellProgress]) -> None:
        self._cells = cells
        self._samples = deque[tuple[float, list[int]]]()
        """The time and each cell's completed queries, over the last `RATE_WINDOW_SECONDS`."""

    @contextmanager
    def show(self) -> Iterator[None]:
        """Refresh the bar from a thread, and keep other output on lines of its own."""
        stream = _SharedStream(sys.stderr)
        # tqdm disables the bar unless it is in a terminal or a notebook.
        bar = tqdm(
            total=1,
            bar_format="{percentage:3.0f}%|{bar:10}| {desc}",
            leave=False,
            disable=None,
            dynamic_ncols=True,
            delay=REFRESH_INTERVAL_SECONDS,
            mininterval=0,
            miniters=0,
        )
        next_log_time = monotonic() + LOG_INTERVAL_SECONDS

        def refresh() -> None:
            nonlocal next_log_time
            fraction, text = self.describe()
            if not bar.disable and stream.is_at_line_start:
                bar.set_description_str(text, refresh=False)
                bar.update(fraction - bar.n)
                stream.drawn_bar = bar
            elif bar.disable and monotonic() >= next_log_time:
                next_log_time = monotonic() + LOG_INTERVAL_SECONDS
                print(f"Progress: {fraction:.0%}, {text}", file=sys.stderr, flush=True)

        with ExitStack() as exit_stack:
            exit_stack.enter_context(bar)
            if not bar.disable:
                exit_stack.enter_context(redirect_stderr(stream))
            exit_stack.enter_context(call_periodically(refresh))
            yield

    def describe(self) -> tuple[float, str]:
        """Return the completed fraction of the queries, and the text beside the bar."""
        counts = [cell.get_counts() for cell in self._cells]
        completed = sum(count.completed for count in counts)
        total = completed + sum(count.remaining for count in counts)
        cells_with_counts = list(zip(self._cells, counts, strict=True))
        finished_count = sum(
            cell.cell_count for cell, count in cells_with_counts if count.is_finished
        )
        parts = [f"{_format_count(completed)}/{_format_count(total)} queries"]
        if seconds := self._estimate_remaining_seconds(counts):
            parts.append(f"up to {format_duration(seconds)} left")
        parts.append(f"{finished_count}/{sum(cell.cell_count for cell in self._cells)} cells")
        parts += dict.fromkeys(
            f"{cell.title}: {count.stage_name}"
            for cell, count in cells_with_counts
            if count.stage_name
        )
        return completed / max(1, total), ", ".join(parts[:MAX_TEXT_PARTS])

    def _estimate_remaining_seconds(self, counts: list[QueryCounts]) -> float | None:
        """Scale the timed duration of the remaining queries by the recent slowdown.

        A faster rate is not extrapolated, since it may be that of cheaper queries than those left.
        """
        now = monotonic()
        if not any(count.stage_name or (count.is_finished and count.completed) for count in counts):
            self._samples.clear()  # workers are starting, or waiting in a queue
        self._samples.append((now, [count.completed for count in counts]))
        while self._samples[0][0] < now - RATE_WINDOW_SECONDS:
            self._samples.popleft()
        start_time, start_counts = self._samples[0]
        weights = [cell.workload.get_max_query_seconds() for cell in self._cells]
        default_weight = max(weights) or 1
        recent_work = remaining_work = 0.0
        for weight, count, start_count in zip(weights, counts, start_counts, strict=True):
            recent_work += (weight or default_weight) * (count.completed - start_count)
            remaining_work += (weight or default_weight) * count.remaining
        if recent_work <= 0 or now - start_time < MIN_RATE_WINDOW_SECONDS:
            return None
        running_count = max(1, sum(bool(count.stage_name) for count in counts))
        min_slowdown = 1 / running_count if any(weights) else 0
        return remaining_work * max((now - start_time) / recent_work, min_slowdown)


@contextmanager
def call_periodically(function: Callable[[], None]) -> Iterator[None]:
    """Call `function` from a thread every `REFRESH_INTERVAL_SECONDS`, until the context ends."""
    stop_event = Event()

    def call_until_stopped() -> None:
        while not stop_event.wait(REFRESH_INTERVAL_SECONDS):
            with suppress(OSError):  # a closed pipe or a full disk is the work's error to report
                function()

    thread = Thread(target=call_until_stopped, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


class _SharedStream:
    """A stream on which a bar is drawn. A write erases the bar until its next refresh."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_at_line_start = stream, True
        self.drawn_bar: tqdm | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text:
            self.is_at_line_start = text.endswith(("\n", "\r"))
        if bar := self.drawn_bar:
            self.drawn_bar = None
            bar.clear()
        return self._stream.write(text)


def _format_count(count: int) -> str:
    return str(count) if count < 1000 else tqdm.format_sizeof(count)
