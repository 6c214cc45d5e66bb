"""Curves of the attack success rate: against queries, against ε, and against utility."""

from dataclasses import replace
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.comparison_group import format_eps
from gcdbench.report.figures.style import (
    ReportFigure,
    Styles,
    add_labels_and_legend,
    create_figure,
    get_legend_options,
)
from gcdbench.report.tables.rates import get_attack_title
from gcdbench.report.tables.sweeps import COST_NAMES, Sweep


def plot_success_curve(
    axes: Axes, queries_to_success: ArrayLike, budget: int, **line_options: Any
) -> None:
    """Plot ASR against queries. `queries_to_success` is infinite for an image without one."""
    queries, queries_to_success = np.arange(1, budget + 1), np.sort(queries_to_success)
    rates = (
        100
        * np.searchsorted(queries_to_success, queries, "right")
        / max(1, len(queries_to_success))
    )
    axes.plot(queries, rates, drawstyle="steps-post", **line_options)
    ticks = [10**power for power in range(10) if 4 * 10**power <= budget]
    axes.set(xscale="log", ylim=(-2, 102), xticks=[*ticks, budget])
    axes.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())


def get_queries_to_success(rows: pd.DataFrame) -> pd.Series:
    return rows.queries.where(rows.success, np.inf)[rows.attacked]


def plot_worst_cases(audit: AuditGroup, styles: Styles) -> ReportFigure:
    attacker_suffix = " without a surrogate" if audit.surrogate_audits else ""
    figure, (axes,) = create_figure(
        f"Worst-case ASR{attacker_suffix}{audit.qualifier}: {audit.title}"
    )
    for defense, worst_case in audit.worst_cases.items():
        plot_success_curve(
            axes,
            worst_case.queries_to_success,
            audit.comparison_group.queries,
            **styles[defense],
            **get_legend_options(defense.title),
        )
    if not audit.reference.missing_reason:
        legend = get_legend_options("White-box reference")
        axes.axhline(audit.reference.asr, color="black", ls=":", lw=1, **legend)
    return add_labels_and_legend(figure, "query budget of each attack", "attack success rate, %")


def plot_attack_curves(title: str, cells: pd.DataFrame, styles: Styles) -> ReportFigure:
    """Plot a panel for each attack, with a curve for each defense."""
    attack_groups = cells.groupby(["attack", "surrogates"])
    figure, panels = create_figure(title, len(attack_groups))
    for axes, (_, attack_cells) in zip(panels, attack_groups, strict=True):
        for cell in attack_cells.sort_values("defense").itertuples():
            queries = pd.concat(get_queries_to_success(run.rows) for run in cell.runs)
            plot_success_curve(
                axes,
                queries,
                cell.comparison_group.queries,
                **styles[cell.defense],
                **get_legend_options(cell.defense.title),
            )
            axes.set_title(fill(get_attack_title(cell), 26))
    return add_labels_and_legend(figure, "queries", "attack success rate, %")


def plot_eps_sweep(sweep: Sweep, styles: Styles) -> ReportFigure:
    attack_groups = sweep.points.groupby("attack")
    figure, panels = create_figure(sweep.title, len(attack_groups), ylim=(-2, 102))
    for axes, (attack, points) in zip(panels, attack_groups, strict=True):
        for defense, curve in points.groupby("defense"):
            axes.plot(
                curve.eps,
                curve.asr,
                marker="o",
                ms=4,
                **styles[defense],
                **get_legend_options(defense.title),
            )
            axes.fill_between(
                curve.eps,
                curve.asr_low,
                curve.asr_high,
                color=styles[defense]["color"],
                alpha=0.12,
                lw=0,
            )
        eps_values = sorted(set(points.eps))
        axes.set_xticks(
            eps_values,
            [format_eps(eps, points.norm.iloc[0]) for eps in eps_values],
            rotation=45 * (len(eps_values) * len(attack_groups) > 5),
        )
        axes.set_title(fill(attack, 26))
    return add_labels_and_legend(figure, "ε", "attack success rate, % (95% CI)")


def plot_tradeoff(sweep: Sweep, styles: Styles) -> ReportFigure:
    """Plot a curve for each swept defense. The legend names the settings that label its points."""
    attack_groups = sweep.points.groupby("attack")
    figure, panels = create_figure(sweep.title, len(attack_groups), ylim=(-12, 112))
    for axes, (attack, points) in zip(panels, attack_groups, strict=True):
        for _, curve in points.groupby(points.defense.map(lambda defense: defense.name)):
            base_defense = min(curve.defense, key=lambda defense: len(defense.label_settings))
            title = replace(base_defense, label_settings={}).title
            legend = get_legend_options(f"{title}, by {', '.join(base_defense.varying_settings)}")
            costs, rates = curve[sweep.cost], 100 - curve.asr
            axes.plot(costs, rates, marker="o", ms=4, **styles[base_defense], **legend)
            for defense, cost, rate, y_offset in zip(curve.defense, costs, rates, cycle([-10, 5])):
                text = ", ".join(map(str, defense.varying_settings.values()))
                options: Any = {"textcoords": "offset points", "ha": "center", "fontsize": 7}
                axes.annotate(text, (cost, rate), (0, y_offset), **options)
        axes.set_title(fill(attack, 26))
        axes.margins(x=0.12)
    unit = "" if sweep.cost == "l1_avg" else ", %"
    return add_labels_and_legend(
        figure, f"clean {COST_NAMES[sweep.cost]}{unit}", "100 − attack success rate, %"
    )
