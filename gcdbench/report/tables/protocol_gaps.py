"""What the paper's protocol hides: cells that were run under both protocols, paired by image."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from gcdbench.report import published
from gcdbench.report.comparison_group import format_threat
from gcdbench.report.naming import MethodLabel
from gcdbench.report.tables.contrasts import compare_runs
from gcdbench.report.tables.paper.layout import MAX_ADAPTIVE_HEADING
from gcdbench.report.tables.rates import get_attack_title, mark_overflow
from gcdbench.report.tables.table import Table, format_number, format_p_value

SIZE_COLUMNS = ["samples", "queries", "norm", "eps"]
PAIR_COLUMNS = ["inputs", "defense", "attack", "surrogates", *SIZE_COLUMNS]
TITLE = "What the paper's protocol hides"
LEAD_OUTCOMES = {  # by whether GCD leads under paper, and under strict
    (True, True): "survives strict",
    (True, False): "does not survive strict",
    (False, True): "exists only under strict",
    (False, False): "is absent under both protocols",
}
NOTE = (
    "Attack success rates in percent, on the images that both protocols attack and at the same "
    "seeds. Difference: strict minus paper, in points, largest first. p is McNemar's exact test, "
    "uncorrected."
)


class Lead(NamedTuple):
    """By how many points GCD's rate is below every other defense's, in a column of the paper's."""

    heading: str
    defense: MethodLabel
    paper: float
    strict: float

    def describe(self, scope: str = "") -> str:
        outcome = LEAD_OUTCOMES[self.paper > 0, self.strict > 0]
        return (
            f"Under {self.heading}{scope}, the lead of {self.defense.title} {outcome}: it is "
            f"{self.paper:+z.1f} points under paper and {self.strict:+z.1f} under strict."
        )


def build_protocol_gap_tables(cells: pd.DataFrame) -> Iterator[Table]:
    """Yield a table for each model that has a cell under both protocols."""
    pairs = pair_cells(cells)
    for series, group in pairs.groupby("series") if len(pairs) else ():
        group = sort_by_gap(group)
        columns = ["defense", "attack", "loss", "usual_loss", *SIZE_COLUMNS, "overflowed"]
        yield Table(
            f"protocols-{series}",
            f"{TITLE}: {group.comparison_group.iloc[0].model_dataset.title}",
            [NOTE, *(lead.describe() for lead in compute_gcd_leads(group))],
            list(map(build_gap_row, group.itertuples())),
            group[[*columns, "asr_paper", "asr_strict", "gap", "p"]],
        )


def sort_by_gap(pairs: pd.DataFrame) -> pd.DataFrame:
    return pairs.sort_values("gap", key=abs, ascending=False, kind="stable")


def build_gap_row(pair: Any) -> dict[str, str]:
    return {
        "Defense": pair.defense.title,
        "Attack": get_attack_title(pair),
        "Threat model": format_threat(pair.norm, pair.eps),
        "Images, queries, seeds": f"{pair.samples}, {pair.queries}, {pair.paired_seeds}",
        "paper": mark_overflow(format_number(pair.asr_paper), pair),
        "strict": format_number(pair.asr_strict),
        "Difference": f"{pair.gap:+z.1f}, {format_p_value(pair.p)}",
    }


def pair_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Pair each `paper` cell with the `strict` cell of the latest protocol version."""
    if not (cells.protocol == "paper").any():
        return cells[:0]
    records = list(cells.record)
    input_keys = "model", "dataset", "targeted", "bits"
    cells = cells.assign(
        inputs=[json.dumps([r[key] for key in input_keys], sort_keys=True) for r in records],
        version=[record["protocol"] for record in records],
        series=[group.series for group in cells.comparison_group],
    ).sort_values("version", kind="stable")
    strict_cells = cells[cells.protocol == "strict"].drop_duplicates(PAIR_COLUMNS, keep="last")
    pairs = cells[cells.protocol == "paper"].merge(
        strict_cells[[*PAIR_COLUMNS, "runs"]], on=PAIR_COLUMNS, suffixes=("", "_strict")
    )
    run_pairs = list(zip(pairs.runs, pairs.runs_strict, strict=True))
    results = [compare_runs(*run_pair) for run_pair in run_pairs]
    pairs[["asr_paper", "asr_strict", "p"]] = pd.DataFrame(results, columns=range(3))
    pairs["paired_seeds"] = [
        len(set.intersection(*({run.manifest["seed"] for run in runs} for runs in run_pair)))
        for run_pair in run_pairs
    ]
    return pairs.assign(gap=pairs.asr_strict - pairs.asr_paper).dropna(subset="gap")


def compute_gcd_leads(pairs: pd.DataFrame) -> Iterator[Lead]:
    """Yield GCD's lead in each column of the paper's tables that one model's `pairs` have."""
    names = pairs.defense.map(lambda defense: defense.name)
    pairs = pairs[names.isin(published.DEFENSES) & (names != "none")]
    pairs = pairs.assign(column=pairs.attack.map(lambda attack: attack.title))
    attack_names = pairs.attack.map(str)
    adaptive_pairs = pairs[attack_names.isin(published.ADAPTIVE_ATTACKS)]
    groups = adaptive_pairs.groupby(["defense", *SIZE_COLUMNS], as_index=False)
    maxima = groups.agg(
        asr_paper=("asr_paper", "max"), asr_strict=("asr_strict", "max"), size=("p", "size")
    )
    maxima = maxima[maxima["size"] == len(published.ADAPTIVE_ATTACKS)].assign(
        column=MAX_ADAPTIVE_HEADING
    )
    columns = pd.concat([pairs[attack_names.isin(published.ATTACKS)], adaptive_pairs, maxima])
    for (heading, *_), column in columns.groupby(["column", *SIZE_COLUMNS]):
        is_gcd = column.defense.map(lambda defense: defense.name == "gcd").astype(bool)
        for gcd_pair in column[is_gcd].itertuples() if not is_gcd.all() else ():
            paper_lead = column.asr_paper[~is_gcd].min() - gcd_pair.asr_paper
            strict_lead = column.asr_strict[~is_gcd].min() - gcd_pair.asr_strict
            yield Lead(heading, gcd_pair.defense, paper_lead, strict_lead)
