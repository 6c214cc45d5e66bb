"""The utility cost of defenses on clean images: the paper's Table 3, and all clean metrics."""

from collections.abc import Iterator
from math import nan

import pandas as pd

from gcdbench.report import published
from gcdbench.report.audit.worst_case import average_clean_metrics
from gcdbench.report.comparison_group import ModelDataset
from gcdbench.report.statistics import compute_ci_half_width
from gcdbench.report.tables.table import (
    Table,
    describe_omissions,
    format_number,
    format_spread,
    mark_bold,
)

L1_DISTANCE_HEADINGS = {"l1_min": "Min ℓ1", "l1_avg": "Avg ℓ1", "l1_max": "Max ℓ1"}
CLEAN_METRIC_FORMATS = {  # each metric's heading and decimals
    "accuracy": ("Accuracy, %", 2),
    "acc_drop": ("Acc. drop", 2),
    "refused": ("Rejected, %", 1),
    "ece": ("ECE, %", 1),
    "brier": ("Brier", 3),
    "l1_avg": ("Avg ℓ1", 2),
    "top5_agreement": ("Top 5 kept, %", 1),
    "zeros": ("Zeros, %", 1),
    "latency": ("Latency, ×", 2),
    "clean_samples": ("Images", 0),
}


def group_clean_metrics(frame: pd.DataFrame) -> Iterator[tuple[ModelDataset, pd.DataFrame]]:
    """Yield each model with one row per defense, from that defense's largest clean pass."""
    measured_results = frame[frame.price.map(bool).astype(bool)]
    for model_dataset, results in measured_results.groupby("model_dataset"):
        records = (
            {"defense": defense} | average_clean_metrics(group)
            for defense, group in results.groupby("defense")
        )
        yield model_dataset, pd.DataFrame(records)


def build_utility_table(model_dataset: ModelDataset, clean_metrics: pd.DataFrame) -> Table:
    columns = {
        key: column_format
        for key, column_format in CLEAN_METRIC_FORMATS.items()
        if key in clean_metrics
    }
    rows = [
        {"Defense": record["defense"].title}
        | {
            heading: format_number(record[key], decimals)
            for key, (heading, decimals) in columns.items()
        }
        for record in clean_metrics.to_dict("records")
    ]
    notes = [
        "On clean images. Rejected: the false-positive rate. ECE: expected calibration error. "
        "Brier: the squared error of the scores. ℓ1: their distance from the model's own. Top 5 "
        "kept: the model's five likeliest classes that are served as such. Zeros: scores served as "
        "0. Latency: against the bare model, both in eager PyTorch, on one small batch."
    ]
    title = f"Utility cost: {model_dataset.title}"
    return Table(f"prices-{model_dataset.name}", title, notes, rows, clean_metrics)


def build_table3(model_dataset: ModelDataset, clean_metrics: pd.DataFrame) -> Iterator[Table]:
    """Yield Table 3 at the most common sample size, then its comparison with the paper's."""
    clean_metrics = clean_metrics.loc[
        [defense.name != "none" and not defense.revision_index for defense in clean_metrics.defense]
    ]
    if clean_metrics.empty:
        return
    sample_count = clean_metrics.clean_samples.mode().max()
    has_same_size = clean_metrics.clean_samples == sample_count
    omissions = describe_omissions(
        clean_metrics.defense[~has_same_size], "as measured on another number of images"
    )
    clean_metrics = clean_metrics.loc[
        has_same_size, ["defense", *L1_DISTANCE_HEADINGS, "l1_std", "clean_samples"]
    ]
    subtitle = f"{model_dataset.title}, {sample_count:.0f} images"
    title = f"ℓ1 distance between the model's scores and those served: {subtitle}"
    rows = _build_rows(
        clean_metrics,
        L1_DISTANCE_HEADINGS,
        min_distance=clean_metrics.l1_avg.min() if len(clean_metrics) > 1 else nan,
    )
    notes = ["The least mean is in bold."] if len(clean_metrics) > 1 else []
    yield Table(
        f"table3-{model_dataset.name}",
        title,
        notes,
        rows,
        clean_metrics,
        number=3,
        omissions=omissions,
    )
    if model_dataset.dataset == "imagenet":
        yield _build_paper_comparison(f"comparison3-{model_dataset.name}", subtitle, clean_metrics)


def _build_paper_comparison(name: str, subtitle: str, clean_metrics: pd.DataFrame) -> Table:
    published_values = {
        f"paper_{key}": [
            published.get_value("", defense.name, "", key) for defense in clean_metrics.defense
        ]
        for key in L1_DISTANCE_HEADINGS
    }
    clean_metrics = clean_metrics.assign(**published_values)
    rows = _build_rows(
        clean_metrics,
        L1_DISTANCE_HEADINGS
        | {
            f"paper_{key}": f"{heading}, published" for key, heading in L1_DISTANCE_HEADINGS.items()
        },
    )
    for row, record in zip(rows, clean_metrics.itertuples(), strict=True):
        row[L1_DISTANCE_HEADINGS["l1_avg"]] = format_spread(
            record.l1_avg, compute_ci_half_width(record.l1_std, record.clean_samples), 3
        )
    notes = [
        "ℓ1 distance between the model's scores and those served; ± gives a 95% CI. "
        "Published: on 1000 ImageNet images, with SciPy's trust-constr as GCD's solver."
    ]
    return Table(
        name, f"Beside the published figures: {subtitle}", notes, rows, clean_metrics, number=3
    )


def _build_rows(
    clean_metrics: pd.DataFrame, headings: dict[str, str], min_distance: float = nan
) -> list[dict[str, str]]:
    return [
        {"Defense": record["defense"].title}
        | {
            heading: mark_bold(
                format_number(record[key], 2), key == "l1_avg" and record[key] == min_distance
            )
            for key, heading in headings.items()
        }
        for record in clean_metrics.to_dict("records")
    ]
