"""Loads a network's state dict from a checkpoint, and accounts for the remaining entries."""

import re
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gcdbench.errors import InputError
from gcdbench.models.base import print_notice
from gcdbench.models.checkpoints import Checkpoint
from gcdbench.models.preprocessing import Normalization
from gcdbench.models.stored_normalization import (
    find_normalization_keys,
    parse_normalization,
    split_words,
)

AVERAGED_WEIGHTS_PATTERN = re.compile(r"(?<![a-z])(?:ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
COMMON_PREFIX_PATTERN = re.compile(r"((state_dict|model_state_dict|net|model|module)[./])*")
TRAINER_STATE_PATTERN = re.compile(
    r"opt(im|imi[sz]ers?)?|(lr)?sched(ulers?)?|scaler|amp|rng|random|callbacks|loops"
)
"""A word in a top-level key under which nothing affects inference."""
MAX_LISTED_KEYS = 5


def load_state_dict(
    network: nn.Module, checkpoint: Checkpoint, path: Path, has_settings: bool = False
) -> Normalization | None:
    """Load the weights into `network`, and return the normalization that is stored with them.

    Under one prefix, `checkpoint` must hold all of the network's keys and no other tensor but a
    normalization. A notice lists the unused tensors outside that prefix. `has_settings` tells
    whether the user set the normalization, so that an unreadable stored one is no error.
    """
    network_keys = {strip_wrapper_names(key): key for key in network.state_dict()}
    checkpoint = {strip_wrapper_names(key): value for key, value in checkpoint.items()}
    prefix, *copy_prefixes = _rank_prefixes(set(network_keys), checkpoint, path)
    weight_keys = {
        weight_prefix + key for weight_prefix in (prefix, *copy_prefixes) for key in network_keys
    }
    extra_entries = {
        key: value
        for key, value in checkpoint.items()
        if key not in weight_keys and not _is_trainer_state(key)
    }
    normalization_entries = {
        key: extra_entries.pop(key) for key in find_normalization_keys(extra_entries)
    }
    extra_tensor_keys = [key for key, value in extra_entries.items() if _holds_tensor(value)]
    unexpected_keys = [
        key
        for key, value in extra_entries.items()
        if isinstance(value, Tensor) and re.fullmatch(f"{re.escape(prefix)}[^/]+", key)
    ]
    state_dict = {key[len(prefix) :]: checkpoint[key] for key in unexpected_keys} | {
        network_key: checkpoint[prefix + key]
        for key, network_key in network_keys.items()
        if prefix + key in checkpoint
    }
    _load_exact_state(network, state_dict, path)
    normalization = parse_normalization(normalization_entries, network, path, has_settings)
    if unused_keys := [*copy_prefixes, *extra_tensor_keys]:
        print_notice(
            f"of {path}, the weights under {prefix!r} are used, and not {format_keys(unused_keys)}."
        )
    return normalization


def format_keys(keys: list[str]) -> str:
    key_text = ", ".join(map(repr, keys[:MAX_LISTED_KEYS]))
    remaining_count = len(keys) - MAX_LISTED_KEYS
    return f"{key_text} and {remaining_count} more" if remaining_count > 0 else key_text


def strip_wrapper_names(key: str) -> str:
    """Remove what torch.compile and DataParallel insert into keys, at any depth."""
    return re.sub(r"(?<![^./])(_orig_mod\.|module\.)+", "", key)


def _holds_tensor(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Tensor) for item in items)


def _is_trainer_state(key: str) -> bool:
    words = split_words(key.partition("/")[0])
    return key.endswith("n_averaged") or (
        any(map(TRAINER_STATE_PATTERN.fullmatch, words)) and ("/" in key or "rng" in words)
    )


def _load_exact_state(network: nn.Module, state_dict: dict[str, Any], path: Path) -> None:
    versioned_state: Any = OrderedDict(state_dict)
    # Other layers treat a missing version as their oldest, and still load. Quantized ones do not.
    versioned_state._metadata = {
        name: {"version": module._version}
        for name, module in network.named_modules()
        if type(module).__module__.startswith("torch.ao")
    }
    try:
        network.load_state_dict(versioned_state)
    except (RuntimeError, KeyError) as error:
        details = " ".join(line.strip()[:200] for line in str(error).splitlines()[1:4])
        if re.search(r"size mismatch for \S*(pos_embed|position)", str(error)):
            details += " If it was trained at another image size, give that as model.size."
        raise InputError(
            f"{path} does not fit the model. {details or f'It lacks {error}.'}"
        ) from None


def _rank_prefixes(network_keys: set[str], checkpoint: Checkpoint, path: Path) -> list[str]:
    """Return the prefix of each copy of the weights. The first, averaged if any, is to be used."""
    match_counts = Counter(
        key[: boundary.start()]
        for key in checkpoint
        for boundary in re.finditer(r"^|(?<=[./])", key)
        if key[boundary.start() :] in network_keys
    )
    if not match_counts:  # use the dict with the first tensor, whose keys the error will show
        first_key = next(key for key, value in checkpoint.items() if isinstance(value, Tensor))
        return [first_key[: first_key.rfind("/") + 1]]
    max_count = max(match_counts.values())
    ranks = {
        prefix: (
            len(AVERAGED_WEIGHTS_PATTERN.findall(prefix)),
            not prefix,
            bool(COMMON_PREFIX_PATTERN.fullmatch(prefix)),
        )
        for prefix, count in match_counts.items()
        if count == max_count
    }
    best_prefix, *tied_prefixes = [
        prefix for prefix, rank in ranks.items() if rank == max(ranks.values())
    ]
    if tied_prefixes:
        raise InputError(
            f"{path} holds weights for the model under both {best_prefix!r} and "
            f"{tied_prefixes[0]!r}. Save the ones to test in a file of their own."
        )
    copy_prefixes = [prefix for prefix, count in match_counts.items() if 2 * count > max_count]
    return [best_prefix, *(prefix for prefix in copy_prefixes if prefix != best_prefix)]
