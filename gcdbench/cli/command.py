"""Expands the command line's overrides into the cells of a sweep."""

import os
import re
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from gcdbench.cli import catalog
from gcdbench.cli.compose import compose_config, get_names, get_search_path_overrides, quote_value
from gcdbench.cli.overrides import (
    format_choices,
    get_selected_configs,
    parse_overrides,
    validate_overrides,
)
from gcdbench.errors import InputError
from gcdbench.models.formats import is_serialized_model
from gcdbench.storage.catalog import AUDIT_EXPERIMENTS
from gcdbench.storage.records import get_timestamp

COMMAND_SETTINGS = ("results_dir", "race", "fail_above", "surrogates", "baselines")
"""Settings that cannot be swept. Neither can Hydra's own."""


@dataclass
class Command:
    """A validated command line.

    Attributes:
        hydra_overrides: The overrides of the `hydra` node, which all cells share.
        cells: The task overrides of each combination of the swept values.
        results_directory: The value of `results_dir`.
        log_directory: A directory that is unique to this command.
        is_audit: Whether the experiment defines an attack suite.
        fail_above: The highest worst-case attack success rate that passes, in percent.
        has_baselines: Whether `baselines` adds cells, so that the command writes their table.
    """

    hydra_overrides: list[str]
    cells: list[list[str]]
    results_directory: Path
    log_directory: Path
    is_audit: bool
    fail_above: float | None
    has_baselines: bool = False

    @property
    def first_cell_overrides(self) -> list[str]:
        return [*self.cells[0], *self.hydra_overrides]


def build_command(arguments: list[str], config_directory: Path | None) -> Command:
    """Validate the KEY=VALUE `arguments` and plan the sweep that they describe."""
    parsed_overrides = _infer_model_config(parse_overrides(arguments))
    selected_configs = get_selected_configs(parsed_overrides, config_directory)
    first_choices = {group: names[0] for group, names in selected_configs.items()}
    config = compose_config(
        [*format_choices(first_choices), *_get_command_overrides(parsed_overrides)],
        config_directory,
    )
    if is_default_audit := "suite" in config and "attack" not in selected_configs:
        _check_audit_norm(parsed_overrides, config)
    sweep_parameters = {
        key: str(values) for key, values in (config.hydra.sweeper.params or {}).items()
    }
    swept_configs = {key: values.split(",") for key, values in sweep_parameters.items()} | {
        group: names
        for group, names in selected_configs.items()
        if len(names) > 1 or group in sweep_parameters
    }
    overrides, optional_keys = validate_overrides(
        parsed_overrides, config, first_choices, swept_configs, config_directory
    )
    results_directory = Path(str(config.results_dir)).expanduser()
    log_directory = results_directory / "logs" / f"{datetime.now():%Y%m%d-%H%M%S.%f}-{os.getpid()}"
    overrides += [
        f"results_dir={quote_value(results_directory)}",
        f"hydra.sweep.dir={quote_value(log_directory)}",
        "hydra.job.chdir=false",  # relative paths, results_dir included, refer to the caller's cwd
        "+plan=default",
        f"plan.start_time={quote_value(get_timestamp())}",
        f"plan.config_directory={quote_value(config_directory) if config_directory else 'null'}",
        f"plan.optional_overrides=[{','.join(optional_keys)}]",
        f"plan.is_default_audit={is_default_audit}",
        *_plan_attacks(config, swept_configs.get("attack", [])),
        *_plan_surrogates(config, config_directory),
        *get_search_path_overrides(config_directory),
    ]
    task_overrides = [override for override in overrides if not _is_hydra_override(override)]
    cells = _expand_sweep([*format_choices(sweep_parameters), *task_overrides], selected_configs)
    baselines = get_names(config.baselines)
    return Command(
        hydra_overrides=list(filter(_is_hydra_override, overrides)),
        cells=_add_baseline_cells(cells, baselines, config_directory),
        results_directory=results_directory,
        log_directory=log_directory,
        is_audit="suite" in config,
        has_baselines=bool(baselines),
        fail_above=_validate_fail_above(config),
    )


def _infer_model_config(parsed_overrides: list[Override]) -> list[Override]:
    """Select `model=custom` if `model` is unset, and a factory, function or model file is given."""
    overrides_by_key = {override.key_or_group: override for override in parsed_overrides}
    is_custom = "model.factory" in overrides_by_key or "model.function" in overrides_by_key
    if override := overrides_by_key.get("model.checkpoint"):
        is_sweep = override.is_discrete_sweep()
        value = next(override.sweep_iterator()) if is_sweep else override.value()
        is_custom = is_custom or is_serialized_model(Path(str(getattr(value, "text", value))))
    if is_custom and "model" not in overrides_by_key:
        return [*parse_overrides(["model=custom"]), *parsed_overrides]
    return parsed_overrides


def _get_command_overrides(parsed_overrides: list[Override]) -> list[str]:
    """Return the overrides that apply to all cells, and those that `results_dir` interpolates."""
    results_dir_text = "".join(
        str(override.input_line)
        for override in parsed_overrides
        if override.key_or_group == "results_dir"
    )
    command_keys = [*COMMAND_SETTINGS, *re.findall(r"\$\{([\w.]+)\}", results_dir_text)]
    command_overrides = []
    for override in parsed_overrides:
        if (key := override.key_or_group) in command_keys or _is_hydra_override(key):
            if override.is_sweep_override():
                raise InputError(f"{key} cannot be swept. Quote a value that contains a comma.")
            command_overrides.append(str(override.input_line))
    return command_overrides


def _is_hydra_override(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def _plan_attacks(config: DictConfig, swept_attacks: list[str]) -> list[str]:
    """Return the overrides that put all attacks in one cell, as early stopping requires."""
    # attack=none only measures the utility cost, which every other attack's run includes.
    names = [name for name in swept_attacks if name != "none"]
    if not (config.race or "suite" in config) or len(names) < 2:
        return []
    return ["attack=none", *(f"+attack@plan.batched_attacks.{name}={name}" for name in names)]


def _plan_surrogates(config: DictConfig, config_directory: Path | None) -> list[str]:
    model_configs = catalog.list_available_configs("model", config_directory)
    names = (name for name in get_names(config.surrogates) if name in model_configs)
    return [f"+model@plan.surrogates.{name}={name}" for name in names]


def _expand_sweep(overrides: list[str], selected_configs: dict[str, list[str]]) -> list[list[str]]:
    """Return every combination of the swept values. The last override of each key applies."""
    overrides_by_key = {}
    for override in parse_overrides(overrides):
        key = override.get_key_element()
        if not override.is_sweep_override():
            overrides_by_key[key] = [str(override.input_line)]
        elif not override.is_discrete_sweep():
            raise InputError(f"{key} must be swept over a list of values or a range().")
        elif swept_values := selected_configs.get(key) or list(override.sweep_string_iterator()):
            overrides_by_key[key] = [f"{key}={value}" for value in swept_values]
        else:
            raise InputError(f"{override.input_line} has no values.")
    return [list(cell) for cell in product(*overrides_by_key.values())]


def _check_audit_norm(parsed_overrides: list[Override], config: DictConfig) -> None:
    """Reject an `attack.norm` for which the selected audit's attacks are not made."""
    experiment = config.hydra.runtime.choices.experiment
    for override in parsed_overrides:
        if override.key_or_group == "attack.norm" and experiment in AUDIT_EXPERIMENTS.values():
            norm = str(override.input_line).partition("=")[2]
            if AUDIT_EXPERIMENTS.get(norm) != experiment:
                choices = (
                    f"experiment={name} for {key}" for key, name in AUDIT_EXPERIMENTS.items()
                )
                raise InputError(
                    f"experiment={experiment} has no attack list for attack.norm={norm}. "
                    f"Remove attack.norm, and use {' or '.join(choices)}."
                )


def _add_baseline_cells(
    cells: list[list[str]], baselines: list[str], config_directory: Path | None
) -> list[list[str]]:
    """Repeat the sweep for each baseline, without the overrides of the defense's settings."""
    baseline_cells = []
    for choice in (f"defense={name}" for name in baselines):
        get_selected_configs(parse_overrides([choice]), config_directory)  # validates the name
        baseline_cells += [
            [choice, *(line for line in cell if not re.match(r"[+~]*defense[.=]", line))]
            for cell in cells
        ]
    return list({frozenset(cell): cell for cell in (*cells, *baseline_cells)}.values())


def _validate_fail_above(config: DictConfig) -> float | None:
    if (percent := config.fail_above) is None:
        return None
    if "suite" not in config:
        raise InputError("fail_above applies to an audit's verdicts. Add experiment=audit.")
    if type(percent) not in (int, float) or not 0 <= percent <= 100:
        raise InputError(f"fail_above={percent}: expected a percentage, such as fail_above=40.")
    return percent
