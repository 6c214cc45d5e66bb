"""Selects the defense to deploy, by its result against the strongest attacker that was run."""

from dataclasses import dataclass, replace
from functools import cached_property

from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.audit.verdict import Verdict, rank_verdicts
from gcdbench.report.naming import MethodLabel
from gcdbench.report.statistics import SIGNIFICANCE_LEVEL
from gcdbench.storage.records import Record

MAX_UTILITY_COST = 2
"""Limits both the accuracy drop in points and the false-positive rate in percent."""
MIN_QUERY_RATIO = 1.5
MIN_EXTRA_QUERIES = 10
PROMISING_ASR_DROP = 10
"""In points."""
RECOMMENDATION_RULES = [
    "Each defense is judged against the strongest attacker that was run on it, with a surrogate "
    "model or without. An experimental defense is never recommended.",
    f"It may cost up to {MAX_UTILITY_COST} points of accuracy, and reject up to "
    f"{MAX_UTILITY_COST}% of benign images.",
    "Its gain must be statistically significant: a lower attack success rate, or "
    f"{MIN_QUERY_RATIO} times the queries and at least {MIN_EXTRA_QUERIES} more.",
    "Of those, the strongest is recommended. If several do not differ significantly, the one that "
    "misclassifies or rejects the fewest benign images is, and then the one that changes the "
    "model's scores least.",
    "It is said to hold only if its attack success rate is significantly under 50%, and the "
    "white-box reference is under 50% too. Otherwise it only delays the attacks that were tested.",
]


@dataclass
class Recommendation:
    audit: AuditGroup
    """No defense is recommended unless the audit is current."""

    @cached_property
    def strongest_verdicts(self) -> dict[MethodLabel, Verdict]:
        """Each defense's verdict under its strongest attacker, by descending effort."""
        verdicts = (
            self.audit.find_strongest_audit(defense).verdicts[defense]
            for defense in self.audit.verdicts
        )
        return {verdict.defense: verdict for verdict in rank_verdicts(verdicts)}

    @cached_property
    def eligible_defenses(self) -> list[MethodLabel]:
        """The defenses that may be recommended if they are effective."""
        if not (self.audit.is_current and self.audit.undefended):
            return []
        return [
            defense
            for defense in self.strongest_verdicts
            if defense != self.audit.undefended and not self._get_exclusion_reason(defense)
        ]

    @cached_property
    def effective_defenses(self) -> list[MethodLabel]:
        return [
            defense
            for defense, comparison in self._baseline_comparisons.items()
            if comparison["outcome"] == "stronger"
            and (comparison["p_fooled"] < SIGNIFICANCE_LEVEL or self._slows_attacks(defense))
        ]

    @cached_property
    def effective_only_without_surrogate(self) -> list[MethodLabel]:
        if not self.audit.surrogate_audits:
            return []
        query_only_recommendation = Recommendation(replace(self.audit, surrogate_audits=[]))
        return [
            defense
            for defense in query_only_recommendation.effective_defenses
            if defense not in self.effective_defenses
        ]

    @cached_property
    def inconclusive_defenses(self) -> list[MethodLabel]:
        """The defenses whose gain is large enough, but not statistically significant."""
        asr_by_defense = {
            defense: verdict.asr for defense, verdict in self.strongest_verdicts.items()
        }
        return [
            defense
            for defense, comparison in self._baseline_comparisons.items()
            if comparison["outcome"] not in ("stronger", "weaker")
            and (
                self._slows_attacks(defense)
                or asr_by_defense[self.audit.undefended or defense] - asr_by_defense[defense]
                >= PROMISING_ASR_DROP
            )
        ]

    @cached_property
    def candidates(self) -> list[MethodLabel]:
        """The effective defenses that are not weaker than the strongest, by utility cost."""
        verdicts = [
            self.strongest_verdicts[defense]
            for defense in self.effective_defenses
            if self._compare_defenses(defense, self.effective_defenses[0])["outcome"]
            not in ("weaker", "")
        ]
        return [verdict.defense for verdict in sorted(verdicts, key=_get_utility_cost_key)]

    @property
    def choice(self) -> MethodLabel | None:
        return self.candidates[0] if self.candidates else None

    def get_rejection_reason(self, defense: MethodLabel) -> str:
        """Return why `defense` is not recommended, or nothing if the audit cannot evaluate it."""
        if defense not in self.eligible_defenses:
            return self._get_exclusion_reason(defense)
        if defense in self.candidates:
            return "Not significantly different in strength, and no lower in utility cost"
        if defense in self.effective_defenses:
            return "Effective, but weaker"
        if defense in self.effective_only_without_surrogate:
            return "No significant gain against an attacker with a surrogate model"
        if defense in self.inconclusive_defenses:
            return "May hinder attacks, but not significantly on so few images"
        return "Little or no measured gain"

    def _get_exclusion_reason(self, defense: MethodLabel) -> str:
        verdict = self.strongest_verdicts[defense]
        if verdict.experimental:
            return "Experimental, and never recommended"
        if verdict.near_chance:
            return "Accuracy near chance"
        if defense.revision_index:
            return "Replaced by a later revision"
        if verdict.refused > MAX_UTILITY_COST or not verdict.acc_drop <= MAX_UTILITY_COST:
            return "Utility cost too high"
        return ""

    @cached_property
    def _baseline_comparisons(self) -> dict[MethodLabel, Record]:
        return {
            defense: self._compare_defenses(defense, baseline, keep_all_of_first=True)
            for defense in self.eligible_defenses
            if (baseline := self.audit.undefended)
        }

    def _compare_defenses(
        self,
        first_defense: MethodLabel,
        second_defense: MethodLabel,
        keep_all_of_first: bool = False,
    ) -> Record:
        first_case, second_case = (
            self.audit.find_strongest_audit(defense).worst_cases[defense]
            for defense in (first_defense, second_defense)
        )
        return self.audit.compare_cases(first_case, second_case, keep_all_of_first)

    def _slows_attacks(self, defense: MethodLabel) -> bool:
        ratio = self._baseline_comparisons[defense]["harder"]
        extra_query_count = self.strongest_verdicts[defense].effort * (1 - 1 / ratio)
        return ratio >= MIN_QUERY_RATIO and extra_query_count >= MIN_EXTRA_QUERIES


def _get_utility_cost_key(verdict: Verdict) -> tuple[float, float]:
    """A gain in accuracy counts as none, and so does a rejection rate that was not measured."""
    return max(0, verdict.acc_drop) + max(0, verdict.refused), verdict.l1_avg
