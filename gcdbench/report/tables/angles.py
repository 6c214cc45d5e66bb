"""Metrics of gradient angle traces, and the check of the paper's Theorem 4.4."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gcdbench.report.comparison_group import ComparisonGroup, format_eps
from gcdbench.report.results import select_current
from gcdbench.report.statistics import compute_ci_half_width
from gcdbench.report.tables.table import Table, format_spread
from gcdbench.storage.records import Record


def get_query_angles(record: Record) -> pd.DataFrame:
    """Return the angle at each queried point, with one row per query and one column per image."""
    return pd.DataFrame(np.array(record["angle"], float).T, columns=record["images"])


def get_iterate_angles(record: Record) -> pd.DataFrame:
    return get_query_angles(record).where(np.array(record["accepted"], bool).T).ffill()


def compute_flip_rates(record: Record) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each image's mean angle/π at the iterates, and its fraction of flipped decisions."""
    flipped_mask = np.not_equal(record["accepted"], record["would_accept"]).T
    predicted_rates = get_iterate_angles(record)[:-1].mean() / 180
    return predicted_rates.to_numpy(), pd.DataFrame(flipped_mask[1:]).mean().to_numpy()


def group_traces(frame: pd.DataFrame) -> Iterator[tuple[ComparisonGroup, pd.DataFrame]]:
    """Yield each group's traces, with a `label` of the defense and the settings that vary."""
    for comparison_group, traces in select_current(frame, "angles").groupby("comparison_group"):
        traces = traces.sort_values(["defense", "attack", "eps", "seed"])
        label_suffixes = pd.DataFrame(
            {
                "attack": traces.attack.map(lambda attack: f", {attack.title}"),
                "eps": traces.eps.map(lambda eps: f", ε = {format_eps(eps)}"),
                "seed": traces.seed.map(", seed {}".format),
            }
        )
        varying_settings = (
            label_suffixes[key] for key in label_suffixes if label_suffixes[key].nunique() > 1
        )
        titles = traces.defense.map(lambda defense: defense.title)
        yield comparison_group, traces.assign(label=sum(varying_settings, titles))


def build_angle_tables(frame: pd.DataFrame) -> Iterator[Table]:
    notes = [
        "Angles are in degrees, between the true gradient and the one that the served scores "
        "imply: over all queries, and at the search's first and last point. ± gives a 95% t "
        "interval over the images. Theorem 4.4 bounds the share of accept/reject decisions that a "
        "defense flips from below by angle/π, less a term that grows with the step size. The last "
        "column counts the images on which that holds even without the term."
    ]
    for comparison_group, traces in group_traces(frame):
        summaries = dict(zip(traces.label, map(_summarize_images, traces.record), strict=True))
        rows = [_build_row(label, image_metrics) for label, image_metrics in summaries.items()]
        image_frame = pd.concat(summaries, names=["Defense", "Image"]).reset_index()
        title = f"Gradient misalignment: {comparison_group.title}"
        yield Table(f"angles-{comparison_group.name}", title, notes, rows, image_frame)


def _summarize_images(record: Record) -> pd.DataFrame:
    iterate_angles = get_iterate_angles(record)
    predicted_rates, flip_rates = compute_flip_rates(record)
    return pd.DataFrame(
        {
            "Mean angle": get_query_angles(record).mean(),
            "At the start": iterate_angles.iloc[0],
            "At the end": iterate_angles.iloc[-1],
            "Angle/π, %": 100 * predicted_rates,
            "Flipped, %": 100 * flip_rates,
        }
    )


def _build_row(label: str, image_metrics: pd.DataFrame) -> dict[str, str]:
    mean_texts = {
        heading: format_spread(
            metric_values.mean(), compute_ci_half_width(metric_values.std(), metric_values.count())
        )
        for heading, metric_values in image_metrics.items()
    }
    lower_bounds, flip_rates = image_metrics["Angle/π, %"], image_metrics["Flipped, %"]
    return {
        "Defense": label,
        **mean_texts,
        "Holds on": f"{sum(flip_rates >= lower_bounds)} of {lower_bounds.count()}",
    }
