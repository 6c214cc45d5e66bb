"""The row that is recorded for each image, and the metrics computed from rows."""

from collections.abc import Iterable
from math import nan, sqrt
from statistics import NormalDist
from typing import NamedTuple

import pandas as pd


class Row(NamedTuple):
    """The result of one attack on one image, and a line of `rows.csv`.

    A count is empty where it is unknown, as when a row was cut to a smaller budget. If an image has
    several lines, the most complete one counts. Format 1 lacks the columns from `stopped` on.

    Attributes:
        image: The index of the image in the dataset.
        label: Its class.
        target: The target class of a targeted run.
        attacked: Whether it was classified correctly, and therefore attacked.
        success: Whether the attack succeeded.
        queries: The queries that counted against the budget, also for a failure.
        first_queries: Those up to the first misclassification in the ε-ball; 0 if there was none.
        first_steps: The attack's iterations up to that query.
        confirm_draws: The uncounted samples that were spent on confirming.
        distance: The distance of the adversarial example from the clean image.
        stopped: Whether it stopped at `queries` because another attack succeeded; not a failure.
        outside: The counted queries outside the ε-ball.
        unbilled: Uncounted queries of the clean image, made only by `SignHunter(relative=True)`.
        refused: The counted queries that were rejected.
        overflow_query: The query at which the attack failed numerically under `protocol=paper`;
            0 if it did not.
    """

    image: int
    label: int
    target: int | None = None
    attacked: bool = False
    success: bool = False
    queries: int = 0
    first_queries: int = 0
    first_steps: int = 0
    confirm_draws: int | None = 0
    distance: float | None = None
    stopped: bool = False
    outside: int | None = 0
    unbilled: int | None = 0
    refused: int | None = 0
    overflow_query: int = 0


COLUMN_DTYPES = dict.fromkeys(Row._fields, "int64") | {
    **dict.fromkeys(("target", "confirm_draws", "outside", "unbilled", "refused"), "Int64"),
    **dict.fromkeys(("attacked", "success", "stopped"), "bool"),
    "distance": "float64",
}


def rows_to_frame(rows: Iterable[Row]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=Row._fields).astype(COLUMN_DTYPES)
    return frame.sort_values("image", ignore_index=True)


def frame_to_rows(frame: pd.DataFrame) -> list[Row]:
    return list(map(Row._make, frame.to_numpy(object, na_value=None)))


def compute_rate_interval(
    success_count: int, trial_count: int, name: str = "asr"
) -> dict[str, float]:
    """Return a success rate in percent with its 95% Wilson interval; NaN if `trial_count` is 0."""
    if not trial_count:
        return {name: nan, f"{name}_low": nan, f"{name}_high": nan}
    # SciPy has this interval, but importing scipy.stats would add a second to every command.
    z = NormalDist().inv_cdf(0.975)
    center, scale = success_count + z * z / 2, 100 / (trial_count + z * z)
    half_width = z * sqrt(success_count * (trial_count - success_count) / trial_count + z * z / 4)
    return {
        name: 100 * success_count / trial_count,
        f"{name}_low": max(0.0, scale * (center - half_width)),
        f"{name}_high": min(100.0, scale * (center + half_width)),
    }


def summarize_rows(rows: pd.DataFrame) -> dict[str, float]:
    """Return the metrics under both counting conventions, which docs/protocol.md defines."""
    attacked_count = int(rows.attacked.sum())
    success_queries = rows.queries[rows.success]
    paper_queries = (rows.first_queries + rows.first_steps)[rows.first_queries > 0]
    return {
        "attacked": attacked_count,
        **compute_rate_interval(len(success_queries), attacked_count),
        "avg_queries": float(success_queries.mean()),
        "median_queries": float(success_queries.median()),
        **compute_rate_interval(len(paper_queries), attacked_count, "asr_first"),
        "avg_queries_paper": float(paper_queries.mean()),
        "total_queries": int(rows.queries.sum()),
        "confirm_draws": int(rows.confirm_draws.sum()),
        **{name: int(rows[name].sum()) for name in ("outside", "unbilled", "refused")},
        "overflowed": 100 * int((rows.overflow_query > 0).sum()) / (attacked_count or nan),
    }
