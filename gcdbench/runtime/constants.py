"""Keeps device copies of a defense's fitted tensors, since an upload synchronizes with a GPU."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_copies = WeakIdKeyDictionary()


def cache_on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Get a constant tensor on a device, uploading it only in the first call.

    Args:
        tensor: A tensor that is never modified, such as a fitted setting.
        device: The device, such as `images.device`.

    Returns:
        `tensor` itself if it is on `device`, and else a copy that lives as long as it does.
    """
    if device not in (copies := _copies.setdefault(tensor, {})):
        with torch.inference_mode(False):
            if (copy := tensor.to(device)) is tensor:
                return tensor
        copies[device] = copy
    return copies[device]
