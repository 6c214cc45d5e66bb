"""Per-attack metrics. Only complete runs count, since the easy images finish first."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from gcdbench.report import published
from gcdbench.report.audit.worst_case import average_clean_metrics
from gcdbench.report.comparison_group import format_threat, format_threat_name
from gcdbench.report.results import CELL_COLUMNS, METRIC_COLUMNS, SETTING_COLUMNS, select_current
from gcdbench.report.tables.method_notes import OVERFLOW_MARK
from gcdbench.report.tables.table import (
    Table,
    format_interval,
    format_number,
    format_range,
    format_spread,
    mark_bold,
)

MIN_FILL_RATIO = 0.75
"""The fraction of its cells that a grid must fill."""
MAX_ATTACK_COLUMNS = 6
"""Attacks that fit across a page, with their queries."""
PROTOCOL_NOTES = {
    "strict": "The strict protocol judges every query, and confirms a success under noise.",
    "paper": "The paper protocol judges one answer for the attack's current point after each step, "
    "and adds one query for each step to the mean.",
}


def aggregate_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Return one row per defense and attack, with means and standard deviations over seeds."""
    runs = select_current(frame, "run")
    groups = (
        runs[runs.complete]
        .astype(dict.fromkeys(METRIC_COLUMNS, float))
        .groupby(CELL_COLUMNS, sort=False)
    )
    standard_deviations = (
        groups[["asr", "avg_queries", "avg_queries_paper"]].std().add_suffix("_sd")
    )
    metadata = groups.agg(seeds=("seed", "size"), record=("record", "first"), runs=("run", list))
    clean_metrics = pd.Series(
        [average_clean_metrics(group) for _, group in groups], metadata.index, object, "price"
    )
    cells = pd.concat(
        [groups[METRIC_COLUMNS].mean(), standard_deviations, metadata, clean_metrics], axis=1
    ).reset_index()
    return cells.assign(
        **{key: [record[key] for record in cells.record] for key in ("loss", "samples", "queries")},
        usual_loss=[record.get("usual_loss", record["loss"]) for record in cells.record],
        protocol=[record["judging"] for record in cells.record],
    )


def build_cell_data(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the scalar columns of `cells`, for a CSV file."""
    cells = cells.sort_values(["defense", "attack"])
    accuracy_drops = cells.price.map(lambda price: price.get("acc_drop"))
    return cells.assign(acc_drop=accuracy_drops).drop(
        columns=["comparison_group", "surrogates", "record", "runs", "price"]
    )


def mark_overflow(text: str, cell: Any) -> str:
    return text + OVERFLOW_MARK * bool(cell.overflowed > 0)


def format_rate(cell: Any) -> str:
    if cell.seeds > 1:
        return format_mean_rate(cell)
    return mark_overflow(format_interval(cell.asr, cell.asr_low, cell.asr_high), cell)


def format_mean_rate(cell: Any) -> str:
    return mark_overflow(format_spread(cell.asr, cell.asr_sd), cell)


def format_queries(cell: Any) -> str:
    """Format the mean queries to success, as the cell's protocol counts them."""
    if cell.protocol == "paper":
        return format_spread(cell.avg_queries_paper, cell.avg_queries_paper_sd, 0)
    return format_spread(cell.avg_queries, cell.avg_queries_sd, 0)


def get_attack_title(cell: Any) -> str:
    return cell.attack.title + "".join(f", {name}" for name, _ in cell.surrogates)


def build_grid_rows(cells: pd.DataFrame) -> list[dict[str, str]]:
    """Build the paper's layout: a row for each defense, with ASR / queries under each attack."""
    rows: dict[Any, dict[str, str]] = {}
    cells = cells.assign(best=cells.groupby(["attack", "surrogates"]).asr.transform("min"))
    for cell in cells.sort_values(["attack", "defense"]).itertuples():
        accuracy_drop_text = format_number(cell.price.get("acc_drop", float("nan")))
        row = rows.setdefault(
            cell.defense, {"Defense": cell.defense.title, "Acc. drop": accuracy_drop_text}
        )
        text = f"{format_mean_rate(cell)} / {format_queries(cell)}"
        is_best = cell.asr == cell.best and cells.defense.nunique() > 1
        row[get_attack_title(cell)] = mark_bold(text, is_best)
    return [rows[defense] for defense in sorted(rows)]


def format_image_count(cells: pd.DataFrame) -> str:
    """Format the number of attacked images, which under `protocol=paper` varies by defense."""
    return format_range(cells.attacked)


def build_grid_notes(cells: pd.DataFrame) -> list[str]:
    notes = [
        f"Each cell: attack success rate in percent of the {format_image_count(cells)} images that "
        "are classified correctly / mean queries to success. Accuracy drop is in points, on "
        "clean images.",
        PROTOCOL_NOTES[cells.protocol.iloc[0]],
    ]
    if cells.defense.nunique() > 1:
        notes.append("The lowest rate is in bold.")
    return notes + build_seed_notes(cells)


def build_seed_notes(cells: pd.DataFrame) -> list[str]:
    if cells.seeds.max() == 1:
        return []
    return [f"Mean ± standard deviation over {format_range(cells.seeds)} seeds."]


def compute_fill_ratio(cells: pd.DataFrame) -> float:
    return len(cells) / (cells.defense.nunique() * len(cells.groupby(["attack", "surrogates"])))


def select_dense_subgrid(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` or, below MIN_FILL_RATIO, their largest subgrid without gaps."""
    return cells if compute_fill_ratio(cells) >= MIN_FILL_RATIO else select_largest_subgrid(cells)


def select_largest_subgrid(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the largest subgrid without gaps that has all the attacks of some defense."""
    attacks_by_defense = cells.groupby("defense").attack.agg(frozenset)
    subgrids = (
        cells[
            cells.attack.isin(attacks) & cells.defense.map(attacks_by_defense).map(attacks.issubset)
        ]
        for attacks in attacks_by_defense
    )
    return max(subgrids, key=len)


def drop_early_stopping_artifacts(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop isolated runs that are complete only because early stopping never stopped them."""
    retained_frames = [cells[:0]]
    for _, group in cells.groupby(SETTING_COLUMNS):
        subgrid = select_dense_subgrid(group)
        # `race` lists the attacks that a run shared early stopping with.
        peer_counts = group.record.map(lambda record: len(record.get("race", [])))
        keep_mask = group.index.isin(subgrid.index) & (peer_counts <= 2 * subgrid.attack.nunique())
        retained_frames.append(group[keep_mask | (peer_counts == 0)])
    return pd.concat(retained_frames)


def group_additional_attacks(cells: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the name, title and cells of each setting that has an attack outside Table 1."""
    groups = drop_early_stopping_artifacts(cells).groupby(SETTING_COLUMNS)
    for (comparison_group, norm, eps), group in groups:
        if any(attack.name not in published.ATTACKS for attack in group.attack):
            yield (
                f"{comparison_group.name}-{format_threat_name(norm, eps)}",
                f"{comparison_group.title}, {format_threat(norm, eps)}",
                group,
            )


def build_attack_table(name: str, title: str, cells: pd.DataFrame) -> Table:
    """Lay out `cells` as a grid, transposed if it is wide, or as a list if it is sparse."""
    cells = cells.sort_values(["defense", "attack"])
    notes = [
        f"The attack success rate (ASR) is over the {format_image_count(cells)} attacked images."
    ]
    notes += build_seed_notes(cells)
    if compute_fill_ratio(cells) < MIN_FILL_RATIO:
        rows = [
            {
                "Defense": cell.defense.title,
                "Attack": get_attack_title(cell),
                "ASR, %": format_rate(cell),
            }
            | {"Mean queries to success": format_queries(cell)}
            for cell in cells.itertuples()
        ]
    elif cells.attack.nunique() > MAX_ATTACK_COLUMNS:
        rows = [
            {"Attack": get_attack_title(next(attack_cells.itertuples()))}
            | {cell.defense.title: format_mean_rate(cell) for cell in attack_cells.itertuples()}
            for _, attack_cells in cells.groupby(["attack", "surrogates"])
        ]
    else:
        rows, notes = build_grid_rows(cells), build_grid_notes(cells)
    return Table(
        f"attacks-{name}", f"Each attack alone: {title}", notes, rows, build_cell_data(cells)
    )
