"""Compares a stored description with the built-in configs of its class."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from gcdbench.storage import catalog
from gcdbench.storage.records import Record


def match_configs(fields: Record) -> tuple[dict[str, str], dict[str, Record]]:
    """Find the built-in configs that a manifest's `names` refer to.

    Returns:
        For the model, the defense and the attack: the config's file stem, and the flat settings
        that differ from that config. A part is absent if no built-in config has its name.
    """
    names, stems, changed_settings = fields["names"], dict[str, str](), dict[str, Record]()
    for group in ("model", "defense", "attack"):
        if group not in fields:
            continue
        settings = dict(flatten_settings(fields[group]))
        configs = resolve_class_configs(group, settings["class"], names["dataset"], names["model"])
        differences = {
            stem: _find_differences(settings, config)
            for stem, config in configs.items()
            if names[group] in (stem, get_stored_config_name(stem, group))
        }
        if differences:
            stems[group], changed_settings[group] = min(
                differences.items(), key=lambda pair: len(pair[1])
            )
    return stems, changed_settings


def _find_differences(settings: Record, config: Record) -> Record:
    defaults = {"loss": None} | {key: value for key, value in config.items() if value is not None}
    return {key: settings.get(key) for key, value in defaults.items() if settings.get(key) != value}


def flatten_settings(settings: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested settings, under dotted keys."""
    for key, value in settings.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(index): element for index, element in enumerate(value)}
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def get_stored_config_name(stem: str, group: str = "attack") -> str:
    """Return the name that manifests give the method of the config file `stem`."""
    return _get_config(group, stem).get("_name_", stem)


@cache
def resolve_class_configs(
    group: str, class_name: str, dataset_name: str, model_name: str
) -> dict[str, Record]:
    """Return the flat settings of each config of a class, resolved for a dataset and a model."""
    configs = {}
    for stem in catalog.list_config_names(group):
        config = _get_config(group, stem)
        if str(config.get("_target_")).endswith(f".{class_name}"):
            config_root = catalog.build_config_root(
                {"dataset": dataset_name, "model": model_name, group: stem}
            )
            configs[stem] = {
                key: _resolve_setting(config_root, f"{group}.{key}")
                for key, _ in flatten_settings(config)
                if not key.endswith("_") and not key.startswith("tuned.")
            }
    return configs


def _get_config(group: str, stem: str) -> Record:
    return catalog.load_config(group, stem) if stem in catalog.list_config_names(group) else {}


def _resolve_setting(config_root: Any, key: str) -> Any:
    value = OmegaConf.select(config_root, key, throw_on_resolution_failure=False)
    return float(Fraction(value)) if re.fullmatch(r"\d+/\d+", str(value)) else value
