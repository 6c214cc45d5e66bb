"""The `plan` config node: what a command passes to its cells besides the user's settings."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

PLAN_OVERRIDE_PREFIXES = ("+plan=", "plan.", "+attack@plan.", "+model@plan.")


@dataclass
class Plan:
    """Filled through Hydra overrides, so that it reaches the workers of every launcher.

    Attributes:
        start_time: When the command started, in ISO 8601.
        config_directory: The value of `--config-dir`.
        batched_attacks: The configs, by name, of attacks that share a cell and its batches.
        surrogates: The model configs, by name, that `surrogates=` selects.
        is_default_audit: Whether the attacks are an audit's list, and not the user's choice.
        optional_overrides: Keys that apply only to those swept configs that define them.
    """

    start_time: str = ""
    config_directory: str | None = None
    batched_attacks: dict[str, Any] = field(default_factory=dict)
    surrogates: dict[str, Any] = field(default_factory=dict)
    is_default_audit: bool = False
    optional_overrides: list[str] = field(default_factory=list)


ConfigStore.instance().store("default", Plan, group="plan")


def read_plan(config: DictConfig) -> Plan:
    """Return the config's plan, or an empty one. Interpolations are left unresolved."""
    plan_fields: Any = OmegaConf.to_container(config.plan) if "plan" in config else {}
    return Plan(**plan_fields)
