"""The paper's Figures 1 and 2, and its Theorem 4.4."""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from gcdbench.report.figures.style import (
    ReportFigure,
    Styles,
    add_labels_and_legend,
    create_figure,
    get_legend_options,
)
from gcdbench.report.tables.angles import compute_flip_rates, get_iterate_angles, get_query_angles


def plot_polar_histograms(group_title: str, traces: pd.DataFrame, styles: Styles) -> ReportFigure:
    title = (
        f"Queries by their angle to the true gradient, with each image's mean dashed: {group_title}"
    )
    figure, panels = create_figure(title, len(traces), polar=True)
    for axes, trace in zip(panels, traces.itertuples(), strict=True):
        angles, color = np.radians(get_query_angles(trace.record)), styles[trace.defense]["color"]
        # A served label implies no gradient, so its angles are NaN.
        for _, image_angles in angles.dropna(axis=1, how="all").items():
            axes.hist(image_angles.dropna(), 36, range=(0, np.pi), color=color, alpha=0.3)
            axes.axvline(image_angles.mean(), color=color, linestyle="--", linewidth=0.6)
        mean_angle = np.degrees(angles.mean().mean())
        mean_text = "no gradient" if np.isnan(mean_angle) else f"mean {mean_angle:.0f}°"
        axes.set(thetamin=0, thetamax=180, title=f"{fill(trace.label, 26)}\n{mean_text}")
        axes.set_xticks(np.radians([0, 45, 90, 135, 180]))
        axes.yaxis.set_major_locator(MaxNLocator(2, integer=True))
        axes.tick_params(labelsize=7, pad=0)
    return figure


def plot_trajectories(group_title: str, traces: pd.DataFrame, styles: Styles) -> ReportFigure:
    figure, (axes,) = create_figure(
        f"The angle along the search, for each image and their mean: {group_title}"
    )
    for trace in traces.itertuples():
        angles, line_style = get_iterate_angles(trace.record), styles[trace.defense]
        axes.plot(angles.index + 1, angles, alpha=0.3, linewidth=0.7, **line_style)
        axes.plot(
            angles.index + 1,
            angles.mean(axis=1),
            linewidth=2.5,
            **line_style,
            **get_legend_options(trace.label),
        )
    return add_labels_and_legend(figure, "query", "angle to the true gradient, degrees")


def plot_theorem(group_title: str, traces: pd.DataFrame, styles: Styles) -> ReportFigure:
    title = f"Theorem 4.4, with a point for each image: {group_title}"
    figure, (axes,) = create_figure(title, height=4, xlim=(0, 1), ylim=(0, 1))
    axes.plot([0, 1], [0, 1], ":", color="0.6", **get_legend_options("the bound, for small steps"))
    for trace in traces.itertuples():
        color = styles[trace.defense]["color"]
        axes.plot(
            *compute_flip_rates(trace.record),
            "o",
            color=color,
            clip_on=False,
            **get_legend_options(trace.label),
        )
    return add_labels_and_legend(
        figure, "mean angle / π", "share of accept/reject decisions flipped"
    )
