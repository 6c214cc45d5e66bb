"""Each of the paper's tables beside ours, and a sentence on whether it reproduces."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

import pandas as pd

from gcdbench.report import published
from gcdbench.report.comparison_group import ModelDataset
from gcdbench.report.documents.data import ReportData
from gcdbench.report.overview.selection import Candidate, Sources
from gcdbench.report.statistics import compute_ci_half_width
from gcdbench.report.tables.clean import L1_DISTANCE_HEADINGS, build_table3, group_clean_metrics
from gcdbench.report.tables.paper.comparison import build_paper_comparison
from gcdbench.report.tables.paper.layout import PaperTable
from gcdbench.report.tables.table import Table

MIN_AGREEING_FRACTION = 0.9
"""A test at the 5% level rejects one cell in 20 by chance."""
MIN_ATTACKED_COUNT = 30
PUBLISHED_ROUNDING_ERROR = 0.005
RULE_NOTE = (
    "A cell agrees if a test at the 5% level cannot tell it from the paper's, so small runs agree "
    f"easily. A table reproduces if {MIN_AGREEING_FRACTION:.0%} of its cells agree, and in its "
    "best defense if the paper's is ours alone in most columns."
)


@dataclass
class Reproduction:
    """One of our tables beside the paper's."""

    table: Table
    model_dataset: ModelDataset
    protocol: str
    """Empty for Table 3, which judges no success."""
    setting: str
    """Its images, budget and protocol."""
    outcome: str
    agreement: str = ""
    """How many cells agree; empty if the run is too small or too unlike the paper's to tell."""
    ranking: str = ""
    """In how many columns the best defense is the paper's; empty if there is no ranking."""

    @property
    def short_title(self) -> str:
        return f"{self.model_dataset.model_title}, {self.setting}"


def list_reproductions(sources: Sources, number: int) -> list[Candidate[Reproduction]]:
    """List each stored version of Table `number`."""
    return [
        candidate
        for link, report_data in sources.items()
        for candidate in (
            _compare_shifts(link, report_data)
            if number == 3
            else _compare_rates(link, report_data, number)
        )
    ]


def _compare_rates(
    link: str, report_data: ReportData, number: int
) -> Iterator[Candidate[Reproduction]]:
    for source in report_data.paper_tables:
        if source.number != number or not source.paper_threat_mask.all():
            continue
        group = source.comparison_group
        is_preferred = _has_paper_architecture(group.model_dataset, number)
        tables = {t.name.removesuffix(source.name): t for t in build_paper_comparison(source)}
        budget_text = f", {group.queries} queries" * (group.queries != published.QUERY_BUDGET)
        setting = f"{group.samples} images{budget_text}, {group.protocol} protocol"
        if "beside" in tables:
            table, total = tables["beside"], tables["agreement"].data.iloc[-1]
            cell_count, conclusions = total.cells, _judge_agreement(source, total)
        elif tables and is_preferred:
            table = tables["comparison"]
            cell_count, conclusions = len(table.data), {"outcome": "is not settled by one defense"}
        else:
            continue
        yield Candidate(
            Reproduction(table, group.model_dataset, group.protocol, setting, **conclusions),
            link,
            is_preferred and "beside" in tables,
            size=(cell_count, group.samples, group.queries),
            recency=(source.cells.record.iloc[0]["protocol"], group.protocol == "paper"),
        )


def _judge_agreement(source: PaperTable, total: pd.Series) -> dict[str, str]:
    """Put the `total` row of an agreement table into words, as fields of a `Reproduction`."""
    if (query_budget := source.comparison_group.queries) != published.QUERY_BUDGET:
        return {"outcome": f"is not settled by a run with {query_budget} queries"}
    if (attacked_count := source.cells.attacked.min()) < MIN_ATTACKED_COUNT:
        return {"outcome": f"is not settled by {attacked_count:.0f} attacked images"}
    if total.agreeing / total.cells >= MIN_AGREEING_FRACTION:
        outcome = "reproduces"
    elif 2 * (total.same_best - total.tied) > total.ranked:
        outcome = "reproduces in its best defense, not in its rates"
    elif 2 * total.same_best > total.ranked:
        outcome = "does not reproduce in its rates, and ties leave its best defense open"
    else:
        outcome = "does not reproduce"
    tie_suffix = f", {total.tied} of them tied" if total.tied else ""
    ranking = f"best defense is also ours in {total.same_best} of {total.ranked} columns"
    return {
        "outcome": outcome,
        "agreement": f"{total.agreeing} of {total.cells} cells agree, with a mean gap of "
        f"{total.absolute_gap:.1f} points",
        "ranking": ranking + tie_suffix if total.ranked else "",
    }


def _has_paper_architecture(model_dataset: ModelDataset, number: int) -> bool:
    return model_dataset.model.removesuffix("_timm") == published.TABLE_MODELS[number]


def _compare_shifts(link: str, report_data: ReportData) -> Iterator[Candidate[Reproduction]]:
    frame = report_data.frame[report_data.frame.current]
    for model_dataset, clean_metrics in group_clean_metrics(frame):
        if not _has_paper_architecture(model_dataset, 3):
            continue
        for table in list(build_table3(model_dataset, clean_metrics))[1:]:
            is_default = [not defense.label_settings for defense in table.data.defense]
            shifts = table.data.loc[is_default].dropna(subset="paper_l1_avg")
            if shifts.empty:
                continue
            sample_count = int(shifts.clean_samples.iloc[0])
            rows, agreeing_titles = [], []
            for shift in shifts.to_dict("records"):
                cells = {
                    heading: f"{shift[key]:.2f} vs {shift[f'paper_{key}']:.2f}"
                    for key, heading in L1_DISTANCE_HEADINGS.items()
                }
                rows.append({"Defense": shift["defense"].title} | cells)
                # The paper gives no deviation, so its mean is taken to have ours.
                tolerance = compute_ci_half_width(shift["l1_std"], sample_count) * sqrt(
                    1 + sample_count / published.SAMPLE_COUNT
                )
                gap = abs(shift["l1_avg"] - shift["paper_l1_avg"])
                if gap <= tolerance + PUBLISHED_ROUNDING_ERROR:
                    agreeing_titles.append(shift["defense"].title)
            outcome = "reproduces" if agreeing_titles else "does not reproduce"
            if 0 < len(agreeing_titles) < len(rows):
                outcome += f" only for {' and '.join(agreeing_titles)}"
            yield Candidate(
                Reproduction(
                    Table(table.name, table.title, [], rows, shifts),
                    model_dataset,
                    "",
                    f"{sample_count} images",
                    outcome,
                    f"{len(agreeing_titles)} of {len(rows)} mean shifts agree",
                ),
                link,
                is_preferred=True,
                size=(len(rows), sample_count),
                recency=(frame.record[frame.model_dataset == model_dataset].iloc[0]["protocol"],),
            )
