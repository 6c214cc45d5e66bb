"""Selects, among several stored versions of a table, the one that the overview shows."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from operator import ge

from gcdbench.report.documents.data import ReportData

type Sources = dict[str, ReportData]
"""The results of each directory, by its path relative to the page."""


@dataclass
class Candidate[Content]:
    """One version of a table.

    Attributes:
        content: The table, or what it is built from.
        link: Its directory, as a key of `Sources`.
        is_preferred: Whether it has the model or the setting that the page is about.
        size: Its extents, such as cells, images and queries.
        recency: Orders the candidates that may replace one another, the latest last. It starts
            with the protocol version.
    """

    content: Content
    link: str
    is_preferred: bool
    size: tuple[int, ...]
    recency: tuple[int, ...]


def select_candidate[Content](
    candidates: Iterable[Candidate[Content]],
) -> Candidate[Content] | None:
    """Select among the preferred candidates, or among all if none is preferred.

    A later candidate replaces an earlier one only if it is at least as large in every extent.
    """
    largest_first = sorted(candidates, key=lambda candidate: candidate.size, reverse=True)
    preferred_candidates = [candidate for candidate in largest_first if candidate.is_preferred]
    selection = None
    for candidate in sorted(preferred_candidates or largest_first, key=lambda c: c.recency):
        if selection is None or all(map(ge, candidate.size, selection.size)):
            selection = candidate
    return selection


def select_other_candidates[Content](
    candidates: list[Candidate[Content]],
    selection: Candidate[Content] | None,
    get_key: Callable[[Content], Hashable],
) -> list[Candidate[Content]]:
    """Select each key's largest candidate of the latest protocol version, except `selection`."""
    latest_version = max((candidate.recency[0] for candidate in candidates), default=0)
    largest_candidates: dict[Hashable, Candidate[Content]] = {}
    for candidate in sorted(candidates, key=lambda c: (c.is_preferred, c.size), reverse=True):
        if candidate is not selection and candidate.recency[0] == latest_version:
            largest_candidates.setdefault(get_key(candidate.content), candidate)
    return list(largest_candidates.values())
