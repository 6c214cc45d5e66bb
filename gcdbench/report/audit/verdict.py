"""The result of an audit for one defense."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import pandas as pd

from gcdbench.report.naming import MethodLabel


@dataclass(frozen=True)
class Verdict:
    """The field names are the columns of the public outputs, which docs/results.md defines.

    Rates are in percent. A metric that is undefined or was not measured is NaN.
    """

    defense: MethodLabel
    attacked: int
    asr: float
    asr_low: float
    asr_high: float
    asr_sd: float
    effort: float
    """Mean queries to success, capped at the budget: an image without a success counts as that."""
    harder: float
    """`effort` divided by the undefended model's."""
    harder_low: float
    harder_high: float
    against_undefended: str
    p: float
    accuracy: float
    acc_drop: float
    refused: float
    ece: float
    l1_avg: float
    latency: float
    clean_samples: float
    near_chance: bool
    best_attack: MethodLabel | None
    best_attack_wins: float
    attacks: int
    seeds: int
    billed: int
    partial: bool
    not_run: str
    avg_queries: float
    """Mean queries to success over the images with a success."""
    earlier_attack_list: bool
    experimental: bool
    asr_white_box: float
    """The white-box reference, which is the same for all defenses of an audit."""
    robust_accuracy: float
    """Of all images, those that are classified correctly and on which no attack succeeded."""


def rank_verdicts(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Sort by descending effort, with those near chance last."""
    return sorted(verdicts, key=lambda verdict: (verdict.near_chance, -verdict.effort))


def tabulate_verdicts(verdicts: Iterable[Verdict]) -> pd.DataFrame:
    """Return one row per verdict and one column per field."""
    return pd.DataFrame(map(vars, verdicts), columns=[field.name for field in fields(Verdict)])
