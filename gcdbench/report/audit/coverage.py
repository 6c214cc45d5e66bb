"""Which attack list a defense's runs complete: the current one, an earlier one, or none."""

from enum import IntEnum

from gcdbench.report.audit.worst_case import WorstCase
from gcdbench.storage.catalog import get_audit_suite
from gcdbench.storage.config_matching import get_stored_config_name
from gcdbench.storage.manifest import AttackList


class Coverage(IntEnum):
    """Ordered from best to worst."""

    CURRENT = 0
    EARLIER = 1
    """Complete under an attack list that the runs store, but not under the current one."""
    PARTIAL = 2


def assess_coverage(worst_case: WorstCase, with_surrogates: bool) -> tuple[Coverage, list[str]]:
    """Return the coverage of one seed's runs, and the current list's attacks that they lack."""
    attack_groups = ["always"]
    if worst_case.is_stateful:
        attack_groups.append("refusals")
    if with_surrogates:
        attack_groups.append("surrogates")
    finished_attacks = worst_case.runs.attack[worst_case.finished_mask]

    def find_missing_attacks(attack_list: AttackList, completed_attacks: set[str]) -> list[str]:
        required_attacks = (name for group in attack_groups for name in attack_list.get(group, []))
        return [
            name
            for name in required_attacks
            if name not in completed_attacks
            and get_stored_config_name(name) not in worst_case.skipped_attacks
        ]

    latest_revision_names = {
        attack.name for attack in finished_attacks if not attack.revision_index
    }
    current_list = get_audit_suite(worst_case.norm)
    if not (missing_attacks := find_missing_attacks(current_list, latest_revision_names)):
        return Coverage.CURRENT, missing_attacks
    all_revision_names = {attack.name for attack in finished_attacks}
    stored_lists = {
        repr(attack_list): attack_list
        for record in worst_case.runs.record
        for attack_list in record["attack_lists"]
        if all(attack_list.get(group) for group in attack_groups)
    }
    if any(
        not find_missing_attacks(attack_list, all_revision_names)
        for attack_list in stored_lists.values()
    ):
        return Coverage.EARLIER, missing_attacks
    return Coverage.PARTIAL, missing_attacks


def get_skip_reasons(worst_case: WorstCase, attack_group: str) -> dict[str, str]:
    """Return why each attack of `attack_group` that this defense requires did not apply to it."""
    can_reject = worst_case.is_stateful or worst_case.rows.refused.any()
    if attack_group == "refusals" and not can_reject:
        return {}
    listed_names = map(get_stored_config_name, get_audit_suite(worst_case.norm)[attack_group])
    required_names = {*listed_names} - {
        record["names"]["attack"] for record in worst_case.runs.record
    }
    return {
        name: reason
        for record in worst_case.runs.record[::-1]
        for name, reason in record.get("skip_reasons", {}).items()
        if name in required_names
    }
