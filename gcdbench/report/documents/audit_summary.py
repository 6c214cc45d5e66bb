"""The summary of an audit that opens the report and ends the command's output."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import floor, isnan
from textwrap import fill

from gcdbench.report.audit.advice import Advice, format_percent
from gcdbench.report.audit.deployment import build_deployment_code
from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.audit.recommendation import Recommendation
from gcdbench.report.audit.verdict import Verdict, tabulate_verdicts
from gcdbench.report.comparison_group import format_threat
from gcdbench.report.naming import MethodLabel
from gcdbench.report.tables.audit import (
    EARLIER_LIST_NOTE,
    build_verdict_table,
    describe_query_cap,
    describe_reference,
    describe_skipped_attacks,
    format_accuracy,
    format_asr,
    format_effort,
    format_query_ratio,
)
from gcdbench.report.tables.table import (
    LINE_WIDTH,
    Table,
    format_number,
    format_range,
    mark_bold,
)

MAX_TABLE_ROWS = 5


@dataclass
class AuditSummary:
    audit: AuditGroup
    failed_defenses: Collection[str] = ()
    """The names of the requested defenses whose audit failed."""

    @cached_property
    def advice(self) -> Advice:
        return Advice(self.audit, self.failed_defenses)

    @property
    def recommendation(self) -> Recommendation:
        return self.advice.recommendation

    @property
    def paragraphs(self) -> dict[str, str]:
        choice = self.recommendation.choice
        sentences_by_heading = {"What was tested": self._describe_setup()}
        sentences_by_heading["White-box reference"] = describe_reference(self.audit)
        if self.audit.undefended:
            sentences_by_heading["Without a defense"] = self._describe_attacks(
                self.audit.undefended
            )
        if choice:
            sentences_by_heading[f"With “{choice.title}”"] = self._describe_attacks(choice)
            sentences_by_heading["Utility cost"] = self._describe_utility_cost(choice)
        sentences_by_heading["The other defenses" if choice else "The defenses"] = (
            self._describe_rejections()
        )
        return {
            heading: text
            for heading, sentences in sentences_by_heading.items()
            if (text := " ".join(sentences))
        }

    @property
    def code(self) -> str:
        """The Python code that serves the recommended defense; empty if there is none."""
        if not (choice := self.recommendation.choice):
            return ""
        return build_deployment_code(self.audit.worst_cases[choice].runs.run.iloc[0])

    @property
    def table_defenses(self) -> list[MethodLabel]:
        """The choice, the undefended model and the strongest of the rest, by descending effort."""
        ranking = list(self.recommendation.strongest_verdicts)
        required_defenses = self.recommendation.choice, self.audit.undefended
        priority_order = sorted(ranking, key=lambda defense: defense not in required_defenses)
        return [defense for defense in ranking if defense in priority_order[:MAX_TABLE_ROWS]]

    @property
    def example_defenses(self) -> list[MethodLabel]:
        """The defenses whose adversarial examples the page shows."""
        choice, baseline = self.recommendation.choice, self.audit.undefended
        return [baseline, choice] if baseline and choice else self.table_defenses

    @property
    def table(self) -> Table:
        verdicts = [self.audit.verdicts[defense] for defense in self.table_defenses]
        notes = ["Parentheses hold 95% confidence intervals.", describe_query_cap(self.audit)]
        if self.audit.surrogate_audits:
            notes.append("Only the last column includes the attacks that use a surrogate model.")
        if omitted_count := len(self.audit.verdicts) - len(verdicts):
            notes.append(f"The report's details have {omitted_count} more.")
        title = f"The hardest to attack first{self.audit.qualifier}:"
        rows = list(map(self._build_row, verdicts))
        return Table("", title, notes, rows, tabulate_verdicts(verdicts))

    def to_text(self) -> str:
        if self.audit.is_partial:
            tables = map(build_verdict_table, self.audit.variants)
            body = [table.to_text(with_notes=True) for table in tables]
        else:
            body = [
                fill(f"{heading}. {text}", LINE_WIDTH) for heading, text in self.paragraphs.items()
            ]
            body.append(self.table.to_text(with_notes=True))
        if code := self.code:
            body.append(f"To deploy it:\n{code}")
        next_step = fill(f"Next step. {self.advice.next_step}", LINE_WIDTH)
        return "\n\n".join([self.advice.exposure, self.advice.conclusion, *body, next_step])

    def _build_row(self, verdict: Verdict) -> dict[str, str]:
        defense = verdict.defense
        row = {
            "Defense": mark_bold(defense.title, defense == self.recommendation.choice),
            "Accuracy, %": format_accuracy(verdict),
            "Latency, ×": format_number(verdict.latency),
            "Worst-case ASR, %": format_asr(verdict),
            "Mean queries, capped": format_effort(verdict),
        }
        if self.audit.undefended:
            row["Query ratio"] = format_query_ratio(verdict)
        if self.audit.has_surrogate_verdict(defense):
            strongest_verdict = self.recommendation.strongest_verdicts[defense]
            row["ASR with a surrogate, %"] = format_asr(strongest_verdict)
        return row

    def _describe_setup(self) -> Iterator[str]:
        group, verdicts = self.audit.comparison_group, self.audit.verdicts.values()
        attack_count_text = format_range([verdict.attacks for verdict in verdicts])
        yield (
            f"{group.model_dataset.title}: {group.samples} images, of which the model classifies "
            f"{max(verdict.attacked for verdict in verdicts)} correctly. On each of those, "
            f"{attack_count_text} {'targeted' if group.targeted else 'untargeted'} black-box "
            "attacks searched for an adversarial example, each with a budget of "
            f"{group.queries} queries."
        )
        yield f"The threat model is {format_threat(*self.audit.threat)}, for pixels in [0, 1]."
        if group.bits:
            yield f"Every query was an image of {group.bits} bits per channel."
        if (seed_count := max(verdict.seeds for verdict in verdicts)) > 1:
            yield f"The figures are means over up to {seed_count} seeds."
        if surrogate_names := sorted({audit.surrogates for audit in self.audit.surrogate_audits}):
            yield f"Further attacks used a surrogate model ({'; '.join(surrogate_names)})."
        if any(describe_skipped_attacks(self.audit, "always")):
            yield "The report's details name the attacks that do not apply to a defense."
        yield from describe_skipped_attacks(self.audit, "refusals")
        if all(map(self.audit.has_surrogate_verdict, self.audit.verdicts)):
            yield "A new attack may do better."
        else:
            yield "An attacker with a surrogate model of their own, or a new attack, may do better."
        if not self.audit.is_current:
            yield EARLIER_LIST_NOTE
        if group.model_dataset.earlier:
            yield "The model or its images have been replaced since."

    def _describe_attacks(self, defense: MethodLabel) -> Iterator[str]:
        verdict = self.audit.verdicts[defense]
        if not verdict.attacked:
            return
        yield from self._describe_verdict(verdict, "The worst-case attack success rate (ASR)")
        if not isnan(verdict.robust_accuracy):
            yield f"The robust accuracy, over all images, is {verdict.robust_accuracy:.1f}%."
        strongest_audit = self.audit.find_strongest_audit(defense)
        if strongest_audit is not self.audit:
            metric_name = "With a surrogate model, the ASR"
            yield from self._describe_verdict(strongest_audit.verdicts[defense], metric_name)
        # Against the strongest attacker only: a weaker one's ratio would overstate the gain.
        if (lower_bound := strongest_audit.verdicts[defense].harder_low) >= 1.1:
            yield (
                f"With 97.5% confidence, the mean queries, capped at the budget, are at least "
                f"{floor(10 * lower_bound) / 10} times those without a defense."
            )

    def _describe_verdict(self, verdict: Verdict, metric_name: str) -> Iterator[str]:
        interval_text = f"95% confidence interval {verdict.asr_low:.0f}-{verdict.asr_high:.0f}%"
        yield f"{metric_name} is {format_percent(verdict.asr)} ({interval_text})."
        if not verdict.asr:
            yield "No attack succeeded within the budget."
            return
        query_count = round(verdict.avg_queries)
        yield f"Where an attack succeeds, the fastest needs {query_count}"
        yield f"{'query' if query_count == 1 else 'queries'} on average."

    def _describe_utility_cost(self, defense: MethodLabel) -> Iterator[str]:
        verdict, worst_case = self.audit.verdicts[defense], self.audit.worst_cases[defense]
        baseline_verdict = self.audit.verdicts[self.audit.undefended or defense]
        baseline_accuracy_text, defended_accuracy_text = (
            f"{accuracy:.1f}%"
            for accuracy in (verdict.accuracy + verdict.acc_drop, verdict.accuracy)
        )
        change_text = (
            f"stays at {defended_accuracy_text}"
            if baseline_accuracy_text == defended_accuracy_text
            else f"goes from {baseline_accuracy_text} to {defended_accuracy_text}"
        )
        yield f"On {verdict.clean_samples:.0f} benign images, accuracy {change_text}."
        if not isnan(verdict.latency):
            yield f"Latency is {verdict.latency:.1f} times the undefended model's."
        if verdict.refused > 0:
            yield f"{verdict.refused:.1f}% of benign images are rejected (the false-positive rate)."
        if worst_case.is_stateful:
            yield (
                "The defense is stateful: it rejects near-duplicates such as video frames, and may "
                "reject many images from another distribution. The attacker had one account."
            )
        if (zero_percent := worst_case.clean_metrics["zeros"]) >= 25:
            yield f"Clients lose {zero_percent:.0f}% of the class scores, which become 0."
        yield f"The expected calibration error is {verdict.ece:.1f} points"
        yield f"({baseline_verdict.ece:.1f} without a defense)."

    def _describe_rejections(self) -> Iterator[str]:
        titles_by_reason: dict[str, list[str]] = {}
        for defense in self.recommendation.strongest_verdicts:
            if defense not in (self.recommendation.choice, self.audit.undefended):
                reason = self.recommendation.get_rejection_reason(defense)
                titles_by_reason.setdefault(reason, []).append(defense.title)
        for reason, titles in titles_by_reason.items():
            if reason:
                yield f"{reason}: {'; '.join(titles)}."


def describe_audits(
    audits: list[AuditGroup], failed_defenses: Collection[str] = ()
) -> Iterator[str]:
    """Yield each audit's summary as text. That of a partial audit has just its tables."""
    return (AuditSummary(audit, failed_defenses).to_text() for audit in audits)
