"""Counts the queries of running work, so that another thread can display them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gcdbench.context_variables import set_context_variable


class CountingModel(Protocol):
    @property
    def evaluation_count(self) -> int: ...


class QueryCounts(NamedTuple):
    """A snapshot of a `QueryCounter`.

    Attributes:
        stage_name: The name of the running stage, or "" between stages.
        completed: The queries that have been made.
        remaining: The most queries that the running stages may still make.
        reserved: The sum of `max_query_count` over the stages that have begun.
        is_finished: Whether the work has ended.
    """

    stage_name: str = ""
    completed: int = 0
    remaining: int = 0
    reserved: int = 0
    is_finished: bool = False


@dataclass
class _Stage:
    """Its count is the reported one, plus the model's evaluations since that report."""

    name: str
    model: CountingModel
    max_query_count: int
    reported_count: int = 0
    evaluation_offset: int = 0

    def get_query_count(self) -> int:
        return self.reported_count + self.model.evaluation_count - self.evaluation_offset

    def set_query_count(self, query_count: int) -> None:
        self.reported_count, self.evaluation_offset = query_count, self.model.evaluation_count


class QueryCounter:
    """Counts the queries of the stages that run while it is active."""

    def __init__(self) -> None:
        self._stage: _Stage | None = None
        self._other_counts = QueryCounts()
        """Those of all stages but the running one."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Receive the stages that begin in this context."""
        with set_context_variable(_active_counter, self):
            yield

    def get_counts(self) -> QueryCounts:
        """Return the current counts. Any thread may call it."""
        stage, counts = self._stage, self._other_counts
        if stage is None:
            return counts
        query_count = stage.get_query_count()
        return counts._replace(
            stage_name=stage.name,
            completed=counts.completed + query_count,
            remaining=counts.remaining + max(0, stage.max_query_count - query_count),
        )

    def _add_counts(self, completed: int = 0, remaining: int = 0, reserved: int = 0) -> None:
        counts = self._other_counts
        self._other_counts = QueryCounts(
            "",
            counts.completed + completed,
            counts.remaining + remaining,
            counts.reserved + reserved,
        )


_active_counter = ContextVar[QueryCounter | None]("query_counter", default=None)


@contextmanager
def track_stage(name: str, max_query_count: int, model: CountingModel) -> Iterator[None]:
    """Count the images that `model` evaluates as the queries of a stage. Stages may be nested.

    Args:
        name: What the progress bar calls the stage.
        max_query_count: The most queries that it makes. With 0, the context has no effect.
        model: The classifier that answers them.
    """
    if (counter := _active_counter.get()) is None or max_query_count <= 0:
        yield
        return
    outer_stage = counter._stage
    outer_count = outer_stage.get_query_count() if outer_stage else 0
    outer_remaining = max(0, outer_stage.max_query_count - outer_count) if outer_stage else 0
    counter._stage = stage = _Stage(name, model, max_query_count, 0, model.evaluation_count)
    counter._add_counts(outer_count, outer_remaining, max_query_count)
    try:
        yield
    finally:
        counter._stage = None
        counter._add_counts(stage.get_query_count() - outer_count, -outer_remaining)
        if outer_stage:
            outer_stage.set_query_count(outer_count)
        counter._stage = outer_stage


def report_queries(query_count: int, max_query_count: int) -> None:
    """Set the running stage's counts, where its queries are not the model's evaluations.

    Args:
        query_count: The queries that the stage has made.
        max_query_count: The most queries that it will have made at its end.
    """
    if (counter := _active_counter.get()) and (stage := counter._stage):
        stage.set_query_count(query_count)
        stage.max_query_count = max_query_count
