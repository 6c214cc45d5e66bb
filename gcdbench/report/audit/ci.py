"""The `fail_above` check for continuous integration, and the contents of verdicts.json."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from gcdbench.report.audit.advice import Advice, format_percent
from gcdbench.report.audit.groups import AuditGroup, group_audits
from gcdbench.report.audit.verdict import tabulate_verdicts
from gcdbench.report.naming import MethodLabel
from gcdbench.storage.records import Record


@dataclass
class ThresholdCheck:
    requested_results: pd.DataFrame
    """The rows of `stored_results` that the command requested."""
    stored_results: pd.DataFrame
    """The results frame of the entire store."""
    fail_above: float | None
    """The highest worst-case ASR that passes, in percent."""
    is_finished: bool
    """No task failed, and no worker was lost."""
    failed_defenses: dict[str, str] = field(default_factory=dict)
    """The error message of each requested defense that failed, by its name."""

    @cached_property
    def audits(self) -> list[AuditGroup]:
        """The audits with a requested run, including other stored runs of the same seeds."""
        audits = group_audits(
            self.stored_results[self.stored_results.seed.isin(self.requested_results.seed)]
        )
        return [
            audit for audit in audits if audit.runs.index.isin(self.requested_results.index).any()
        ]

    @cached_property
    def is_complete(self) -> bool:
        """The requested runs alone complete the current attack list, on at least one image."""
        covered_indices = {
            index
            for audit in _list_variants(group_audits(self.requested_results))
            if audit.is_current and all(verdict.attacked for verdict in audit.verdicts.values())
            for index in audit.runs.index
        }
        is_covered = bool(covered_indices) and covered_indices == set(self.requested_results.index)
        return self.is_finished and not self.failed_defenses and is_covered

    @cached_property
    def failures(self) -> list[str]:
        return [] if self.fail_above is None else list(self._find_failures(self.fail_above))

    @property
    def passed(self) -> bool | None:
        return None if self.fail_above is None else self.is_complete and not self.failures

    @property
    def warnings(self) -> list[str]:
        """Why a check that passed may not bound the ASR of an attack that was not run."""
        if not self.passed or self.fail_above is None or self.fail_above >= 100:
            return []
        causes = (
            "there is no reliable white-box reference"
            if reference.missing_reason or reference.has_masked_gradients
            else f"the white-box reference is {format_percent(reference.asr)}"
            for reference in (audit.reference for audit in self.audits)
            if reference.has_masked_gradients or not reference.asr <= self.fail_above
        )
        return [
            f"The gate covers only the tested attacks: {cause}, so a new attack may exceed "
            f"{self.fail_above:g}%."
            for cause in dict.fromkeys(causes)
        ]

    def to_json(self) -> str:
        advice_list = [Advice(audit, self.failed_defenses) for audit in self.audits]
        content = {
            "finished": self.is_complete,
            "fail_above": self.fail_above,
            "passed": self.passed,
            "failures": self.failures,
            "failed_defenses": self.failed_defenses,
            "warnings": self.warnings,
            "advice": [
                {"audit": advice.audit.title}
                | {name: getattr(advice, name) for name in ("exposure", "conclusion", "next_step")}
                for advice in advice_list
            ],
            "verdicts": [
                record
                for advice in advice_list
                for audit in advice.audit.variants
                for record in _build_records(audit, advice)
            ],
        }
        return json.dumps(content, indent=1) + "\n"

    def _find_failures(self, threshold: float) -> Iterator[str]:
        """Find the failures. The undefended model counts only if no defense was requested."""
        defended_runs = self.requested_results[~self.requested_results.undefended]
        checked_runs = (
            defended_runs if len(defended_runs) or self.failed_defenses else self.requested_results
        )
        for audit in _list_variants(self.audits):
            if audit.surrogates and not checked_runs.surrogates.map(bool).any():
                continue
            for defense in sorted(
                set(audit.runs.defense[audit.runs.index.isin(checked_runs.index)])
            ):
                verdict = audit.verdicts[defense]
                name = f"{defense.title} with a surrogate" if audit.surrogates else defense.title
                if verdict.asr > threshold:
                    yield f"{name}: the worst-case ASR is {verdict.asr:.1f}%, above {threshold:g}%."
                elif verdict.near_chance:
                    yield f"{name}: its clean accuracy is near chance."
                elif verdict.experimental and threshold < 100:
                    yield (
                        f"{name}: its worst-case ASR of {verdict.asr:.1f}% is only a lower bound, "
                        f"so the audit cannot show that it is at most {threshold:g}%."
                    )


def _list_variants(audits: list[AuditGroup]) -> list[AuditGroup]:
    return [variant for audit in audits for variant in audit.variants]


def _build_records(audit: AuditGroup, advice: Advice) -> list[Record]:
    comparison_group, (norm, eps) = audit.comparison_group, audit.threat
    recommended_defense = None if audit.surrogates else advice.recommendation.choice
    frame = tabulate_verdicts(audit.verdicts.values()).assign(
        advised=[defense == recommended_defense for defense in audit.verdicts],
        effect=[advice.get_effect(defense) for defense in audit.verdicts],
        model=comparison_group.model_dataset.title,
        samples=comparison_group.samples,
        queries=comparison_group.queries,
        norm=norm,
        eps=eps,
        bits=comparison_group.bits or None,
        targeted=bool(comparison_group.targeted),
        surrogates=audit.surrogates,
    )
    return [
        {column: _to_json_value(value) for column, value in record.items()}
        for record in frame.to_dict("records")
    ]


def _to_json_value(value: object) -> object:
    if isinstance(value, MethodLabel):
        return str(value)
    return None if pd.isna(value) else value
