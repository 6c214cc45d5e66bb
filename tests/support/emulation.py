"""Emulates a GPU on the CPU by tagging storages and enforcing PyTorch's device rules."""

from collections import Counter
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gcdbench.runtime import cuda_graphs

CPU = torch.device("cpu")
CROSS_DEVICE_OPS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
HOST_READ_OPS = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "item",
    "tolist",
    "nonzero",
    "equal",
}


def list_tensors(*values):
    return [tensor for tensor in tree_leaves(values) if isinstance(tensor, Tensor)]


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_emulated_device")


def emulate_convolution_relu(*args):
    return F.conv2d(*args).relu()


def emulate_convolution_add_relu(x, weight, addend, alpha, *args):
    return (F.conv2d(x, weight, *args) + alpha * addend).relu()


def get_storage_pointers(*values):
    return {tensor.untyped_storage().data_ptr() for tensor in list_tensors(values)}


class OperatorTape(TorchDispatchMode):
    """Records the operators that write memory, with views of their inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        """False keeps PyTorch from importing Dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        is_view = get_storage_pointers(output) <= get_storage_pointers(args, kwargs)
        if torch.Tag.inplace_view not in func.tags and (func._schema.is_mutable or not is_view):
            # New views keep the current shapes, even if a tensor's metadata changes in place later.
            self.calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, output))))
        return output

    def replay(self):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for func, args, kwargs, output in self.calls:
                results = list_tensors(func(*args, **kwargs or {}))
                for buffer, result in zip(list_tensors(output), results, strict=True):
                    buffer.copy_(result)


class EmulatedDevice(TorchFunctionMode):
    def __init__(self, device_type):
        super().__init__()
        self.device = torch.device(device_type, 0)
        self.counts = Counter()
        """The numbers of reads from the device, copies to it and operations on it, with views."""

    def capture_graph(self, function, device, pool=None):
        """Emulate a CUDA graph: it allows no transfer, and a replay runs no Python of `function`.

        The recorded operators rerun on the recorded memory, and count as one operation.
        """
        function()
        counts_before = self.counts.copy()
        with OperatorTape() as tape:
            outputs = function()
        captured_counts, self.counts = self.counts - counts_before, counts_before
        if captured_counts["reads"] or captured_counts["copies"]:
            raise RuntimeError(
                f"a CUDA graph cannot synchronize with the host; got {captured_counts}"
            )

        def replay():
            tape.replay()
            self.counts["operations"] += 1
            return outputs

        return cuda_graphs.CapturedGraph(replay, pool or object())

    def get_device(self, tensor):
        return self.device if is_on_device(tensor) else CPU

    def tag_outputs(self, output, on_device):
        for tensor in list_tensors(output) if on_device else ():
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().on_emulated_device = True
        return output

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            device, attribute = self.get_device(args[0]), getattr(func.__self__, "__name__", "")
            attributes = {
                f"is_{device_type}": device.type == device_type
                for device_type in ("cpu", "cuda", "mps")
            }
            attributes["device"] = device
            if attribute == "grad":
                return self.tag_outputs(func(*args), device != CPU)
            return attributes[attribute] if attribute in attributes else func(*args)
        if name in CROSS_DEVICE_OPS:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return (
                self.move_tensor(*args, **kwargs)
                if name == "to"
                else self.move_tensor(args[0], name)
            )
        if name in ("numpy", "__array__") and is_on_device(args[0]):
            raise TypeError(f"can't convert a {self.device} tensor to NumPy")
        if name == "grad":
            self.verify_same_device(name, list_tensors(args[0], kwargs["grad_outputs"]))
            gradients = zip(func(*args, **kwargs), args[1], strict=True)
            return tuple(
                self.tag_outputs(
                    gradient if gradient is None else gradient.clone(), is_on_device(x)
                )
                for gradient, x in gradients
            )
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]) != CPU
            self.counts["copies" if "tensor" in name else "operations"] += on_device
            return self.tag_outputs(func(*args, **kwargs | {"device": CPU}).clone(), on_device)
        operands = list_tensors(args, kwargs)
        if any(map(is_on_device, operands)):
            counter_key = (
                "reads"
                if name in HOST_READ_OPS
                else "copies"
                if name == "new_tensor"
                else "operations"
            )
            self.counts[counter_key] += 1
        if name in ("__getitem__", "__setitem__") and is_on_device(
            args[0]
        ):  # indices may be anywhere
            for index in tree_leaves(args[1]):
                self.counts["copies"] += isinstance(index, np.ndarray)
                if isinstance(index, Tensor):
                    self.counts["copies"] += not is_on_device(index)
                    self.counts["reads"] += is_on_device(index) and index.dtype == torch.bool
            operands = [args[0], *list_tensors(args[2:])]
        self.verify_same_device(name, operands)
        return self.tag_outputs(func(*args, **kwargs), any(map(is_on_device, operands)))

    def verify_same_device(self, name, operands):
        if (
            len(
                {is_on_device(tensor) for tensor in operands if tensor.ndim or is_on_device(tensor)}
            )
            > 1
        ):
            raise RuntimeError(f"{name} got tensors on both cpu and {self.device}")

    def move_tensor(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = self.get_device(args[0])
        on_device = is_on_device(tensor) if device is None else device != CPU
        self.counts["copies" if on_device else "reads"] += on_device != is_on_device(tensor)
        moved_tensor = tensor.to(
            dtype or tensor.dtype, copy=copy or on_device != is_on_device(tensor)
        )
        return self.tag_outputs(moved_tensor, on_device)


def emulate_device(monkeypatch, device_type):
    """Make `device_type` available until `monkeypatch` is undone. Returns the mode to enter."""
    emulated_device = EmulatedDevice(device_type)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(device_type == "cuda"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: device_type == "mps")
    monkeypatch.setattr(getattr(torch, device_type), "get_rng_state", lambda _: torch.zeros(1))
    monkeypatch.setattr(torch, "cudnn_convolution_relu", emulate_convolution_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", emulate_convolution_add_relu)
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: device.type == "cuda")
    monkeypatch.setattr(cuda_graphs, "capture_graph", emulated_device.capture_graph)
    empty_cache = lru_cache(cuda_graphs._get_cache_entry.__wrapped__)
    monkeypatch.setattr(cuda_graphs, "_get_cache_entry", empty_cache)
    return emulated_device
