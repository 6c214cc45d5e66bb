"""Puts a defense's tensor settings on the model's device. A saved defense loads on the CPU."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from gcdbench.defenses.base import Defense
from gcdbench.runtime.constants import cache_on_device

_copies = WeakIdKeyDictionary()


def move_to_device(defense: Defense, device: torch.device) -> Defense:
    """Return `defense`, or a copy whose tensor settings are on `device`.

    The copy is cached, since compiled passes are keyed by the identity of its methods.
    """
    if device not in (copies := _copies.setdefault(defense, {})):
        settings = {
            name: tree_map_only(Tensor, lambda tensor: cache_on_device(tensor, device), value)
            for name, value in defense
            if tree_any_only(Tensor, lambda tensor: tensor.device != device, value)
        }
        copies[device] = defense.model_copy(update=settings) if settings else None
    return copies[device] or defense
