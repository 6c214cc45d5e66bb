"""Parses and validates the command line's overrides."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from gcdbench.cli import catalog
from gcdbench.cli.compose import compose_config, quote_value
from gcdbench.errors import InputError, suggest_name

TEXT_SETTING_PATTERN = (
    r"(dataset\.(?:path|labels)|model\.(?:checkpoint|url|name)|"
    r"public_model|data_root|results_dir)"
)
WHITE_BOX_ATTACK_PATTERN = (
    r"(auto.?attack|aa|(a|auto.?)?pgd|[a-z]{0,2}.?fgsm|bim|fab|cw|carlini.*|deep.?fool|white.?box)"
    r"([-_].*|l2|linf|t)?"
)


def parse_overrides(arguments: list[str]) -> list[Override]:
    parser, parsed_overrides = OverridesParser.create(), []
    for argument in arguments:
        try:
            parsed_overrides += parser.parse_overrides([_escape_override(argument)])
        except OverrideParseException as error:  # its message has the value, which may be a secret
            raise InputError(
                f"The setting {argument.partition('=')[0]!r} cannot be read. Check its spelling "
                "and brackets. A value with special characters needs two pairs of quotes, as in "
                "\"KEY='VALUE'\"."
            ) from error
    return parsed_overrides


def validate_overrides(
    parsed_overrides: list[Override],
    config: DictConfig,
    first_choices: dict[str, str],
    swept_configs: dict[str, list[str]],
    config_directory: Path | None,
) -> tuple[list[str], list[str]]:
    """Check that each key is defined by at least one of the swept configs.

    Args:
        parsed_overrides: The command line's overrides.
        config: The config composed from `first_choices`.
        first_choices: The first selected config of each group.
        swept_configs: The config names of each swept group.
        config_directory: The value of `--config-dir`.

    Returns:
        The overrides in Hydra's syntax, and the keys that only some swept configs may define.

    Raises:
        InputError: No config defines a key.
    """
    known_keys = set(_iterate_keys(OmegaConf.to_container(config)))
    overrides, optional_keys = [], []
    for override in parsed_overrides:
        key, line = override.key_or_group, str(override.input_line)
        group = re.split(r"[./]", key)[0]
        if (
            override.type is OverrideType.CHANGE
            and key not in catalog.CONFIG_GROUPS
            and group != "hydra"
        ):
            config_names = swept_configs.get(group, []) if group in catalog.CONFIG_GROUPS else []
            for name in config_names:
                if key not in known_keys:
                    other_config = compose_config(
                        format_choices(first_choices | {group: name}), config_directory
                    )
                    known_keys.update(_iterate_keys(OmegaConf.to_container(other_config)))
            if key not in known_keys:
                hint = suggest_name(key, sorted(known_keys))
                raise InputError(f"There is no setting {key!r}. {hint}")
            if config_names:
                line = f"++{line}"
                optional_keys.append(key)
        overrides.append(line)
    return overrides, optional_keys


def _escape_override(override: str) -> str:
    """Quote a path, which Hydra's grammar may reject, and bracket a list that is not a sweep."""
    if match := re.fullmatch(r"(surrogates|baselines)=([^\[]*,.*)", override):
        return f"{match[1]}=[{match[2]}]"
    if not (match := re.fullmatch(TEXT_SETTING_PATTERN + r"=([^'\"].*)", override)):
        return override
    key, text = match.groups()
    if not Path(text).exists():
        if text == "null" or "," in text:
            return override
        text = text.replace("\\", "/")  # PowerShell completes paths with backslashes on any system
    return f"{key}={quote_value(text)}"


def get_selected_configs(
    parsed_overrides: list[Override], config_directory: Path | None
) -> dict[str, list[str]]:
    """Return the names of the configs that the overrides select, by group."""
    available_configs = {
        group: catalog.list_available_configs(group, config_directory)
        for group in catalog.CONFIG_GROUPS
    }
    selected_configs = {}
    for override in parsed_overrides:
        if (group := override.key_or_group) in available_configs:
            value: Any = override.value()
            if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
                config_names = value.filter(list(available_configs[group]))
            elif override.is_sweep_override():
                config_names = list(override.sweep_string_iterator())
            else:
                config_names = [str(value)]
            for name in config_names or [str(override.input_line)]:
                _require_config(group, name, available_configs[group])
            selected_configs[group] = config_names
    return selected_configs


def _require_config(group: str, name: str, available_configs: dict[str, str]) -> None:
    """Raise unless the config exists. For defenses joined by `+`, register a Chain config."""
    if name in available_configs:
        return
    if group == "attack" and re.fullmatch(WHITE_BOX_ATTACK_PATTERN, name, re.IGNORECASE):
        raise InputError(
            f"There is no attack {name!r}: attack= selects a black-box attack. For the white-box "
            "reference (AutoAttack's APGD), run experiment=audit, or experiment=audit_l2."
        )
    first_name, _, remaining_names = name.partition("+")
    if group != "defense" or not remaining_names:
        raise InputError(f"There is no {group} {name!r}. {suggest_name(name, available_configs)}")
    for defense_name in (first_name, remaining_names):
        _require_config(group, defense_name, available_configs)
    chain_config = {"defaults": [f"{first_name}@first", f"{remaining_names}@then", "_self_"]}
    ConfigStore.instance().store(
        name, chain_config | {"_target_": "gcdbench.defenses.Chain"}, group
    )


def format_choices(choices: dict[str, str]) -> list[str]:
    return [f"{group}={name}" for group, name in choices.items()]


def _iterate_keys(config: Any, prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if key != "hydra":
            yield prefix + key
            if isinstance(value, dict):
                yield from _iterate_keys(value, f"{prefix}{key}.")
