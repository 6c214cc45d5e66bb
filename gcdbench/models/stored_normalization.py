"""Finds the input normalization among the entries of a checkpoint that are not weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.errors import InputError
from gcdbench.models.base import is_in_byte_units, print_notice
from gcdbench.models.preprocessing import Normalization

MAX_CHANNELS = 4
STATISTIC_NAMES = dict.fromkeys(("mean", "means", "mu"), "mean") | dict.fromkeys(
    ("std", "stds", "stdev", "stddev", "sd", "sds", "sigma"), "std"
)
INPUT_WORD_PATTERN = re.compile(
    r"normali[sz](e|er|ation)|standardi[sz](e|er|ation)|preproc\w*|transforms?"
)
"""A word of a key that names a step applied to the input."""
NEUTRAL_WORD_PATTERN = re.compile(
    r"\d+|norm|data(set)?|inputs?|images?|img|pixel|rgb|channels?|imagenet|cifar\d*|mnist|stats|layer"
    r"|train|val|test|args|h?params|hyper|parameters|config|cfg|meta(data)?|pretrained|default"
    r"|state|dict|model|net(work)?|weights|ema|swa"
)
"""A word that may qualify 'mean' or 'std' without making it a statistic of something else."""
OUTPUT_WORD_PATTERN = re.compile(
    r"loss(es)?|criterion|metrics?|acc(uracy|s)?|history|class(es)?|logits?"
)
"""A word of a key that does not concern the input."""


def split_words(key: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())


def find_normalization_keys(entries: Mapping[str, Any]) -> list[str]:
    """Return the keys that hold a normalization of the input, or by name or shape may do so."""
    keys = [key for key, value in entries.items() if _may_be_normalization(key, value)]
    # A single Python scalar, such as a noise level `sigma`, is a hyperparameter.
    return [] if len(keys) == 1 and isinstance(entries[keys[0]], int | float) else keys


def parse_normalization(
    entries: Mapping[str, Any], network: nn.Module, path: Path, has_settings: bool
) -> Normalization | None:
    """Return the normalization in `entries`, unless there is none or `network` applies it.

    Raises:
        InputError: If `entries` is not one mean and one std for pixels in [0,1], unless
            `has_settings`: the user has then stated the normalization.
    """
    if not entries:
        return None
    key_text = ", ".join(map(repr, entries))
    stored_normalization = _parse_mean_and_std(entries, f"stored in {path} as {key_text}")
    tensors = dict(network.named_buffers()) | dict(network.named_parameters())
    built_in_normalization = _parse_mean_and_std(
        {key: tensors[key] for key in tensors if _get_statistic(key)}, ""
    )
    if (
        stored_normalization
        and built_in_normalization
        and stored_normalization.matches(built_in_normalization)
    ):
        return None
    if stored_normalization and not built_in_normalization:
        return stored_normalization
    if not has_settings:
        raise InputError(
            f"{path} holds {key_text} beside the weights. That may be a normalization of the "
            "input, but it cannot be applied as one mean and one std of pixels in [0,1]. Set "
            "model.mean and model.std (to 0 and 1 for no normalization), or give a model.factory "
            "whose module has these keys."
        )
    print_notice(f"of {path}, {key_text} is not used; model.mean and model.std apply instead.")
    return None


def _get_statistic(key: str) -> str | None:
    """Return 'mean' or 'std' if `key` names that statistic of the input."""
    words = split_words(key)
    qualifiers = [
        word
        for word in words
        if not NEUTRAL_WORD_PATTERN.fullmatch(word) and not INPUT_WORD_PATTERN.fullmatch(word)
    ]
    return STATISTIC_NAMES.get(qualifiers[0]) if len(qualifiers) == 1 else None


def _may_be_normalization(key: str, value: Any) -> bool:
    words = split_words(key)
    if value is None or isinstance(value, bool) or any(map(OUTPUT_WORD_PATTERN.fullmatch, words)):
        return False
    if _get_statistic(key):
        return not (isinstance(value, int | float) and words[-1] in ("mu", "sigma", "sd"))
    is_input_step = any(map(INPUT_WORD_PATTERN.fullmatch, words))
    if isinstance(value, Tensor):
        return value.is_floating_point() and (is_input_step or _is_per_channel(value, words))
    has_normalization_name = bool(words) and words[-1].startswith("normali")
    return isinstance(value, list | tuple) and (
        has_normalization_name or (len(value) == 3 and not STATISTIC_NAMES.keys().isdisjoint(words))
    )


def _is_per_channel(tensor: Tensor, words: list[str]) -> bool:
    """Return whether `tensor` has the shape of a per-channel statistic, as a bias may too."""
    if tensor.ndim >= 3 and tensor.numel() == tensor.shape[-3] <= MAX_CHANNELS:
        return True
    return tensor.numel() == 3 and "bias" not in words


def _parse_mean_and_std(entries: Mapping[str, Any], origin: str) -> Normalization | None:
    """Return None unless all `entries` agree on one mean and one std for pixels in [0,1]."""
    statistics: dict[str | None, list[float]] = {}
    for key, value in entries.items():
        is_argument = isinstance(value, int | float) and "/" in key
        if is_argument and not any(map(INPUT_WORD_PATTERN.fullmatch, split_words(key))):
            return None  # args.mean and args.std may as well be the parameters of a noise
        channel_values = _parse_channel_values(value)
        if statistics.setdefault(_get_statistic(key), channel_values) != channel_values:
            return None
    if statistics.keys() != {"mean", "std"} or not all(statistics.values()):
        return None
    mean, std = statistics["mean"], statistics["std"]
    if min(std) <= 0 or is_in_byte_units(mean, std):  # byte units often come with BGR order
        return None
    return Normalization(mean, std, origin)


def _parse_channel_values(value: Any) -> list[float]:
    """Return the value for each channel, or an empty list if `value` is something else."""
    try:
        if isinstance(value, str):  # safetensors metadata
            value = [float(number) for number in value.strip("[]() ,").split(",")]
        tensor = torch.as_tensor(value).detach().float()
    except (TypeError, ValueError, RuntimeError):
        return []
    is_valid = tensor.squeeze().ndim <= 1 and tensor.numel() <= MAX_CHANNELS
    return tensor.flatten().tolist() if is_valid and tensor.isfinite().all() else []
