"""Composes Hydra configs, and builds jobs from them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from gcdbench.cli.catalog import list_available_configs
from gcdbench.cli.plan import Plan, read_plan
from gcdbench.errors import InputError
from gcdbench.settings import import_object, instantiate_config
from gcdbench.storage import redaction
from gcdbench.storage.catalog import CONFIG_DIRECTORY

if TYPE_CHECKING:
    from gcdbench.experiment.task import Job

JOB_GROUPS = ("dataset", "model", "defense", "attack")
PATH_SETTINGS = {"model": "checkpoint", "dataset": "path"}
NON_JOB_KEYS = ("hydra", "plan", "fail_above")


def quote_value(text: object) -> str:
    """Quote a value for Hydra's override grammar."""
    return QuotedString(str(text), Quote.single).with_quotes()


def get_search_path_overrides(config_directory: Path | None) -> list[str]:
    if not config_directory:
        return []
    return [f"hydra.searchpath=[{quote_value(f'file://{config_directory.resolve()}')}]"]


def compose_config(overrides: list[str], config_directory: Path | None = None) -> DictConfig:
    """Compose one config from the built-in configs and those in `config_directory`."""
    overrides = [*overrides, *get_search_path_overrides(config_directory)]
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY)):
        return hydra.compose("config", overrides, return_hydra_config=True)


def compose_job(*overrides: str) -> "Job":
    """Return the job that a command line with these overrides would run."""
    config = compose_config(list(overrides))
    return build_jobs(config, config.hydra)[0]


def build_jobs(config: DictConfig, hydra_config: Any) -> list["Job"]:
    """Build a job for the config's attack, or one for each of `plan.batched_attacks`."""
    plan, choices = read_plan(config), hydra_config.runtime.choices
    job_keys = [str(key) for key in config if key not in NON_JOB_KEYS]
    unresolved_config: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, job_keys))
    redaction.register_secrets([unresolved_config, plan.batched_attacks, plan.surrogates])
    attack_configs = {choices["attack"]: unresolved_config["attack"]}
    if plan.batched_attacks:
        attack_settings = {
            key: value for key, value in unresolved_config["attack"].items() if key != "_target_"
        }
        attack_configs = {
            name: OmegaConf.merge(attack_config, attack_settings)
            for name, attack_config in plan.batched_attacks.items()
        }
    unresolved_config["surrogates"] = _get_surrogate_configs(config, plan)
    config_directory = Path(plan.config_directory) if plan.config_directory else None
    descriptions = {group: list_available_configs(group, config_directory) for group in JOB_GROUPS}
    root_config, jobs = OmegaConf.create(unresolved_config), []
    for name, attack_config in attack_configs.items():
        root_config.attack = attack_config
        job_config: Any = OmegaConf.to_container(root_config, resolve=True)
        redaction.register_secrets(job_config)
        dropped_keys = _drop_undefined_settings(job_config, plan.optional_overrides)
        changes = _describe_changes(
            hydra_config.overrides.task, dropped_keys, job_config["precision"]
        )
        selected_configs = {group: choices[group] for group in JOB_GROUPS} | {"attack": name}
        jobs.append(_build_job(job_config, selected_configs, changes, descriptions))
    return jobs


def get_names(value: Any) -> list[str]:
    """Return the config names in a setting that holds a list of them, or a single one."""
    return [value] if isinstance(value, str) else list(map(str, value or []))


def _get_surrogate_configs(config: DictConfig, plan: Plan) -> dict[str, Any]:
    """Return each surrogate's config. A name without a model config denotes a timm model."""
    timm_target = "gcdbench.models.sources.Timm"
    return {
        name: plan.surrogates.get(name) or {"_target_": timm_target, "name": name}
        for name in get_names(config.surrogates)
    }


def _build_job(
    job_config: dict[str, Any],
    selected_configs: dict[str, str],
    changes: dict[str, str],
    descriptions: dict[str, dict[str, str]],
) -> "Job":
    from gcdbench.experiment.task import Job

    if loss := job_config.pop("loss"):
        if (attack_loss := job_config["attack"].get("loss")) not in (None, loss):
            raise InputError(
                f"attack={selected_configs['attack']} sets loss={attack_loss}. Remove loss={loss}."
            )
        job_config["attack"]["loss"] = loss
    for group in JOB_GROUPS:
        if "_target_" not in job_config[group]:
            raise InputError(
                f"{group}/{selected_configs[group]}.yaml needs a line `_target_: module.Class`."
            )
    job_config["baselines"] = get_names(job_config["baselines"])
    if suite := job_config.get("suite"):
        job_config["suite"] = {group: attacks.split(",") for group, attacks in suite.items()}
    config_names = {
        group: job_config[group].get("_name_", selected_configs[group]) for group in JOB_GROUPS
    }
    paths = {group: job_config[group].get(key) for group, key in PATH_SETTINGS.items()}
    if job_config["attack"]["_target_"] is None:
        job_config["attack"] = None
    surrogates = {
        name: instantiate_config(source) for name, source in job_config.pop("surrogates").items()
    }
    return Job(
        **{key: instantiate_config(value) for key, value in job_config.items()},
        surrogates=surrogates,
        names=config_names,
        about={group: descriptions[group].get(config_names[group], "") for group in JOB_GROUPS},
        changes=changes,
        sources={
            group: redaction.redact_secrets(Path(str(path)).name)
            for group, path in paths.items()
            if path
        },
    )


def _describe_changes(
    overrides: list[str], dropped_keys: list[str], precision: str | None
) -> dict[str, str]:
    """Return the overridden settings of each group as text, with secrets masked."""
    override_lines = [override.lstrip("+") for override in overrides]
    override_lines = [line for line in override_lines if line.partition("=")[0] not in dropped_keys]
    if precision:
        override_lines.append(f"model.{precision}")
    changes = {}
    for group in JOB_GROUPS:
        prefix = f"{group}."
        settings = (line.removeprefix(prefix) for line in override_lines if line.startswith(prefix))
        changes[group] = redaction.redact_secrets(", ".join(settings))
    return changes


def _drop_undefined_settings(job_config: dict[str, Any], optional_keys: list[str]) -> list[str]:
    """Remove the `optional_keys` that this job's classes do not define, and return them."""
    dropped_keys = []
    for key in optional_keys:
        group, name = key.split(".")[:2]
        target = job_config[group].get("_target_")
        field_names = set(import_object(target).model_fields) if target else set()
        if "attack" in field_names:  # a wrapper forwards eps to the attack that it wraps
            field_names.add("eps")
        if name not in field_names | {"tuned"}:
            job_config[group].pop(name, None)
            dropped_keys.append(key)
    return dropped_keys
