"""What to deploy, by the audits of the leaderboard."""

from collections.abc import Iterator

from gcdbench.report.audit.advice import Advice, format_percent
from gcdbench.report.audit.recommendation import Recommendation
from gcdbench.report.audit.verdict import Verdict
from gcdbench.report.overview.leaderboard import LEADERBOARD_MODELS, Ranking

type Statement = tuple[str, str]
"""A claim, and the evidence for it."""


def list_deployment_advice(rankings: list[Ranking]) -> list[Statement]:
    experimental_names = {
        defense.display_name
        for ranking in rankings
        for defense in ranking.audit.verdicts
        if defense.experimental
    }
    return [
        *_advise_adversarial_training(rankings),
        *(statement for ranking in rankings for statement in _advise_defense(ranking)),
        *(
            (f"Do not deploy “{name}”", "transfer attacks break it; its ASR is only a lower bound.")
            for name in sorted(experimental_names)
        ),
    ]


def _list_deployable_verdicts(ranking: Ranking) -> list[Verdict]:
    verdicts = Recommendation(ranking.audit).strongest_verdicts.values()
    return [verdict for verdict in verdicts if not (verdict.experimental or verdict.near_chance)]


def _advise_adversarial_training(rankings: list[Ranking]) -> Iterator[Statement]:
    """Advise it if the undefended robust model clearly beats every defense of the other model."""
    if len(rankings) != len(LEADERBOARD_MODELS):
        return
    standard_ranking, robust_ranking = rankings
    robust_audit, verdicts = robust_ranking.audit, _list_deployable_verdicts(standard_ranking)
    has_same_threat = robust_audit.threat == standard_ranking.audit.threat
    if not (verdicts and robust_audit.undefended and has_same_threat):
        return
    best_verdict = min(verdicts, key=lambda verdict: verdict.asr)
    baseline = Recommendation(robust_audit).strongest_verdicts[robust_audit.undefended]
    if baseline.asr_high < best_verdict.asr_low:
        reference = robust_audit.reference
        reference_text = (
            "" if reference.missing_reason else f" (white-box: {format_percent(reference.asr)})"
        )
        yield (
            "Train the model adversarially",
            f"with no defense, {robust_ranking.model_dataset.model_title} has a worst-case ASR of "
            f"{format_percent(baseline.asr)}{reference_text}, against "
            f"{format_percent(best_verdict.asr)} for {standard_ranking.model_dataset.model_title} "
            "behind its best defense. Its accuracy is "
            f"{baseline.accuracy:.1f}%, against {best_verdict.accuracy:.1f}%.",
        )


def _advise_defense(ranking: Ranking) -> Iterator[Statement]:
    audit, advice = ranking.audit, Advice(ranking.audit)
    model_title, choice = ranking.model_dataset.model_title, advice.recommendation.choice
    rates = [v.asr for v in _list_deployable_verdicts(ranking) if v.defense != audit.undefended]
    reference_text = ""
    if not audit.reference.missing_reason:
        reference_text = f", and the white-box reference is {format_percent(audit.reference.asr)}"
    if choice and advice.get_effect(choice) == "holds":
        asr = advice.recommendation.strongest_verdicts[choice].asr
        yield (
            f"On {model_title}, deploy “{choice.title}”",
            f"its worst-case ASR is {format_percent(asr)}{reference_text}.",
        )
    elif rates:
        yield (
            f"On {model_title}, no defense suffices",
            f"behind the best one, the worst-case ASR is {format_percent(min(rates))}"
            f"{reference_text}. {_describe_delay(advice.recommendation)}".rstrip(),
        )


def _describe_delay(recommendation: Recommendation) -> str:
    """Return an empty string if the audit cannot recommend a defense."""
    verdicts, baseline = recommendation.strongest_verdicts, recommendation.audit.undefended
    if baseline and (choice := recommendation.choice):
        return (
            f"As a delay, deploy “{choice.title}” and limit each client's queries: attacks then "
            f"need {verdicts[choice].effort:.0f} queries, up from {verdicts[baseline].effort:.0f}."
        )
    if recommendation.inconclusive_defenses:
        return "There are too few images to show a significant gain."
    return (
        "None helps measurably at an acceptable cost." if recommendation.eligible_defenses else ""
    )
