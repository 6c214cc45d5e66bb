"""One table and one chart of each defense's utility and robustness."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isclose, isnan, nan
from textwrap import fill

import pandas as pd
from matplotlib import rc_context

from gcdbench.report import published
from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.audit.verdict import Verdict
from gcdbench.report.comparison_group import ModelDataset, format_threat
from gcdbench.report.figures.style import (
    STYLE,
    ReportFigure,
    add_labels_and_legend,
    create_figure,
    get_legend_options,
)
from gcdbench.report.overview.selection import (
    Candidate,
    Sources,
    select_candidate,
    select_other_candidates,
)
from gcdbench.report.tables.audit import format_accuracy, format_asr, format_effort
from gcdbench.report.tables.rates import select_largest_subgrid
from gcdbench.report.tables.table import (
    MISSING_VALUE,
    Bold,
    format_interval,
    format_number,
)

LEADERBOARD_MODELS = ("resnet18", "resnet20_robust")
"""The paper's architecture, and a model that is robust enough to rank defenses."""
STANDARD_EPS = 8 / 255
SHARED_SETTINGS = ("model", "queries", "targeted", "bits")
HEADINGS = ["Accuracy, %", "ASR, paper's attacks", "ASR, worst case", "Queries", "Latency, ×"]
LEADERBOARD_NOTE = (
    "Worst case: any attack of the audit succeeded, with the 95% interval. Queries: the mean of "
    "the fastest attack, capped at the budget. White-box reference: APGD on the undefended model, "
    f"which a new attack may approach behind any defense. {MISSING_VALUE} marks what was not run."
)


@dataclass
class Ranking:
    """The leaderboard's results on one model."""

    audit: AuditGroup
    link: str
    paper_cells: pd.DataFrame
    """The cells of the paper's attacks on the same weights; empty if none is stored."""
    other_audits: list[Candidate[AuditGroup]]
    """Audits of the same model that are too small or too incomplete to show."""

    @property
    def model_dataset(self) -> ModelDataset:
        return self.audit.comparison_group.model_dataset

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """By the defense's title, which unlike its label is comparable between directories."""
        return {verdict.defense.title: verdict for verdict in self.audit.ranking}

    @property
    def chart_title(self) -> str:
        """The model, and the threat model of the paper's attacks if it is not the audit's."""
        threats = {(cell.norm, cell.eps) for cell in self.paper_cells.itertuples()}
        suffixes = (
            f", paper's attacks at {format_threat(*threat)}"
            for threat in threats - {self.audit.threat}
        )
        return self.model_dataset.model_title + "".join(suffixes)

    def get_paper_asr(self, title: str) -> float:
        cells = self.paper_cells.itertuples()
        return max((cell.asr for cell in cells if cell.defense.title == title), default=nan)

    def describe_paper_attacks(self) -> str:
        if self.paper_cells.empty:
            return "The paper's attacks have not run to their end on it."
        cell = self.paper_cells.iloc[0]
        titles = [attack.title for attack in sorted(set(self.paper_cells.attack))]
        attack_text = f"the strongest of {', '.join(titles)}" if len(titles) > 1 else titles[0]
        return (
            f"The paper's attacks: {attack_text}, at "
            f"{format_threat(cell.norm, cell.eps)} on {cell.samples} images, "
            f"{cell.protocol} protocol."
        )

    def format_cells(self, title: str) -> list[str]:
        """Format the cells of the defense `title`, one for each of HEADINGS."""
        if not (verdict := self.verdicts.get(title)):
            return [MISSING_VALUE] * len(HEADINGS)
        return [
            format_accuracy(verdict),
            format_number(self.get_paper_asr(title)),
            format_asr(verdict),
            format_effort(verdict),
            format_number(verdict.latency),
        ]


def select_rankings(sources: Sources) -> list[Ranking]:
    """Return a ranking for each of LEADERBOARD_MODELS, or else for the largest audit."""
    candidates = list(_iterate_audits(sources))
    model_candidates = (
        [c for c in candidates if c.content.comparison_group.model_dataset.model == model]
        for model in LEADERBOARD_MODELS
    )
    rankings = [_build_ranking(sources, group) for group in model_candidates]
    return list(filter(None, rankings if any(rankings) else [_build_ranking(sources, candidates)]))


def _build_ranking(sources: Sources, candidates: list[Candidate[AuditGroup]]) -> Ranking | None:
    if not (selection := select_candidate(c for c in candidates if not c.content.is_partial)):
        return None
    other_audits = select_other_candidates(
        [candidate for candidate in candidates if candidate.is_preferred],
        selection,
        lambda audit: audit.coverage,
    )
    audit = selection.content
    return Ranking(audit, selection.link, _select_paper_cells(sources, audit), other_audits)


def _iterate_audits(sources: Sources) -> Iterator[Candidate[AuditGroup]]:
    for link, report_data in sources.items():
        for audit in report_data.audits:
            group, (norm, eps) = audit.comparison_group, audit.threat
            yield Candidate(
                audit,
                link,
                norm == "linf" and isclose(eps, STANDARD_EPS) and not group.targeted,
                size=(len(audit.worst_cases), group.samples, group.queries),
                recency=(audit.runs.record.iloc[0]["protocol"], audit.is_current),
            )


def _select_paper_cells(sources: Sources, audit: AuditGroup) -> pd.DataFrame:
    """Select complete runs of the paper's attacks, which an audit stops early.

    Of the grids on the audit's model, norm and budget, this is the largest at its eps. One at
    another eps is used only if it has over twice as many of the audit's defenses.
    """
    audit_record, (norm, audit_eps) = audit.runs.record.iloc[0], audit.threat
    titles = {defense.title for defense in audit.worst_cases}
    grids: list[pd.DataFrame] = []
    for cells in (report_data.cells for report_data in sources.values()):
        is_relevant = [
            cell.attack.name in published.ATTACKS
            and not cell.attack.details
            and cell.defense.title in titles
            and cell.norm == norm
            and cell.record["names"]["dataset"] == audit_record["names"]["dataset"]
            and all(cell.record[key] == audit_record[key] for key in SHARED_SETTINGS)
            for cell in cells.itertuples()
        ]
        groups = cells.loc[is_relevant].groupby(["comparison_group", "eps"])
        grids += (select_largest_subgrid(group) for _, group in groups)

    def rank_grid(grid: pd.DataFrame) -> tuple[float, ...]:
        has_audit_eps = isclose(grid.eps.iloc[0], audit_eps)
        weight = 2 if has_audit_eps else 1
        return weight * grid.defense.nunique(), has_audit_eps, grid.samples.sum()

    return max(grids, key=rank_grid, default=pd.DataFrame())


def _list_titles(rankings: list[Ranking]) -> list[str]:
    """List all defenses by the last model's ranking. Experimental ones, if any, come last."""
    verdicts = (verdict for ranking in rankings[::-1] for verdict in ranking.audit.ranking)
    sorted_verdicts = sorted(verdicts, key=lambda verdict: verdict.experimental)
    return list(dict.fromkeys(verdict.defense.title for verdict in sorted_verdicts))


def build_leaderboard_grid(rankings: list[Ranking]) -> list[list[str]]:
    """Build a row for each defense and one for the reference, with HEADINGS for each model."""
    titles = _list_titles(rankings)
    grid = [[label] for label in ("Model", Bold("Defense"), *titles, "White-box reference")]
    for ranking in rankings:
        reference = ranking.audit.reference
        reference_text = format_interval(reference.asr, reference.asr_low, reference.asr_high)
        model_grid: list[list[str]] = [
            [ranking.model_dataset.model_title, "", "", "", ""],
            list(map(Bold, HEADINGS)),
            *map(ranking.format_cells, titles),
            ["", "", reference_text, "", ""],
        ]
        for row, cells in zip(grid, model_grid, strict=True):
            row += cells
    return grid


@rc_context(STYLE)
def plot_leaderboard(rankings: list[Ranking]) -> ReportFigure:
    """Plot a panel for each model, with each defense's ASR under both sets of attacks."""
    titles = _list_titles(rankings)
    figure, panels = create_figure("What the paper's attacks miss", len(rankings))
    figure.set_figheight(1.2 + 0.25 * len(titles))
    for axes, ranking in zip(panels, rankings, strict=True):
        verdicts = ranking.verdicts
        indices = [titles.index(title) for title in verdicts]
        paper_rates = list(map(ranking.get_paper_asr, verdicts))
        worst_rates = [verdict.asr for verdict in verdicts.values()]
        axes.hlines(indices, paper_rates, worst_rates, color="0.8", zorder=1)
        axes.plot(paper_rates, indices, "oC0", **get_legend_options("the paper's attacks"))
        for index, verdict in zip(indices, verdicts.values(), strict=True):
            style, label = (">k", "lower bound") if verdict.experimental else ("DC3", "worst case")
            axes.plot([verdict.asr], [index], style, ms=4.5, **get_legend_options(label))
        if not isnan(reference_asr := ranking.audit.reference.asr):
            legend_options = get_legend_options("white-box reference")
            axes.axvline(reference_asr, color="0.2", ls="--", lw=1, zorder=1, **legend_options)
        axes.set_yticks(range(len(titles)), titles if axes is panels[0] else [""] * len(titles))
        axes.set(xlim=(0, 104), ylim=(len(titles) - 0.5, -0.5))
        axes.set_title(fill(ranking.chart_title, 50 // len(panels)))
    return add_labels_and_legend(figure, "attack success rate, %", "")
