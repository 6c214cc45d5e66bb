"""Labels a stored model, defense or attack with its config's name and its changed settings."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gcdbench.report import published
from gcdbench.report.configs import (
    METADATA_KEYS,
    drop_learned_settings,
    get_config_comments,
    split_config_comment,
)
from gcdbench.storage.catalog import is_our_attack
from gcdbench.storage.config_matching import flatten_settings, resolve_class_configs
from gcdbench.storage.records import Record

PAPER_ORDER = [*published.DEFENSES, *published.ATTACKS, *published.ADAPTIVE_ATTACKS]
OUR_ATTACK_MARK = " [ours]"
EXPERIMENTAL_CLASSES = {"Lookalike", "Recognition"}
"""Recognition is Lookalike's fitted gate, so it also identifies a user's subclass."""


@dataclass(frozen=True, order=True)
class MethodLabel:
    """Sorts in the paper's order, then by name, then by the values of its settings."""

    sort_key: tuple[Any, ...]
    name: str = field(compare=False)
    """The config's file stem, or the name that the user gave."""
    display_name: str = field(compare=False)
    explanation: str = field(compare=False)
    varying_settings: Record = field(compare=False)
    """The settings that differ between the stored methods of this name."""
    label_settings: Record = field(compare=False)
    """The settings that the label shows."""
    revision_index: int = field(compare=False)
    """0 for the latest. Higher ones had the same name and settings, but other code or files."""
    experimental: bool = field(compare=False)
    """The defense is or contains one that attacks outside the audit are known to break."""
    solver: str = field(default="", compare=False)
    """The solver of a defense that is or contains GCD."""
    is_our_attack: bool = field(default=False, compare=False)
    """It is an attack of this project, not a published one or a user's."""

    @property
    def details(self) -> list[str]:
        setting_texts = [
            f"{key} unset" if value is None else f"{key}={value}"
            for key, value in self.label_settings.items()
        ]
        return (
            [*setting_texts, f"earlier {self.revision_index}"]
            if self.revision_index
            else setting_texts
        )

    @property
    def title(self) -> str:
        return self._add_marks(self.display_name)

    @property
    def marked_name(self) -> str:
        """`str(self)`, with the mark of an experimental defense or of our attack."""
        return self._add_marks(self.name)

    def _add_marks(self, name: str) -> str:
        details = [*self.details, "experimental"] if self.experimental else self.details
        return append_details(name, details) + OUR_ATTACK_MARK * self.is_our_attack

    def __str__(self) -> str:
        return append_details(self.name, self.details)


def append_details(name: str, details: list[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name


def label_methods(records: list[Record], group: str) -> list[MethodLabel]:
    """Label the `group` ("model", "defense" or "attack") of each record, given newest first."""
    keys = [
        repr((record["names"][group], _select_settings(record, group, record[group])))
        for record in records
    ]
    first_records = _select_first_records(keys, records)
    stored_methods = {
        key: _parse_method(records[keys.index(key)], first_record, group)
        for key, first_record in first_records.items()
    }
    labels: dict[str, MethodLabel] = {}
    for key in dict.fromkeys(keys):
        method = stored_methods[key]
        same_name_methods = [
            other for other in stored_methods.values() if other.name == method.name
        ]
        varying_settings = _find_varying_settings(method, same_name_methods)
        setting_sort_keys = tuple(
            (name, *_get_sort_key(value)) for name, value in varying_settings.items()
        )
        revision_index = sum(
            other.sort_key[1:3] == (method.name, setting_sort_keys) for other in labels.values()
        )
        display_name_owner = next(
            other.name
            for other in stored_methods.values()
            if other.display_name == method.display_name
        )
        labels[key] = MethodLabel(
            sort_key=(
                [*PAPER_ORDER, method.name].index(method.name),
                method.name,
                setting_sort_keys,
                revision_index,
            ),
            name=method.name,
            display_name=method.display_name if method.name == display_name_owner else method.name,
            explanation=method.explanation,
            varying_settings=varying_settings,
            label_settings=_select_label_settings(
                method, same_name_methods, varying_settings, group
            ),
            revision_index=revision_index,
            experimental=method.experimental,
            solver=_find_solver(records[keys.index(key)][group]),
            is_our_attack=group == "attack"
            and is_our_attack(first_records[key]["configs"].get(group, "")),
        )
    return [labels[key] for key in keys]


def _select_first_records(keys: list[str], records: list[Record]) -> dict[str, Record]:
    """Return the oldest record of each key, oldest first."""
    first_records: dict[str, Record] = {}
    for key, record in sorted(zip(keys, records, strict=True), key=lambda pair: pair[1]["created"]):
        first_records.setdefault(key, record)
    return first_records


class _StoredMethod(NamedTuple):
    name: str
    display_name: str
    explanation: str
    settings: Record
    overrides: Record
    """The settings that differed from its config's when it was first run."""
    experimental: bool


def _parse_method(record: Record, first_record: Record, group: str) -> _StoredMethod:
    learned_names = record["learned_settings"] if group == "defense" else None
    settings = _select_settings(record, group, drop_learned_settings(record[group], learned_names))
    if group == "model":  # other weights are "earlier" only for the same file and precision
        settings |= {"checkpoint": record["sources"].get("model"), "precision": record["precision"]}
    overrides = _select_settings(record, group, record["changed_settings"].get(group, {}))
    if group == "defense":
        overrides |= {key: settings.get(key) for key in _list_overridden_keys(first_record)}
    class_names = {
        value for key, value in flatten_settings(record[group]) if key.split(".")[-1] == "class"
    }
    is_experimental = group == "defense" and bool(class_names & EXPERIMENTAL_CLASSES)
    return _StoredMethod(*_get_display_names(record, group), settings, overrides, is_experimental)


def _list_overridden_keys(record: Record) -> list[str]:
    """List the defense's settings that the command line set and no built-in config has."""
    names = record["names"]
    configs = resolve_class_configs(
        "defense", record["defense"]["class"], names["dataset"], names["model"]
    )
    config = configs.get(record["configs"].get("defense"), {})
    keys = re.findall(r"(?:^|, )([\w.]+)=", record["changes"].get("defense", ""))
    return [key for key in keys if config.get(key) is None]


def _find_solver(description: Record) -> str:
    settings = flatten_settings(description)
    return ", ".join(str(value) for key, value in settings if key.split(".")[-1] == "solver")


def _get_display_names(record: Record, group: str) -> tuple[str, str, str]:
    """Return the name, the display name and the explanation of a stored method."""
    name, stored_comment = record["names"][group], record["about"].get(group, "")
    comments = get_config_comments(group)
    if stem := record["configs"].get(group):
        display_name, explanation = split_config_comment(comments.get(stem, stored_comment))
        display_name = display_name.removesuffix(" (experimental)")  # MethodLabel.title adds it
        return stem, display_name.replace("-linf", "-ℓ∞").replace("-l2", "-ℓ2") or stem, explanation
    if stored_comment:
        display_name, explanation = split_config_comment(stored_comment)
        return name, display_name or name, explanation
    return (
        name,
        name,
        split_config_comment(comments.get(_find_nearest_config(record, group), ""))[1],
    )


def _find_nearest_config(record: Record, group: str) -> str:
    """Return the built-in config whose comment best explains a method that the user named."""
    names, settings = record["names"], dict(flatten_settings(record[group]))
    configs = resolve_class_configs(group, settings["class"], names["dataset"], names["model"])

    def count_differences(stem: str) -> int:
        defaults = {"loss": None} | configs[stem]
        return sum(value != settings.get(key) for key, value in defaults.items())

    return min(configs, key=count_differences, default="")


def _select_settings(record: Record, group: str, description: Record) -> Record:
    """Flatten `description`, without an attack's settings that its threat or protocol implies."""
    implied_keys = {"eps", "k"} if record.get("threat", {}).get("norm") == "l0" else {"eps"}
    if record["judging"] == "paper":
        implied_keys |= {"float32_update", "normalize_rows"}
    return {
        key: value
        for key, value in sorted(flatten_settings(description))
        if group != "attack" or key.rpartition(".")[2] not in implied_keys
    }


def _find_varying_settings(method: _StoredMethod, same_name_methods: list[_StoredMethod]) -> Record:
    keys = {key for other in same_name_methods for key in other.settings}
    return {
        key: method.settings.get(key)
        for key in sorted(keys)
        if not _is_metadata_key(key)
        and any(other.settings.get(key) != method.settings.get(key) for other in same_name_methods)
    }


def _select_label_settings(
    method: _StoredMethod,
    same_name_methods: list[_StoredMethod],
    varying_settings: Record,
    group: str,
) -> Record:
    """Return the overrides, and the varying settings that no override accounts for.

    A model's overrides, such as its normalization, are shown only where two models differ in them.
    A defense is compared only with earlier ones, so that no later run changes its label.
    `same_name_methods` is ordered oldest first.
    """
    overridden_keys = {key for other in same_name_methods for key in other.overrides}
    overrides = {
        key: value
        for key, value in method.overrides.items()
        if key in varying_settings or (group != "model" and key in method.settings)
    }
    if group == "defense":
        return overrides | {
            key: value
            for key, value in varying_settings.items()
            if key in method.overrides or value != _find_first_default(key, same_name_methods)
        }
    return overrides | {
        key: value
        for key, value in varying_settings.items()
        if key not in overridden_keys and value is not None
    }


def _find_first_default(key: str, methods: list[_StoredMethod]) -> object:
    """Return the value of the setting `key` in the first method that did not override it."""
    return next(method.settings.get(key) for method in methods if key not in method.overrides)


def _is_metadata_key(key: str) -> bool:
    return key.rpartition(".")[2] in METADATA_KEYS and not key.endswith(".class")


def _get_sort_key(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))
