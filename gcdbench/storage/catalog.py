"""The configs that ship with the package."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

_PACKAGED_DIRECTORY = Path(__file__).parents[1] / "configs"
CONFIG_DIRECTORY = (
    _PACKAGED_DIRECTORY if _PACKAGED_DIRECTORY.is_dir() else Path(__file__).parents[2] / "configs"
)

ATTACK_FAMILIES = {
    "score": "score-based",
    "adaptive": "adaptive",
    "decision": "decision-based (hard-label)",
    "transfer": "transfer",
    "evasion": "evasion of stateful defenses",
}
"""The title of each value of an attack config's `_catalog_.family`."""
AUDIT_EXPERIMENTS = {"linf": "audit", "l2": "audit_l2"}
"""The experiment config of each norm that has an audit."""


def read_config_comments(directory: Path, group: str) -> dict[str, str]:
    """Return the first comment of each config of `group` in `directory`, by config name."""
    comments_by_name = {}
    for path in sorted(directory.glob(f"{group}/*.yaml")):
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        comments = (line[2:] for line in lines if line.startswith("# ") and "@package" not in line)
        comments_by_name[path.stem] = next(comments, "")
    return comments_by_name


@cache
def load_config(group: str, name: str) -> Any:
    """Return a config as an unresolved dict, merged with its defaults from the same group."""
    config = yaml.safe_load((CONFIG_DIRECTORY / group / f"{name}.yaml").read_bytes())
    base_names = (
        entry
        for entry in config.pop("defaults", [])
        if isinstance(entry, str) and entry != "_self_"
    )
    return OmegaConf.to_container(
        OmegaConf.merge(*(load_config(group, base_name) for base_name in base_names), config)
    )


@cache
def list_config_names(group: str) -> list[str]:
    return list(read_config_comments(CONFIG_DIRECTORY, group))


def get_attack_family(name: str) -> str | None:
    """Return a key of `ATTACK_FAMILIES`, or None if `name` is no built-in attack config."""
    return _get_catalog_entry(name).get("family")


def is_our_attack(name: str) -> bool:
    """Return whether `name` is the config of this project's own attack, not of a published one."""
    return _get_catalog_entry(name).get("origin") == "ours"


def _get_catalog_entry(name: str) -> dict[str, str]:
    is_builtin = name in list_config_names("attack")
    return load_config("attack", name).get("_catalog_", {}) if is_builtin else {}


def build_config_root(names_by_group: dict[str, str]) -> DictConfig:
    """Return the configs named by group, under one root in which their interpolations resolve.

    A name that is no built-in config gets an empty config.
    """
    return OmegaConf.create(
        {
            group: load_config(group, name) if name in list_config_names(group) else {}
            for group, name in names_by_group.items()
        }
    )


def get_audit_suite(norm: str = "linf") -> dict[str, list[str]]:
    """Return an audit's attack configs by requirement: `always`, `refusals` or `surrogates`.

    A norm without an audit gets the ℓ∞ list, which its runs never complete.
    """
    groups = load_config("experiment", AUDIT_EXPERIMENTS.get(norm, "audit"))["suite"]
    return {requirement: names.split(",") for requirement, names in groups.items()}
