"""Aggregate agreement between a measured table and the published one."""

from math import nan

import pandas as pd

from gcdbench.report.statistics import SIGNIFICANCE_LEVEL, run_two_proportion_test
from gcdbench.report.tables.method_notes import build_method_notes
from gcdbench.report.tables.table import MISSING_VALUE, TableRows, format_number
from gcdbench.storage.records import Record

LARGEST_GAP_COUNT = 5
MIN_RANKED_DEFENSES = 3
NOTE_TEMPLATE = (
    "Agree: cells whose two rates do not differ at the 5% level, by a two-proportion z-test on our "
    "attacked images and their {count}. Gap: our rate less theirs, in points. "
    "Rank correlation: Spearman's, over the defenses without the undefended model; for all "
    "attacks, the mean. Same best: the defense with their lowest rate has ours too, alone or tied."
)


def compute_agreement(
    cells: pd.DataFrame, published_count: int
) -> tuple[list[str], TableRows, pd.DataFrame]:
    """Return notes, rows and data: one row per attack, and a total.

    Args:
        cells: Measured cells, each with its `paper_asr`.
        published_count: The number of images that the paper attacked.
    """
    p_values = [
        run_two_proportion_test(
            cell.asr / 100, cell.attacked, cell.paper_asr / 100, published_count
        )
        if cell.attacked
        else nan
        for cell in cells.itertuples()
    ]
    attack_metrics = pd.DataFrame(
        {"attack": attack.title} | _compare_column(attack_cells)
        for attack, attack_cells in cells.assign(p=p_values)
        .sort_values("defense")
        .groupby("attack")
    )
    agreement_frame = pd.concat(
        [attack_metrics, pd.DataFrame([_aggregate_attacks(attack_metrics)])],
        ignore_index=True,
    )
    rows = [
        {
            "Attack": record.attack,
            "Agree": f"{record.agreeing} of {record.cells} ({record.agreeing / record.cells:.0%})",
            "Mean gap": f"{record.gap:+z.1f}",
            "Mean size of gap": format_number(record.absolute_gap),
            "Rank correlation": format_number(record.rank_correlation, 2),
            "Same best": f"{record.same_best} of {record.ranked}"
            + f", {record.tied} tied" * bool(record.tied),
            "Our best": record.our_best or MISSING_VALUE,
            "Their best": record.their_best or MISSING_VALUE,
        }
        for record in agreement_frame.itertuples()
    ]
    largest_gaps = cells.loc[(cells.asr - cells.paper_asr).abs().nlargest(LARGEST_GAP_COUNT).index]
    descriptions = (
        f"{cell.defense.title} under {cell.attack.title}, {cell.asr:.1f} vs {cell.paper_asr:.1f}"
        for cell in largest_gaps.itertuples()
    )
    notes = [f"Furthest off, ours vs theirs: {'; '.join(descriptions)}."]
    return (
        [*notes, NOTE_TEMPLATE.format(count=published_count), *build_method_notes(cells)],
        rows,
        agreement_frame,
    )


def _compare_column(cells: pd.DataFrame) -> Record:
    rate_differences = cells.asr - cells.paper_asr
    # The undefended model comes last in any ranking, so it would inflate the correlation.
    defended_cells = cells.loc[[defense.name != "none" for defense in cells.defense]]
    measured_rates, published_rates = defended_cells.asr, defended_cells.paper_asr
    our_best_titles, their_best_titles = [
        [defense.title for defense in defended_cells.defense[rates == rates.min()]]
        for rates in (measured_rates, published_rates)
    ]
    has_same_best = set(their_best_titles) <= set(our_best_titles)
    is_rankable = len(measured_rates) >= MIN_RANKED_DEFENSES and measured_rates.nunique() > 1
    return {
        "cells": len(cells),
        "agreeing": (cells.p >= SIGNIFICANCE_LEVEL).sum(),
        "gap": rate_differences.mean(),
        "absolute_gap": rate_differences.abs().mean(),
        "rank_correlation": measured_rates.rank().corr(published_rates.rank())
        if is_rankable
        else nan,
        "ranked": int(len(measured_rates) > 1),
        "same_best": int(has_same_best and len(measured_rates) > 1),
        "tied": int(has_same_best and len(our_best_titles) > 1),
        "our_best": "; ".join(our_best_titles),
        "their_best": "; ".join(their_best_titles),
    }


def _aggregate_attacks(attack_metrics: pd.DataFrame) -> Record:
    rate_differences = (
        attack_metrics[["gap", "absolute_gap"]].mul(attack_metrics.cells, axis=0).sum()
        / attack_metrics.cells.sum()
    )
    return {
        "attack": "All",
        "our_best": "",
        "their_best": "",
        **attack_metrics[["cells", "agreeing", "ranked", "same_best", "tied"]].sum(),
        **rate_differences,
        "rank_correlation": attack_metrics.rank_correlation.mean(),
    }
