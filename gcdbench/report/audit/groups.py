"""Groups stored runs into audits, and computes each defense's verdict."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations
from math import comb, inf, nan

import pandas as pd

from gcdbench.report import published, statistics
from gcdbench.report.audit.coverage import Coverage, assess_coverage
from gcdbench.report.audit.verdict import Verdict, rank_verdicts, tabulate_verdicts
from gcdbench.report.audit.white_box import Reference, compute_reference
from gcdbench.report.audit.worst_case import WorstCase
from gcdbench.report.comparison_group import (
    ComparisonGroup,
    format_threat,
    format_threat_name,
    sanitize_file_name,
)
from gcdbench.report.naming import MethodLabel
from gcdbench.report.results import SETTING_COLUMNS, build_results_frame, select_current
from gcdbench.storage.records import Record
from gcdbench.storage.rows import compute_rate_interval
from gcdbench.storage.store import Run

CLEAN_COLUMNS = ["accuracy", "acc_drop", "refused", "ece", "l1_avg", "latency", "clean_samples"]
RATIO_COLUMNS = ["harder", "harder_low", "harder_high"]
NO_COMPARISON: Record = dict.fromkeys([*RATIO_COLUMNS, "p", "p_fooled"], nan) | {"outcome": ""}
FILE_PREFIXES = {Coverage.CURRENT: "", Coverage.EARLIER: "earlier-", Coverage.PARTIAL: "partial-"}
HEADING_SUFFIXES = {
    Coverage.CURRENT: "",
    Coverage.EARLIER: " (earlier attack list)",
    Coverage.PARTIAL: " (partial)",
}


@dataclass(eq=False)
class AuditGroup:
    """The defenses that share a model, images, a threat model, a budget and a coverage."""

    runs: pd.DataFrame
    coverage: Coverage
    missing_attacks: dict[MethodLabel, list[str]]
    """For each defense, the attacks of the current list that have not run against it."""
    surrogates: str = ""
    surrogate_audits: list["AuditGroup"] = field(default_factory=list)
    """The same defenses with the attacks that use a surrogate added, for each set of surrogates."""

    @property
    def comparison_group(self) -> ComparisonGroup:
        return self.runs.comparison_group.iloc[0]

    @property
    def threat(self) -> tuple[str, float]:
        return self.runs.norm.iloc[0], self.runs.eps.iloc[0]

    @property
    def variants(self) -> list["AuditGroup"]:
        """This audit, then its surrogate audits."""
        return [self, *self.surrogate_audits]

    @property
    def is_current(self) -> bool:
        """Only such an audit feeds the recommendation and the CI check."""
        return self.coverage is Coverage.CURRENT

    @property
    def is_partial(self) -> bool:
        return self.coverage is Coverage.PARTIAL

    @property
    def qualifier(self) -> str:
        """The suffix that marks a heading unless the audit is current."""
        return HEADING_SUFFIXES[self.coverage]

    @property
    def name(self) -> str:
        """The audit's part of a file name."""
        threat_name = format_threat_name(*self.threat)
        surrogate_suffix = f"-with-{sanitize_file_name(self.surrogates)}" if self.surrogates else ""
        prefix = FILE_PREFIXES[self.coverage]
        return f"{prefix}{self.comparison_group.name}{surrogate_suffix}-{threat_name}"

    @property
    def title(self) -> str:
        surrogate_suffix = f", with a surrogate ({self.surrogates})" if self.surrogates else ""
        return f"{self.comparison_group.title}, {format_threat(*self.threat)}{surrogate_suffix}"

    @cached_property
    def worst_cases(self) -> dict[MethodLabel, WorstCase]:
        return {defense: WorstCase(runs) for defense, runs in self.runs.groupby("defense")}

    @cached_property
    def undefended(self) -> MethodLabel | None:
        return min(self.runs.defense[self.runs.undefended], default=None)

    @cached_property
    def reference(self) -> Reference:
        return compute_reference(pd.concat(audit.runs for audit in self.variants))

    @cached_property
    def verdicts(self) -> dict[MethodLabel, Verdict]:
        return {defense: self._compute_verdict(defense) for defense in self.worst_cases}

    @cached_property
    def ranking(self) -> list[Verdict]:
        return rank_verdicts(self.verdicts.values())

    @cached_property
    def pairs(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"defense": first_defense, "against": second_defense}
            | self.compare_cases(first_case, second_case)
            for (first_defense, first_case), (second_defense, second_case) in permutations(
                self.worst_cases.items(), 2
            )
        )

    def has_surrogate_verdict(self, defense: MethodLabel) -> bool:
        return any(defense in audit.verdicts for audit in self.surrogate_audits)

    def find_strongest_audit(self, defense: MethodLabel) -> "AuditGroup":
        """Return this audit or a surrogate audit, whichever has the worst verdict on `defense`.

        A partial surrogate audit counts too, since every success that it holds is real.
        """
        return max(
            (audit for audit in self.variants if defense in audit.verdicts),
            key=lambda audit: (audit.verdicts[defense].asr, -audit.verdicts[defense].effort),
        )

    def compare_cases(
        self, first_case: WorstCase, second_case: WorstCase, keep_all_of_first: bool = False
    ) -> Record:
        """Compare two defenses over the attacks that they share.

        With `keep_all_of_first`, every attack on `first_case` counts against it. The outcome is
        empty if they share no attack, or if an unshared attack stopped a shared one early.
        """
        first_subset = (
            first_case if keep_all_of_first else first_case.restrict_to_shared_attacks(second_case)
        )
        second_subset = second_case.restrict_to_shared_attacks(first_case)
        if not (first_subset and second_subset):
            return NO_COMPARISON
        if not (first_subset.all_finished and second_subset.all_finished):
            return NO_COMPARISON
        pair_count = comb(len(self.worst_cases), 2)
        comparison = statistics.compare_defenses(
            first_subset.images, second_subset.images, pair_count, self.comparison_group.queries
        )
        stronger_case = {"stronger": first_case, "weaker": second_case}.get(comparison["outcome"])
        if stronger_case and stronger_case.near_chance:
            return comparison | {"outcome": "near chance"}
        return comparison

    def _compute_verdict(self, defense: MethodLabel) -> Verdict:
        worst_case, comparison = self.worst_cases[defense], NO_COMPARISON
        if defense == self.undefended:
            comparison = NO_COMPARISON | {"harder": 1.0}
        elif self.undefended:
            comparison = self.compare_cases(worst_case, self.worst_cases[self.undefended])
        queries, win_counts = worst_case.queries_to_success, worst_case.win_counts
        return Verdict(
            defense=defense,
            attacked=len(worst_case.images),
            **compute_rate_interval(worst_case.images.success.sum(), len(worst_case.images)),
            asr_sd=100 * queries.lt(inf).groupby("seed").mean().std(),
            effort=worst_case.images.effort.mean(),
            **{key: comparison[key] for key in RATIO_COLUMNS},
            against_undefended=comparison["outcome"],
            p=comparison["p"],
            **{key: worst_case.clean_metrics.get(key, nan) for key in CLEAN_COLUMNS},
            near_chance=worst_case.near_chance,
            best_attack=win_counts.index[0] if len(win_counts) else None,
            best_attack_wins=win_counts.iloc[0] if len(win_counts) else 0,
            attacks=worst_case.runs.attack.nunique(),
            seeds=worst_case.runs.seed.nunique(),
            billed=sum(int(run.rows.queries.sum()) for run in worst_case.runs.run),
            partial=self.is_partial,
            not_run=", ".join(self.missing_attacks[defense]),
            avg_queries=queries[queries < inf].mean(),
            earlier_attack_list=self.coverage is Coverage.EARLIER,
            experimental=defense.experimental,
            asr_white_box=self.reference.asr,
            robust_accuracy=worst_case.robust_accuracy,
        )


def group_audits(frame: pd.DataFrame) -> list[AuditGroup]:
    """Return the audits of a results frame: by coverage, then the latest model, then by size."""
    runs, audits = select_current(frame, "run"), []
    runs = runs.loc[[group.protocol == "strict" for group in runs.comparison_group]]
    for _, group in runs[runs.has_all_rows].groupby(SETTING_COLUMNS, sort=False):
        has_surrogates = group.surrogates.map(bool)
        query_runs = group[~has_surrogates]
        for audit in _split_by_coverage(query_runs):
            transfer_runs = group[has_surrogates & group.defense.isin(audit.runs.defense)]
            for surrogates, added_runs in transfer_runs.groupby("surrogates"):
                base_runs = query_runs[query_runs.defense.isin(added_runs.defense)]
                surrogate_names = ", ".join(name for name, _ in surrogates)
                audit.surrogate_audits += _split_by_coverage(
                    pd.concat([added_runs, base_runs]), surrogate_names
                )
            audits.append(audit)
    return sorted(audits, key=_get_sort_key)


def build_verdict_frame(runs: list[Run]) -> pd.DataFrame:
    """Return one row per defense, indexed by its name. docs/results.md defines the columns."""
    audits = group_audits(build_results_frame(runs))
    frame = tabulate_verdicts(verdict for audit in audits for verdict in audit.verdicts.values())
    if any(audit.surrogate_audits for audit in audits):
        strongest_verdicts = [
            audit.find_strongest_audit(defense).verdicts[defense]
            if audit.has_surrogate_verdict(defense)
            else None
            for audit in audits
            for defense in audit.verdicts
        ]
        for column in ("asr", "effort"):
            frame[f"{column}_surrogate"] = [
                getattr(verdict, column, nan) for verdict in strongest_verdicts
            ]
    names_by_defense = {
        run.defense: run.record["names"]["defense"]
        for audit in audits
        for run in audit.runs.itertuples()
    }
    frame["defense"] = frame.defense.map(
        names_by_defense if len(set(names_by_defense.values())) == len(names_by_defense) else str
    )
    frame["best_attack"] = frame.best_attack.map(str, na_action="ignore")
    return frame.set_index("defense")


def filter_reportable_defenses(audit: AuditGroup) -> AuditGroup | None:
    """Of a partial audit, keep the defenses with several attacks, not all of them Table 1's."""
    if not audit.is_partial:
        return audit

    def has_additional_attacks(runs: pd.DataFrame) -> bool:
        attacks = set(runs.attack)
        return len(attacks) > 1 and any(attack.name not in published.ATTACKS for attack in attacks)

    runs = audit.runs.groupby("defense").filter(has_additional_attacks)
    return replace(audit, runs=runs) if len(runs) else None


def _split_by_coverage(runs: pd.DataFrame, surrogates: str = "") -> Iterator[AuditGroup]:
    """Split runs by coverage. Each defense keeps the seeds at which its coverage is best."""
    kept_runs = defaultdict[Coverage, dict[MethodLabel, pd.DataFrame]](dict)
    missing_attacks = {}
    for defense, defense_runs in runs.groupby("defense"):
        runs_by_assessment = defaultdict(list)
        for _, seed_runs in defense_runs.groupby("seed"):
            worst_case = WorstCase(seed_runs)
            coverage, missing_names = assess_coverage(worst_case, bool(surrogates))
            if worst_case.all_finished or coverage is not Coverage.PARTIAL:
                runs_by_assessment[coverage, tuple(missing_names)].append(seed_runs)
        if runs_by_assessment:
            best_assessment = min(runs_by_assessment, key=lambda key: (key[0], len(key[1])))
            kept_runs[best_assessment[0]][defense] = pd.concat(runs_by_assessment[best_assessment])
            missing_attacks[defense] = list(best_assessment[1])
    for coverage, runs_by_defense in sorted(kept_runs.items()):
        yield AuditGroup(pd.concat(runs_by_defense.values()), coverage, missing_attacks, surrogates)


def _get_sort_key(audit: AuditGroup) -> tuple[Coverage, bool, bool, int]:
    size = audit.runs.defense.nunique() * audit.comparison_group.samples
    return (
        audit.coverage,
        audit.comparison_group.model_dataset.earlier,
        audit.undefended is None,
        -size,
    )
