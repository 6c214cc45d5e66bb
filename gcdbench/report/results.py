"""The one frame that every table and figure is a function of: a row for each stored record."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from gcdbench.report.comparison_group import ComparisonGroup, ModelDataset, build_model_dataset
from gcdbench.report.naming import label_methods
from gcdbench.storage.archive import ARCHIVE_SUFFIX, read_archive
from gcdbench.storage.manifest import PROTOCOL_VERSION, Manifest, get_last_used_time
from gcdbench.storage.records import Record
from gcdbench.storage.rows import rows_to_frame, summarize_rows
from gcdbench.storage.store import Run, Store

METRIC_COLUMNS = list(summarize_rows(rows_to_frame([])))
SETTING_COLUMNS = ["comparison_group", "norm", "eps"]
CELL_COLUMNS = [*SETTING_COLUMNS, "defense", "attack", "surrogates"]
RESULT_COLUMNS = ["kind", *CELL_COLUMNS, "seed"]
BASE_COLUMNS = [
    *RESULT_COLUMNS,
    "model_dataset",
    "record",
    "run",
    "price",
    "has_all_rows",
    "complete",
    "undefended",
]


def load_results_frame(source: Store | list[Run]) -> pd.DataFrame:
    if isinstance(source, Store):
        return build_results_frame(*_read_results(source))
    return build_results_frame(source)


def _read_results(store: Store) -> tuple[list[Run], list[Manifest]]:
    """Return the runs and the records of a store, and those of the archives in its directory."""
    runs = {run.directory.name: run for run in store.read_runs()}
    records = [*store.read_records("clean"), *store.read_records("angles")]
    for archive in store.read(store.root.glob(f"*{ARCHIVE_SUFFIX}"), read_archive).values():
        runs = {path.name: run for path, run in archive.runs.items()} | runs
        records += (record for path, record in archive.manifests.items() if path.suffix == ".json")
    return list(runs.values()), records


def build_results_frame(runs: Iterable[Run], records: Iterable[Manifest] = ()) -> pd.DataFrame:
    """Return one row per result, newest first. Only complete runs have `METRIC_COLUMNS`.

    `kind` is run, price or angles. Of rows with equal `RESULT_COLUMNS`, as after `rerun=true`, the
    newest is `current`, unless a later audit has superseded it.
    """
    record_run_pairs = [
        *((run.manifest, run) for run in runs),
        *((record, None) for record in records),
    ]
    record_run_pairs.sort(key=lambda pair: get_last_used_time(pair[0]), reverse=True)
    rows = [_build_row(record, run) for record, run in record_run_pairs]
    for group_rows in _group_rows(rows, lambda record: record["names"]["dataset"]):
        _assign_methods(group_rows, "model")
    for group_rows in _group_rows(
        rows, lambda r: (r["names"]["dataset"], r["names"]["model"], r["model"])
    ):
        _assign_methods(group_rows, "defense")
        _assign_methods([row for row in group_rows if "attack" in row["record"]], "attack")
        _assign_comparison_groups(group_rows)
    frame = pd.DataFrame(rows, columns=[*BASE_COLUMNS, *METRIC_COLUMNS]).astype({"eps": float})
    frame = frame.astype(dict.fromkeys(("has_all_rows", "complete", "undefended"), bool))
    rerun_times = frame.record.map(lambda record: record["rerun"])
    sorted_frame = frame.loc[rerun_times.sort_values(ascending=False, kind="stable").index]
    candidate_rows = sorted_frame.loc[[not record["superseded"] for record in sorted_frame.record]]
    frame = frame.assign(
        current=frame.index.isin(candidate_rows.drop_duplicates(RESULT_COLUMNS).index)
    )
    return frame.assign(price=_select_latest_utility_costs(frame))


def select_current(frame: pd.DataFrame, kind: str) -> pd.DataFrame:
    return frame[frame.current & (frame.kind == kind)]


def _select_latest_utility_costs(frame: pd.DataFrame) -> pd.Series:
    """Return each current run's latest utility cost on the same images, even if it is newer."""

    def get_utility_cost_key(row: Any) -> tuple[object, ...]:
        record = row.run.clean_record if row.run else row.record
        return (
            row.model_dataset,
            row.defense,
            row.seed,
            record.get("dataset"),
            record.get("samples"),
        )

    latest_costs = {
        get_utility_cost_key(row): row.price for row in select_current(frame, "price").itertuples()
    }
    utility_costs = [
        latest_costs.get(get_utility_cost_key(row), row.price) if row.current else row.price
        for row in frame.itertuples()
    ]
    return pd.Series(utility_costs, frame.index, object)


def _build_row(record: Manifest, run: Run | None) -> Record:
    is_complete = bool(run and run.complete)
    return {
        "kind": "run" if run else "price" if "price" in record else "angles",
        "record": record,
        "run": run,
        "price": run.price if run else record.get("price", {}),
        "seed": record["seed"],
        "undefended": record["defense"]["class"] == "NoDefense",
        "surrogates": tuple(
            sorted(
                (surrogate["name"], surrogate["weights"])
                for surrogate in record.get("surrogates") or []
            )
        ),
        "has_all_rows": bool(run and run.has_all_rows),
        "complete": is_complete,
        **record.get("threat", {}),
        **(summarize_rows(run.rows) if run and is_complete else {}),
    }


def _group_rows(
    rows: list[Record], key_function: Callable[[Record], object]
) -> Iterable[list[Record]]:
    groups = defaultdict(list)
    for row in rows:
        groups[json.dumps(key_function(row["record"]), sort_keys=True)].append(row)
    return groups.values()


def _assign_methods(rows: list[Record], group: str) -> None:
    labels = label_methods([row["record"] for row in rows], group)
    for row, label in zip(rows, labels, strict=True):
        row[group] = label


def _assign_comparison_groups(rows: list[Record]) -> None:
    """Assign one model's rows to comparison groups, separately for each protocol and image set."""
    latest_version = max(row["record"]["protocol"] for row in rows)
    for same_size_rows in _group_rows(
        rows, lambda r: (r["protocol"], r["samples"], r.get("images"))
    ):
        directories: list[str | None] = []
        for same_image_rows in _group_rows(same_size_rows, lambda record: record["dataset"]):
            newest_record, model = same_image_rows[0]["record"], same_image_rows[0]["model"]
            directory = newest_record["sources"].get("dataset")
            model_dataset = build_model_dataset(
                newest_record, model, directory, directories.count(directory)
            )
            model_dataset = _label_protocol(
                model_dataset, newest_record["protocol"], latest_version
            )
            directories.append(directory)
            for row in same_image_rows:
                settings: Any = (
                    row["record"].get(key) or 0 for key in ("queries", "targeted", "bits")
                )
                queries, targeted, bits = settings
                protocol = row["record"]["judging"] if row["kind"] == "run" else ""
                row |= {
                    "model_dataset": model_dataset,
                    "comparison_group": ComparisonGroup(
                        model_dataset, newest_record["samples"], queries, targeted, bits, protocol
                    ),
                }


def _label_protocol(
    model_dataset: ModelDataset, protocol_version: int, latest_version: int
) -> ModelDataset:
    """Label an earlier protocol version. File names change only where a later one is stored too."""
    if protocol_version < PROTOCOL_VERSION:
        model_dataset = replace(
            model_dataset, title=f"{model_dataset.title} (protocol version {protocol_version})"
        )
    if protocol_version < latest_version:
        model_dataset = replace(
            model_dataset, name=f"{model_dataset.name}-protocol{protocol_version}"
        )
    return model_dataset
