"""The audit's attacks as objects, for callers without Hydra."""

from itertools import chain
from typing import Any

from omegaconf import OmegaConf

from gcdbench.attacks import Attack
from gcdbench.settings import instantiate_config
from gcdbench.storage.catalog import build_config_root, get_audit_suite


def build_audit_attacks(eps: float | str | None, norm: str) -> list[tuple[str, Attack]]:
    """Return each attack's name and instance, configured as for `dataset=folder`."""
    attacks = []
    for config_name in chain.from_iterable(get_audit_suite(norm).values()):
        root_config = build_config_root({"dataset": "folder", "attack": config_name})
        if eps is not None:
            root_config.attack.eps = eps
        settings: Any = OmegaConf.to_container(root_config.attack, resolve=True)
        attacks.append((settings.get("_name_", config_name), instantiate_config(settings)))
    return attacks
