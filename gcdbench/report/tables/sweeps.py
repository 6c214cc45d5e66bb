"""ASR against ε, and robustness against utility as a defense's setting varies."""

from collections import defaultdict
from collections.abc import Iterator
from math import nan
from typing import Any, NamedTuple

import pandas as pd

from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.comparison_group import (
    NORM_SYMBOLS,
    format_eps,
    format_threat,
    format_threat_name,
)
from gcdbench.report.naming import MethodLabel
from gcdbench.report.results import SETTING_COLUMNS
from gcdbench.report.tables.clean import CLEAN_METRIC_FORMATS
from gcdbench.report.tables.rates import get_attack_title
from gcdbench.report.tables.table import MISSING_VALUE, Table, format_interval, format_number

WORST_CASE_LABEL = "Worst case"
COST_NAMES = {"accuracy": "accuracy", "ece": "calibration error", "l1_avg": "ℓ1 shift"}
"""The clean metrics that a trade-off may be plotted against, in order of preference."""
POINT_COLUMNS = [
    *SETTING_COLUMNS,
    "defense",
    "attack",
    "asr",
    "asr_low",
    "asr_high",
    *COST_NAMES,
    "loss",
    "overflow_percent",
]


class Sweep(NamedTuple):
    kind: str
    """`eps` or `tradeoff`."""
    name: str
    title: str
    points: pd.DataFrame
    cost: str = "accuracy"
    """The clean metric on the horizontal axis of a trade-off."""

    def build_table(self) -> Table:
        rows = list(map(self._build_row, self.points.itertuples()))
        notes = [
            "Accuracy is on clean images. The worst case excludes attacks with a surrogate model.",
            "Parentheses hold 95% confidence intervals.",
        ]
        return Table(
            self.name, self.title, notes, rows, self.points.drop(columns="comparison_group")
        )

    def _build_row(self, point: Any) -> dict[str, str]:
        row = {
            "Defense": point.defense.title,
            "Attack": point.attack,
            "ε": format_eps(point.eps, point.norm),
            "Accuracy, %": format_number(point.accuracy),
        }
        if self.cost != "accuracy":
            for key in ("ece", "l1_avg"):
                heading, decimals = CLEAN_METRIC_FORMATS[key]
                row[heading] = format_number(getattr(point, key), decimals)
        row["ASR, %"] = format_interval(point.asr, point.asr_low, point.asr_high)
        row["Loss"] = point.loss or MISSING_VALUE
        if point.overflow_percent > 0:
            row["Failed numerically, %"] = format_number(point.overflow_percent)
        return row


def build_sweeps(cells: pd.DataFrame, audits: list[AuditGroup]) -> Iterator[Sweep]:
    points = pd.DataFrame(_iterate_points(cells, audits), columns=POINT_COLUMNS).sort_values(
        ["defense", "eps"]
    )
    for (comparison_group, norm), group in points.groupby(["comparison_group", "norm"]):
        swept_points = group[group.groupby(["defense", "attack"]).eps.transform("size") > 1]
        title = f"ASR against ε: {comparison_group.title}, {NORM_SYMBOLS.get(norm, norm)}"
        yield from _build_sweep("eps", f"{comparison_group.name}-{norm}", title, swept_points)
    for (comparison_group, norm, eps), group in points.groupby(SETTING_COLUMNS):
        group = group.loc[[not defense.revision_index for defense in group.defense]]
        sweep_groups = group.groupby([group.defense.map(lambda d: d.name), "attack"])
        swept_points = sweep_groups.filter(
            lambda sweep_group: (
                len(sweep_group) > 1 and any(map(_has_numeric_override, sweep_group.defense))
            )
        )
        points_by_cost = defaultdict(list)
        for _, defense_points in swept_points.groupby(swept_points.defense.map(lambda d: d.name)):
            points_by_cost[_select_cost(defense_points)].append(defense_points)
        for cost, frames in points_by_cost.items():
            prefix = "" if cost == "accuracy" else f"{cost}-"
            name = f"{prefix}{comparison_group.name}-{format_threat_name(norm, eps)}"
            subject = f"{comparison_group.title}, {format_threat(norm, eps)}"
            title = f"Robustness against {COST_NAMES[cost]}: {subject}"
            for sweep in _build_sweep("tradeoff", name, title, pd.concat(frames)):
                yield sweep._replace(cost=cost)


def _iterate_points(cells: pd.DataFrame, audits: list[AuditGroup]) -> Iterator[tuple[object, ...]]:
    for audit in audits:
        for verdict in audit.verdicts.values() if audit.is_current else []:
            rates = verdict.asr, verdict.asr_low, verdict.asr_high
            yield (
                audit.comparison_group,
                *audit.threat,
                verdict.defense,
                WORST_CASE_LABEL,
                *rates,
                *(getattr(verdict, key) for key in COST_NAMES),
                "",
                0.0,
            )
    for cell in cells.itertuples():
        coordinates = (
            cell.comparison_group,
            cell.norm,
            cell.eps,
            cell.defense,
            get_attack_title(cell),
        )
        rates = cell.asr, cell.asr_low, cell.asr_high
        costs = (cell.price.get(key, nan) for key in COST_NAMES)
        yield *coordinates, *rates, *costs, cell.loss, cell.overflowed


def _select_cost(points: pd.DataFrame) -> str:
    """Return the first clean metric that varies. A label-preserving defense's accuracy does not."""
    varying_costs = (key for key in COST_NAMES if points[key].round(6).nunique() > 1)
    return next(varying_costs, "accuracy")


def _has_numeric_override(defense: MethodLabel) -> bool:
    return any(type(value) in (int, float) for value in defense.label_settings.values())


def _build_sweep(kind: str, name: str, title: str, points: pd.DataFrame) -> Iterator[Sweep]:
    """Yield a sweep unless it is empty. A defense's worst case replaces its single attacks."""
    is_audited = points.defense.isin(points.defense[points.attack == WORST_CASE_LABEL])
    if len(points := points[~is_audited | (points.attack == WORST_CASE_LABEL)]):
        yield Sweep(kind, f"{kind}-{name}", title, points.sort_values("attack", kind="stable"))
