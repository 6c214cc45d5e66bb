"""The paper's Tables 1, 2 and 4 in its own layout."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd

from gcdbench.report import published
from gcdbench.report.comparison_group import ComparisonGroup, format_threat
from gcdbench.report.naming import MethodLabel
from gcdbench.report.results import select_current
from gcdbench.report.tables.rates import (
    build_cell_data,
    build_grid_notes,
    build_grid_rows,
    select_dense_subgrid,
)
from gcdbench.report.tables.table import Table, describe_omissions, format_number, mark_bold
from gcdbench.storage.records import Record

MAX_ADAPTIVE_HEADING = "Max(EOT, Pendulum)"
OMISSION_REASON = "for lack of complete runs with these images, queries and attack settings"


@dataclass
class PaperTable:
    number: int
    cells: pd.DataFrame
    omissions: list[str] = field(default_factory=list)
    has_size_in_name: bool = False

    @property
    def comparison_group(self) -> ComparisonGroup:
        return self.cells.comparison_group.iloc[0]

    @property
    def name(self) -> str:
        group = self.comparison_group
        return f"{self.number}-{group.name if self.has_size_in_name else group.series}"

    @property
    def title(self) -> str:
        attack_type = "Adaptive" if self.number == 4 else "Black-box"
        return f"{attack_type} attacks on {self.comparison_group.title}"

    @property
    def adaptive_mask(self) -> pd.Series:
        return _get_attack_mask(self.cells, published.ADAPTIVE_ATTACKS)

    @property
    def paper_threat_mask(self) -> pd.Series:
        """Which cells have the paper's perturbation budget."""
        is_paper_threat = partial(
            published.is_paper_threat, self.comparison_group.model_dataset.dataset
        )
        return pd.Series(map(is_paper_threat, self.cells.norm, self.cells.eps), self.cells.index)

    @property
    def threat_note(self) -> str:
        threats = sorted(set(map(format_threat, self.cells.norm, self.cells.eps)))
        return f"Perturbation budgets: {', '.join(threats)}."

    def build_table(self) -> Table:
        notes = [*build_grid_notes(self.cells), self.threat_note, *self.describe_unbilled_calls()]
        rows = build_grid_rows(self.cells)
        if self.number == 4 and len(rates := get_max_adaptive_rate(self.cells, "asr")):
            for row, rate in zip(rows, rates, strict=True):
                is_best = rate == rates.min() and len(rows) > 1
                row[MAX_ADAPTIVE_HEADING] = mark_bold(format_number(rate), is_best)
        table_data = build_cell_data(self.cells)
        return Table(
            f"table{self.name}",
            self.title,
            notes,
            rows,
            table_data,
            number=self.number,
            omissions=self.omissions,
        )

    def describe_unbilled_calls(self) -> Iterator[str]:
        for attack, attack_cells in self.cells.groupby("attack"):
            rows = pd.concat(run.rows for runs in attack_cells.runs for run in runs)
            if call_count := rows.unbilled[rows.attacked].fillna(0).sum():
                calls_per_image = call_count / rows.attacked.sum()
                yield (
                    f"{attack.title} also makes {calls_per_image:.0f} calls per image "
                    f"outside the budget."
                )


def build_paper_tables(
    frame: pd.DataFrame,
    cells: pd.DataFrame,
    sample_count: int | None = None,
    query_budget: int | None = None,
) -> list[PaperTable]:
    """Return each table for each model: with most of the paper's cells, and then the largest.

    A table of another size follows it if that has a defense which it lacks. If over a quarter of a
    table would be gaps, it shrinks to the largest part without any. Of an attack's variants it
    takes the one nearest to its config. An audit's Square cells alone make no Table 1.

    Args:
        frame: The results frame.
        cells: Its aggregated cells.
        sample_count: If given, only tables of this many images are considered.
        query_budget: If given, only tables of this budget are considered.
    """
    tables_by_name = defaultdict[str, list[PaperTable]](list)
    for table in sorted(_iterate_candidate_tables(frame, cells), key=_get_table_size)[::-1]:
        group, selected_tables = table.comparison_group, tables_by_name[table.name]
        if sample_count not in (None, group.samples) or query_budget not in (None, group.queries):
            continue
        shown_defenses = {defense for other in selected_tables for defense in other.cells.defense}
        if not selected_tables or _select_latest(table.cells.defense) - shown_defenses:
            omissions = describe_omissions(_find_omitted_defenses(table, frame), OMISSION_REASON)
            selected_tables.append(
                replace(table, omissions=omissions, has_size_in_name=bool(selected_tables))
            )
    return [table for name in sorted(tables_by_name) for table in tables_by_name[name]]


def _find_omitted_defenses(table: PaperTable, frame: pd.DataFrame) -> set[MethodLabel]:
    """Return the defenses without a row that faced the table's attacks, other than in an audit."""
    runs = select_current(frame, "run")
    attack_names = published.ADAPTIVE_ATTACKS if table.number == 4 else published.ATTACKS
    runs = runs[_get_attack_mask(runs, attack_names)]
    defenses = (
        run.defense
        for run in runs.itertuples()
        if run.comparison_group.series == table.comparison_group.series
        and not _is_audit_run(run.record)
    )
    return _select_latest(defenses) - set(table.cells.defense)


def _is_audit_run(record: Record) -> bool:
    return not {*record.get("race", [])} <= {*published.ATTACKS, *published.ADAPTIVE_ATTACKS}


def _select_latest(defenses: Iterable[MethodLabel]) -> set[MethodLabel]:
    return {defense for defense in defenses if not defense.revision_index}


def _iterate_candidate_tables(frame: pd.DataFrame, cells: pd.DataFrame) -> Iterator[PaperTable]:
    runs = select_current(frame, "run")
    is_paper_attack = _get_attack_mask(runs, published.ATTACKS + published.ADAPTIVE_ATTACKS)
    for comparison_group, group_cells in cells.groupby("comparison_group"):
        standard_cells = _select_cells(group_cells, published.ATTACKS)
        adaptive_cells = _select_cells(group_cells, published.ADAPTIVE_ATTACKS)
        is_audited = standard_cells.defense.isin(
            runs.defense[(runs.comparison_group == comparison_group) & ~is_paper_attack]
        ).all()
        if len(standard_cells) and not (
            is_audited and {attack.name for attack in standard_cells.attack} == {"square_linf"}
        ):
            is_imagenet = comparison_group.model_dataset.dataset == "imagenet"
            yield PaperTable(2 if is_imagenet else 1, select_dense_subgrid(standard_cells))
        if len(adaptive_cells):
            related_cells = group_cells[
                group_cells.defense.isin(adaptive_cells.defense)
                & group_cells.eps.isin(adaptive_cells.eps)
            ]
            table4_cells = pd.concat(
                [_select_cells(related_cells, ["square_linf"]), adaptive_cells]
            )
            yield PaperTable(4, select_dense_subgrid(table4_cells))


def _select_cells(cells: pd.DataFrame, attack_names: list[str]) -> pd.DataFrame:
    """Select each attack's variant with fewest overrides, and each defense's latest revision."""
    columns = []
    for name in attack_names:
        attack_cells = cells.loc[
            [attack.name == name and not attack.revision_index for attack in cells.attack]
        ]
        variants = [variant for _, variant in attack_cells.groupby(["attack", "eps"], sort=False)]
        columns += sorted(variants, key=_count_overrides)[:1]
    selected_cells = pd.concat([cells[:0], *columns])
    latest_defenses = {
        defense.sort_key[:-1]: defense for defense in sorted(selected_cells.defense, reverse=True)
    }
    return selected_cells[selected_cells.defense.isin(latest_defenses.values())]


def _count_overrides(cells: pd.DataFrame) -> int:
    """Count the attack's settings that differ from its config's, including eps."""
    return len(cells.record.iloc[0]["changed_settings"].get("attack", {}))


def _get_table_size(table: PaperTable) -> tuple[int, int, int]:
    method_pairs = zip(table.cells.defense, table.cells.attack, strict=True)
    paper_cells = {
        (defense.name, attack.name)
        for defense, attack in method_pairs
        if defense.name in published.DEFENSES
    }
    return len(paper_cells), table.comparison_group.samples, table.comparison_group.queries


def _get_attack_mask(results: pd.DataFrame, attack_names: list[str]) -> pd.Series:
    return results.attack.map(lambda attack: attack.name in attack_names).astype(bool)


def get_max_adaptive_rate(cells: pd.DataFrame, rate_column: str) -> pd.Series:
    """Return each defense's maximum over both adaptive attacks; empty if any lacks one."""
    rates = (
        cells[rate_column]
        .where(_get_attack_mask(cells, published.ADAPTIVE_ATTACKS))
        .groupby(cells.defense)
    )
    return (
        rates.max()
        if (rates.count() == len(published.ADAPTIVE_ATTACKS)).all()
        else cells[rate_column][:0]
    )
