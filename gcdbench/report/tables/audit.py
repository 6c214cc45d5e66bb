"""The tables of an audit: its verdicts, the effect of a surrogate, and each pair of defenses."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from gcdbench.report.audit.coverage import get_skip_reasons
from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.audit.verdict import Verdict, tabulate_verdicts
from gcdbench.report.statistics import NOT_SIGNIFICANT, compare_defenses
from gcdbench.report.tables.table import (
    MISSING_VALUE,
    Table,
    format_interval,
    format_number,
    format_p_value,
)

EARLIER_LIST_NOTE = (
    "These defenses completed the attack list of an earlier release. The current list may reach a "
    "higher ASR, so these verdicts feed neither the recommendation nor the CI check."
)
PARTIAL_NOTE = "Only part of the attack list has run on these defenses, so their ASR may be higher."


def build_audit_tables(audit: AuditGroup) -> Iterator[Table]:
    yield build_verdict_table(audit)
    for surrogate_audit in audit.surrogate_audits:
        yield build_verdict_table(surrogate_audit)
        if not (audit.is_partial or surrogate_audit.is_partial):
            yield build_surrogate_table(audit, surrogate_audit)
    if len(audit.verdicts) > 1 and not audit.is_partial:
        yield build_pair_table(audit)


def format_asr(verdict: Verdict) -> str:
    interval_text = format_interval(verdict.asr, verdict.asr_low, verdict.asr_high)
    deviation_text = f", sd {verdict.asr_sd:.1f}" if verdict.seeds > 1 else ""
    lower_bound_mark = "≥ " if verdict.experimental else ""
    return lower_bound_mark + interval_text + deviation_text


def format_effort(verdict: Verdict) -> str:
    """Format the capped mean query count.

    Without a success, `effort` is just the budget, and no measure of what an attack needs.
    """
    return "no success" if verdict.asr == 0 else format_number(verdict.effort, 0)


def format_query_ratio(verdict: Verdict) -> str:
    if verdict.asr == 0:
        return MISSING_VALUE
    return format_interval(verdict.harder, verdict.harder_low, verdict.harder_high, 1)


def format_accuracy(verdict: Verdict) -> str:
    """Format the accuracy over the images that were not rejected."""
    rejected_suffix = f", {verdict.refused:.1f} rejected" if verdict.refused > 0 else ""
    near_chance_suffix = ", near chance" if verdict.near_chance else ""
    return format_number(verdict.accuracy) + rejected_suffix + near_chance_suffix


def describe_query_cap(audit: AuditGroup) -> str:
    return (
        "Mean queries are those of the fastest attack on each image, capped at the budget: an "
        f"image without a success counts as {audit.comparison_group.queries}."
    )


def describe_reference(audit: AuditGroup) -> Iterator[str]:
    reference = audit.reference
    if reference.missing_reason:
        yield f"There is no white-box reference: {reference.missing_reason}."
        return
    yield (
        "With the undefended model's gradients, APGD sets a reference ASR of "
        f"{reference.asr:.1f}% (95% confidence interval {reference.asr_low:.0f}-"
        f"{reference.asr_high:.0f}%), which a new attack may approach behind any defense. "
        "It is no upper bound behind a defense that transforms the input."
    )
    if reference.missed_count:
        yield (
            f"That includes {reference.missed_count:.3g} of {reference.fooled_count:.4g} fooled "
            "images on which only a black-box attack succeeded."
        )
    if reference.has_masked_gradients:
        yield "So the model's gradients are misleading, and the true rate may be far higher."


def describe_skipped_attacks(audit: AuditGroup, attack_group: str) -> Iterator[str]:
    """Yield the reason for each attack of `attack_group` that is required but did not apply."""
    titles_by_skip = defaultdict(list)
    for defense, worst_case in audit.worst_cases.items():
        for name, reason in get_skip_reasons(worst_case, attack_group).items():
            titles_by_skip[name, reason].append(defense.title)
    for (name, reason), titles in titles_by_skip.items():
        scope = "" if len(titles) == len(audit.worst_cases) else f" against {'; '.join(titles)}"
        yield f"The attack {name} does not apply{scope}: {reason.removesuffix('.')}."


def build_verdict_table(audit: AuditGroup) -> Table:
    """Build the verdicts' table, ranked by `effort` unless the audit is partial."""
    verdicts = list(audit.verdicts.values()) if audit.is_partial else audit.ranking
    rows = [_build_verdict_row(audit, verdict) for verdict in verdicts]
    title, notes = f"Verdicts{audit.qualifier}: {audit.title}", list(_build_notes(audit))
    return Table(f"audit-{audit.name}", title, notes, rows, tabulate_verdicts(verdicts))


def build_surrogate_table(audit: AuditGroup, surrogate_audit: AuditGroup) -> Table:
    rows, comparisons = [], []
    for surrogate_verdict in surrogate_audit.ranking:
        defense, base_verdict = surrogate_verdict.defense, audit.verdicts[surrogate_verdict.defense]
        comparison = compare_defenses(
            surrogate_audit.worst_cases[defense].images,
            audit.worst_cases[defense].images,
            len(surrogate_audit.verdicts),
            audit.comparison_group.queries,
        )
        comparisons.append({"defense": defense} | comparison)
        rows.append(
            {
                "Defense": defense.title,
                "Worst-case ASR, %": format_asr(base_verdict),
                "ASR with it, %": format_asr(surrogate_verdict),
                "Mean queries, capped": format_effort(base_verdict),
                "Queries with it": format_effort(surrogate_verdict),
                "Test of ASR": format_p_value(comparison["p_fooled"]),
                "Test of queries": format_p_value(comparison["p_effort"]),
            }
        )
    notes = [
        "The audit without the attacks that use the surrogate, and with them. The tests are "
        "McNemar's exact test of the successes and Wilcoxon's test of the capped queries, with "
        "Bonferroni's correction for all in the table."
    ]
    title = f"What a surrogate adds{surrogate_audit.qualifier}: {surrogate_audit.title}"
    return Table(f"surrogate-{surrogate_audit.name}", title, notes, rows, pd.DataFrame(comparisons))


def build_pair_table(audit: AuditGroup) -> Table:
    def format_opponents(pairs: pd.DataFrame) -> str:
        titles = (
            pair.against.title + (f" ({format_p_value(pair.p)})" if pair.p < 1 else "")
            for pair in pairs.itertuples()
        )
        return "; ".join(titles) or MISSING_VALUE

    headings = {
        "stronger": "Stronger than",
        NOT_SIGNIFICANT: "Not significantly different from",
        "weaker": "Weaker than",
    }
    rows = []
    for verdict in audit.ranking:
        pairs = audit.pairs[audit.pairs.defense == verdict.defense]
        rows.append(
            {"Defense": verdict.defense.title}
            | {
                heading: format_opponents(pairs[pairs.outcome == outcome])
                for outcome, heading in headings.items()
            }
        )
    notes = [
        "A defense is stronger if its ASR is lower (McNemar's exact test) or, failing that, if "
        "attacks need more queries (Wilcoxon's test), over the attacks that both share. Both tests "
        "are at 5%, with Bonferroni's correction for all the pairs; p is the lesser, and 1 where "
        "none is given. A defense whose accuracy is near chance is never called stronger."
    ]
    title = f"Paired comparisons{audit.qualifier}: {audit.title}"
    return Table(f"pairs-{audit.name}", title, notes, rows, audit.pairs, wraps_text=True)


def _build_verdict_row(audit: AuditGroup, verdict: Verdict) -> dict[str, str]:
    row = {
        "Defense": verdict.defense.title,
        "Accuracy, %": format_accuracy(verdict),
        "Latency, ×": format_number(verdict.latency),
        "Worst-case ASR, %": format_asr(verdict),
        "Robust accuracy, %": format_number(verdict.robust_accuracy),
        "Mean queries, capped": format_effort(verdict),
    }
    if audit.undefended and len(audit.verdicts) > 1:
        outcome = verdict.against_undefended.replace(NOT_SIGNIFICANT, "not significant")
        comparison_text = f"{outcome}, {format_p_value(verdict.p)}" if outcome else MISSING_VALUE
        row |= {"Query ratio": format_query_ratio(verdict), "Against undefended": comparison_text}
    fastest_attack_text = MISSING_VALUE
    if verdict.best_attack:
        fastest_attack_text = f"{verdict.best_attack.title} ({verdict.best_attack_wins:.4g})"
    return row | {"Fastest attack (images)": fastest_attack_text, "Attacks": str(verdict.attacks)}


def _build_notes(audit: AuditGroup) -> Iterator[str]:
    verdicts = audit.verdicts.values()
    if not audit.is_current:
        yield PARTIAL_NOTE if audit.is_partial else EARLIER_LIST_NOTE
    yield (
        "Worst-case attack success rate (ASR): of the "
        f"{max(verdict.attacked for verdict in verdicts)} images "
        "that the undefended model classifies correctly, the share on which any attack succeeded."
    )
    yield "Robust accuracy is over all images, under the same attacks."
    yield from describe_reference(audit)
    if audit.surrogate_audits:
        yield "Attacks with a surrogate model are in a table of their own."
    yield describe_query_cap(audit)
    yield "Parentheses hold 95% confidence intervals."
    if (seed_count := max(verdict.seeds for verdict in verdicts)) > 1:
        yield f"Means over up to {seed_count} seeds, with their standard deviation (sd)."
    if audit.undefended and len(verdicts) > 1:
        yield (
            "The query ratio is to the undefended model. Comparisons use the attacks that both "
            "share; p is corrected for all the pairs."
        )
    titles_by_missing_attacks = defaultdict(list)
    for verdict in verdicts:
        if verdict.not_run:
            titles_by_missing_attacks[verdict.not_run].append(verdict.defense.title)
    for missing_attacks, titles in sorted(titles_by_missing_attacks.items()):
        yield f"Not run against {', '.join(titles)}: {missing_attacks}."
    skipped_attacks = {
        name for worst_case in audit.worst_cases.values() for name in worst_case.skipped_attacks
    }
    if skipped_attacks:
        yield f"Left out where they do not apply: {', '.join(sorted(skipped_attacks))}."
    yield from describe_skipped_attacks(audit, "always")
    yield from describe_skipped_attacks(audit, "refusals")
