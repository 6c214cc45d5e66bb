"""The comments of the built-in configs, and the settings within a stored description."""

import re
from functools import cache
from typing import Any

from gcdbench.storage import catalog
from gcdbench.storage.config_matching import flatten_settings
from gcdbench.storage.records import Record

METADATA_KEYS = {"class", "module", "version", "code", "model_code", "behaviour", "files", "live"}
"""The keys of a stored description that are not settings."""


@cache
def get_config_comments(group: str) -> dict[str, str]:
    """Return the first comment of each built-in config in `group`, by its file stem."""
    return catalog.read_config_comments(catalog.CONFIG_DIRECTORY, group)


def split_config_comment(comment: str) -> tuple[str, str]:
    """Split `Readable name: explanation`. Without a colon the name is empty."""
    name, colon, explanation = comment.partition(": ")
    return (name, explanation) if colon else ("", comment)


def drop_learned_settings(description: Record, learned_names: list[str] | None) -> Record:
    """Return `description` without the settings that fitting produced.

    Args:
        description: A stored description, which may nest others.
        learned_names: Their dotted names. None, as in formats 1 and 2, stands for every setting
            that holds the hash of a tensor.
    """

    def drop_settings(settings: Record, prefix: str) -> Record:
        retained_settings = {}
        for key, value in settings.items():
            if learned_names is None:
                is_stage = settings["class"] == "Chain" and isinstance(value, dict)
                is_learned = not is_stage and contains_hash(key, value)
            else:
                is_stage = isinstance(value, dict) and "class" in value
                is_learned = prefix + key in learned_names
            if not is_learned:
                retained_settings[key] = (
                    drop_settings(value, f"{prefix}{key}.") if is_stage else value
                )
        return retained_settings

    return drop_settings(description, "")


def contains_hash(key: str, value: Any) -> bool:
    """Return whether the setting `key` held a tensor or a module, which is stored as a hash."""
    return any(
        re.search("'[0-9a-f]{16}'", repr(leaf))
        for name, leaf in flatten_settings({key: value})
        if name.rpartition(".")[2] not in METADATA_KEYS
    )
