"""The paper's Tables 1, 2 and 4 with measured values beside the published ones."""

from collections.abc import Iterator
from math import isnan

import pandas as pd

from gcdbench.report import published
from gcdbench.report.tables.paper.agreement import compute_agreement
from gcdbench.report.tables.paper.layout import (
    MAX_ADAPTIVE_HEADING,
    PaperTable,
    get_max_adaptive_rate,
)
from gcdbench.report.tables.rates import (
    PROTOCOL_NOTES,
    build_cell_data,
    build_seed_notes,
    format_queries,
    format_rate,
    mark_overflow,
)
from gcdbench.report.tables.table import (
    MISSING_VALUE,
    Table,
    TableRows,
    describe_omissions,
    format_number,
    mark_bold,
)

PAPER_MODELS = {
    "resnet18": "ResNet-18 on 1000 CIFAR-10 images",
    "resnet50": "ResNet-50 on 1000 ImageNet images",
    "vit_b16": "ViT-B/16 on 1000 ImageNet images",
}
SUMMARY_NOTE = "Each cell: our attack success rate in percent vs the published one."
DETAIL_NOTE = (
    "Each cell: attack success rate in percent, with a 95% confidence interval in parentheses / "
    "mean queries to success."
)
STRICT_NOTE = (
    "The published values follow another protocol, whose means also include one query for each "
    "step. To compare like with like, run with protocol=paper."
)


def build_paper_comparison(table: PaperTable) -> Iterator[Table]:
    """Yield the summary and agreement tables if there are several defenses, then the details."""
    model_dataset, cells = table.comparison_group.model_dataset, table.cells
    model = published.get_paper_model(model_dataset.dataset, model_dataset.model, table.number)
    cells = cells[table.paper_threat_mask]
    for key in ("asr", "avg_queries"):
        pairs = zip(cells.defense, cells.attack, strict=True)
        published_values = [
            published.get_value(model, defense.name, attack.name, key) for defense, attack in pairs
        ]
        cells = cells.assign(**{f"paper_{key}": published_values})
    # The plain Square beside our Table 4 is from their Table 2.
    is_in_paper_table = table.adaptive_mask[table.paper_threat_mask] | (table.number < 4)
    published_cells = cells[cells.paper_asr.notna() & is_in_paper_table]
    if published_cells.empty or table.comparison_group.targeted:
        return

    unpublished_defenses = set(cells.defense) - set(published_cells.defense)
    omissions = describe_omissions(unpublished_defenses, "for lack of published values")
    other_attacks = table.cells.attack[~table.paper_threat_mask]
    omissions += describe_omissions(other_attacks, "since its ε is not the paper's")

    def create_table(
        kind: str, title: str, notes: list[str], rows: TableRows, table_data: pd.DataFrame
    ) -> Table:
        source_note = (
            f"Published: the paper's {PAPER_MODELS[str(model)]}, with 1000 queries and SciPy's "
            "trust-constr as GCD's solver."
        )
        name, title = kind + table.name, f"{title}: {table.comparison_group.title}"
        protocol = table.comparison_group.protocol
        notes = [
            *notes,
            *omissions,
            PROTOCOL_NOTES[protocol],
            *[STRICT_NOTE] * (protocol == "strict"),
        ]
        return Table(name, title, [*notes, source_note], rows, table_data, number=table.number)

    cells = cells[cells.defense.isin(published_cells.defense)]
    default_defenses = {
        defense.name: defense
        for defense in sorted(
            published_cells.defense, key=lambda defense: -len(defense.label_settings)
        )
    }
    if len(default_defenses) > 1:
        default_cells = cells[cells.defense.isin(default_defenses.values())]
        notes = [SUMMARY_NOTE, "Our lowest is in bold.", table.threat_note]
        yield create_table(
            "beside",
            "Ours vs published",
            notes,
            _build_summary_rows(default_cells),
            build_cell_data(default_cells),
        )
        agreement = compute_agreement(
            default_cells[default_cells.index.isin(published_cells.index)],
            published.ATTACKED_COUNTS[str(model)],
        )
        yield create_table("agreement", "Agreement with the paper", *agreement)
    rows = [
        row
        for _, defense_cells in cells.groupby("defense")
        for row in _build_detail_rows(defense_cells)
    ]
    notes = [DETAIL_NOTE, *table.describe_unbilled_calls(), *build_seed_notes(cells)]
    yield create_table(
        "comparison", "Beside the published figures", notes, rows, build_cell_data(cells)
    )


def _build_summary_rows(cells: pd.DataFrame) -> TableRows:
    rows = {defense: {"Defense": defense.title} for defense in sorted(cells.defense)}
    rate_columns = ["asr", "paper_asr"]
    columns = {
        attack.title: attack_cells.set_index("defense")[[*rate_columns, "overflowed"]]
        for attack, attack_cells in cells.groupby("attack")
    }
    columns[MAX_ADAPTIVE_HEADING] = pd.DataFrame(
        {key: get_max_adaptive_rate(cells, key) for key in rate_columns}
    ).assign(overflowed=0)
    for heading, rates in columns.items():
        for cell in rates.itertuples():
            measured_text = mark_overflow(format_number(cell.asr), cell)
            text = f"{measured_text} vs {format_number(cell.paper_asr)}"
            rows[cell.Index][heading] = mark_bold(text, cell.asr == rates.asr.min())
    return list(rows.values())


def _build_detail_rows(cells: pd.DataFrame) -> TableRows:
    measured_row = {"Defense": cells.defense.iloc[0].title, "Source": "ours"}
    published_row = {"Defense": "", "Source": "published"}
    for cell in cells.sort_values("attack").itertuples():
        heading = cell.attack.title
        measured_row[heading] = f"{format_rate(cell)} / {format_queries(cell)}"
        published_text = f"{cell.paper_asr:.1f} / {cell.paper_avg_queries:.0f}"
        published_row[heading] = MISSING_VALUE if isnan(cell.paper_asr) else published_text
    for row, key in ((measured_row, "asr"), (published_row, "paper_asr")):
        row.update(
            (MAX_ADAPTIVE_HEADING, format_number(rate))
            for rate in get_max_adaptive_rate(cells, key)
        )
    return [measured_row, published_row]
