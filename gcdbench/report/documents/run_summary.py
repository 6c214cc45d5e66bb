"""summary.csv, with one row per complete run, and the warnings that qualify the results."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from gcdbench.report.results import METRIC_COLUMNS, load_results_frame, select_current
from gcdbench.report.tables.table import EXPERIMENTAL_NOTE, format_csv
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.records import Record
from gcdbench.storage.store import Store


def write_summary(store: Store) -> pd.DataFrame:
    """Write summary.csv and return the results frame. The lock prevents a stale overwrite."""
    with store.lock():
        frame, path = load_results_frame(store), store.root / "summary.csv"
        if len(rows := build_run_summary(frame)):
            write_atomic(path, format_csv(rows))
        else:
            path.unlink(missing_ok=True)
    return frame


def collect_warnings(frame: pd.DataFrame) -> Iterator[str]:
    """Yield warnings on queries outside the ε-ball, experimental defenses and live models."""
    runs = select_current(frame, "run")
    for attack, group in runs.groupby("attack"):
        row_frames = [
            result.run.rows
            for result in group.itertuples()
            if not result.record.get("probes_outside")
        ]
        if outside_count := sum(run_rows.outside.sum() for run_rows in row_frames):
            query_count = sum(run_rows.queries.sum() for run_rows in row_frames)
            yield (
                f"{attack.title} sent {outside_count} of its {query_count} queries outside the "
                "ε-ball, where none can succeed, so the defenses may look stronger than they are. "
                "It should clip its points, or declare probes_outside."
            )
    if titles := [defense.title for defense in sorted(set(runs.defense)) if defense.experimental]:
        yield f"These results include {'; '.join(titles)}. {EXPERIMENTAL_NOTE}"
    for model_dataset, group in runs.groupby("model_dataset"):
        if dates := sorted(
            {record["created"][:10] for record in group.record if record["model"].get("live")}
        ):
            period_text = f"on {dates[0]}" if len(dates) == 1 else f"from {dates[0]} to {dates[-1]}"
            yield (
                f"{model_dataset.title}: this is a live service, "
                f"as it answered {period_text} (UTC)."
            )


def build_run_summary(frame: pd.DataFrame) -> pd.DataFrame:
    rows = [_build_summary_row(row) for row in frame[frame.complete].itertuples()]
    return pd.DataFrame(sorted(rows, key=lambda row: row["run"]))


def _build_summary_row(result: Any) -> Record:
    record, methods = result.record, {"defense": result.defense, "attack": result.attack}
    change_descriptions = (
        f"{group}: {', '.join(label.details)}" for group, label in methods.items() if label.details
    )
    return {
        **record["names"],
        **{key: record[key] for key in ("loss", "samples", "queries", "seed", "targeted")},
        **record["threat"],
        **{key: getattr(result, key) for key in METRIC_COLUMNS},
        "acc_drop": result.price.get("acc_drop"),
        "clean_samples": record["clean_samples"],
        "bits": record.get("bits"),
        "surrogates": " ".join(name for name, _ in result.surrogates),
        "current": result.current
        and not (
            result.model_dataset.earlier
            or result.defense.revision_index
            or result.attack.revision_index
        ),
        "changes": "; ".join(change_descriptions),
        "computed_on": "; ".join(record.get("computed_on", [])),
        "run": result.run.directory.name,
        "experimental": result.defense.experimental,
        "protocol": record["judging"],
        "solver": result.defense.solver,
    }
