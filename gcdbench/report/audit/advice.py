"""What an audit says: how exposed the model is, what a defense achieves, and what to do next.

A defense in front of a model leaves its adversarial examples where they are. So the audit's rate
is a lower bound on an attacker's, and a claim must also rest on the white-box reference.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.audit.recommendation import Recommendation
from gcdbench.report.audit.white_box import NOT_RUN_REASON
from gcdbench.report.comparison_group import format_threat
from gcdbench.report.naming import MethodLabel
from gcdbench.report.statistics import MIN_IMAGES
from gcdbench.storage.catalog import AUDIT_EXPERIMENTS

MAJORITY_PERCENT = 50
ADVERSARIAL_TRAINING_STEP = (
    "Train the model adversarially, or more strongly if it already is: unlike a defense in front "
    "of it, that removes adversarial examples. On our reference model, a CIFAR-10 ResNet-20 "
    "at ℓ∞ ε = 8/255, it lowered the white-box ASR from 100% to 51%. It cost 19 points of accuracy "
    "(91.7% to 73.1%) and 43 minutes on one CPU core, and adds no latency."
)
TOO_FEW_IMAGES_TEXT = "There were too few images to tell whether a defense helps."


@dataclass
class Advice:
    audit: AuditGroup
    failed_defenses: Collection[str] = ()
    """The names of the requested defenses whose audit failed."""

    @cached_property
    def recommendation(self) -> Recommendation:
        return Recommendation(self.audit)

    @property
    def exposure(self) -> str:
        """How often the model can be fooled, by the audit's attacks and with its gradients."""
        verdicts, baseline = self.recommendation.strongest_verdicts, self.audit.undefended
        if not self._attacked_count:
            return "The model's exposure is unknown: it classifies none of the images correctly."
        verdict = verdicts[baseline] if baseline else max(verdicts.values(), key=lambda v: v.asr)
        condition = "Without a defense" if baseline else f"Behind “{verdict.defense.title}”"
        outcome = "into a target class " if self.audit.comparison_group.targeted else ""
        text = (
            f"{condition}, black-box attacks fool the model {outcome}on "
            f"{format_percent(verdict.asr)} of the images that it classifies correctly."
        )
        if self.audit.reference.missing_reason:
            return text
        model_text = "it" if baseline else "the undefended model"
        return f"{text} A white-box attack fools {model_text} on {self._reference_text}."

    @property
    def conclusion(self) -> str:
        """The defense to deploy and what it achieves, or why there is none."""
        choice = self.recommendation.choice
        text = self._describe_choice(choice) if choice else self._explain_no_choice()
        if self.failed_defenses:
            return f"{text} The audit of {', '.join(self.failed_defenses)} failed."
        return text

    @property
    def next_step(self) -> str:
        audit, choice = self.audit, self.recommendation.choice
        if self.failed_defenses:
            return f"Fix the error of {', '.join(self.failed_defenses)}, and repeat the audit."
        if not self._attacked_count:
            return "Check the labels, the class order and the normalization, and repeat the audit."
        if not audit.is_current:
            experiment = AUDIT_EXPERIMENTS.get(audit.threat[0], "audit")
            return f"Run the current attack list to its end (experiment={experiment}), for advice."
        if choice and self.get_effect(choice) == "holds":
            return f"Deploy “{choice.title}”, and repeat the audit whenever the model changes."
        if choice:
            step = f"Deploy “{choice.title}” as a delay, and limit each client's queries."
        elif self._needs_more_images:
            step = f"Audit {max(100, 3 * audit.comparison_group.samples)} images."
        elif not audit.undefended:
            step = "Audit the undefended model too (defense=none)."
        elif len(audit.verdicts) == 1 and audit.verdicts[audit.undefended].asr:
            step = "Audit some defenses beside it (defense=none,gcd,label_only)."
        else:
            step = "Limit each client's queries."
        return f"{step} {self._suggest_model_step()}"

    def get_effect(self, defense: MethodLabel) -> Literal["holds", "delays"] | None:
        """Return what may be claimed of `defense`; None unless it is effective and eligible."""
        if defense not in self.recommendation.effective_defenses:
            return None
        verdict = self.recommendation.strongest_verdicts[defense]
        holds = verdict.asr_high < MAJORITY_PERCENT and self._is_model_robust
        return "holds" if holds else "delays"

    @property
    def _is_model_robust(self) -> bool:
        reference = self.audit.reference
        return reference.asr < MAJORITY_PERCENT and not reference.has_masked_gradients

    @property
    def _reference_text(self) -> str:
        text = format_percent(self.audit.reference.asr)
        return f"at least {text}" if self.audit.reference.has_masked_gradients else text

    @property
    def _attacked_count(self) -> int:
        return max(verdict.attacked for verdict in self.audit.verdicts.values())

    @property
    def _needs_more_images(self) -> bool:
        return self._attacked_count < MIN_IMAGES or bool(self.recommendation.inconclusive_defenses)

    def _describe_choice(self, defense: MethodLabel) -> str:
        strongest_audit, reference = self.audit.find_strongest_audit(defense), self.audit.reference
        asr = strongest_audit.verdicts[defense].asr
        effect = (
            "holds on most images"
            if self.get_effect(defense) == "holds"
            else "delays the tested attacks"
        )
        qualifier = " with a surrogate model" if strongest_audit.surrogates else ""
        rate_text = format_percent(asr) + qualifier
        if asr == 100:
            range_text = f"within the budget, their success rate is still {rate_text}"
        elif reference.missing_reason:
            range_text = (
                f"their success rate is {rate_text}. Without a white-box reference, expect "
                f"anything from {format_percent(asr)} to 100% from a new attack"
            )
        elif asr < reference.asr:
            range_text = (
                f"expect an attack success rate from {rate_text} (this audit) to "
                f"{self._reference_text} (the white-box reference)"
            )
        else:
            range_text = (
                f"the attack success rate is still {rate_text}, and the white-box reference is "
                f"{self._reference_text}"
            )
        return f"Switch on “{defense.title}”. It {effect}: {range_text}."

    def _explain_no_choice(self) -> str:
        verdicts, baseline = self.recommendation.strongest_verdicts, self.audit.undefended
        if self.audit.is_partial:
            return "Only part of the attack list has run, so there is no advice."
        if not self.audit.is_current:
            return "These verdicts are from an earlier attack list, so there is no advice."
        if self._attacked_count < MIN_IMAGES:
            return TOO_FEW_IMAGES_TEXT
        if baseline is None:
            return "Without the undefended model, the audit cannot tell whether a defense helps."
        if not verdicts[baseline].asr:
            return (
                "No attack succeeded on the undefended model within the query budget, so the "
                "audit cannot show that a defense helps."
            )
        if len(verdicts) == 1:
            return "No defense has a verdict."
        if bypassed_defenses := self.recommendation.effective_only_without_surrogate:
            return (
                f"No defense is recommended. “{bypassed_defenses[0].title}” delays query-only "
                "attacks, but the attack success rate with a surrogate model is "
                f"{format_percent(verdicts[bypassed_defenses[0]].asr)}."
            )
        if self._needs_more_images:
            return TOO_FEW_IMAGES_TEXT
        if experimental_names := [
            f"“{defense.display_name}”" for defense in verdicts if defense.experimental
        ]:
            return (
                f"No defense is recommended. "
                f"{experimental_names[0]} is experimental: do not deploy it."
            )
        return "None of these defenses helps measurably at an acceptable utility cost."

    def _suggest_model_step(self) -> str:
        """Return what to do about the model itself."""
        if self._is_model_robust:
            return (
                f"The model itself resists on most images at {format_threat(*self.audit.threat)}: "
                "if an attacker can change an image by more, audit that ε too."
            )
        if not (reason := self.audit.reference.missing_reason):
            return ADVERSARIAL_TRAINING_STEP
        step = (
            "repeat the audit with white_box=true"
            if reason == NOT_RUN_REASON
            else "audit the model as a differentiable nn.Module"
        )
        return f"For a white-box reference, {step}. {ADVERSARIAL_TRAINING_STEP}"


def format_percent(percent: float) -> str:
    """Round to a whole percent, but never up or down to 0%, 50% or 100%, on which claims turn."""
    is_misleading = round(percent) in (0, MAJORITY_PERCENT, 100) and round(percent, 2) % 1
    return f"{percent:.2f}%" if is_misleading else f"{percent:.0f}%"
