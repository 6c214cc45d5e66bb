"""Device selection, and the numerical settings of CUDA kernels."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gcdbench.errors import InputError
from gcdbench.runtime.modules import Network, get_first_weight

CPU = torch.device("cpu")
_cudnn: Any = torch.backends.cudnn  # its type stubs lack `conv`


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device with its index, so that it compares equal to a tensor's device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    available_devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available_devices.append("mps:0")
    if str(name) not in available_devices and f"{name}:0" not in available_devices:
        raise InputError(
            f"device={name} is not available. Choose from auto, {', '.join(available_devices)}."
        )
    return torch.empty(0, device=name).device


def get_device_and_dtype(
    network: Network, device: torch.device | None = None
) -> tuple[torch.device, torch.dtype]:
    """Return the weights' device and dtype; `device` and float32 for a model without weights."""
    weight = get_first_weight(network)
    return (device or CPU, torch.float32) if weight is None else (weight.device, weight.dtype)


def get_scores_device(device: torch.device) -> torch.device:
    """Return the device for the scores of a model on `device`. MPS does not support float64."""
    return CPU if device.type == "mps" else device


def get_tf32_operations() -> tuple[str, ...]:
    """Return the operations for which PyTorch currently allows TF32 on a GPU that supports it."""
    settings = {"convolutions": _cudnn.conv, "products": torch.backends.cuda.matmul}
    return tuple(name for name, setting in settings.items() if setting.fp32_precision == "tf32")


@contextmanager
def use_deterministic_kernels(exact: bool) -> Iterator[None]:
    """Select deterministic cuDNN kernels, and disable TF32 if `exact`.

    Reading `fp32_precision` resolves inheritance, so writing an inherited value back would detach
    that setting from its parent. Parents are therefore overridden first: a setting that still
    differs has a value of its own, and only those are written and restored. The legacy
    `allow_tf32` flags are never accessed, as they raise once both interfaces have been used.
    """
    backends, cudnn = torch.backends, _cudnn
    overrides: list[tuple[Any, str, Any]] = [
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
    ]
    if exact:
        ordered_settings = backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul
        overrides += [(setting, "fp32_precision", "ieee") for setting in ordered_settings]
    with ExitStack() as stack:
        for owner, name, value in overrides:
            if (previous_value := getattr(owner, name)) != value:
                setattr(owner, name, value)
                stack.callback(setattr, owner, name, previous_value)
        yield


def describe_device(device: torch.device, exact: bool) -> str:
    """Return the device's name, and the operations for which it uses TF32."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type.upper()
    name = torch.cuda.get_device_name(device)
    supports_tf32 = torch.cuda.get_device_capability(device) >= (8, 0)
    allows_tf32 = supports_tf32 and not exact and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    operations = get_tf32_operations() if allows_tf32 else ()
    return f"{name}, TF32 {' and '.join(operations)}" if operations else name
