"""Detects the precision in which a model computes, which its weights' dtype may overstate."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gcdbench.runtime.classifier import Classifier


class DtypeRecorder(TorchDispatchMode):
    """Records the floating-point dtypes of the tensors that operators compute."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """False keeps PyTorch from importing Dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        # A view computes nothing: it may be of weights that are only stored in 16 bits.
        if isinstance(output, Tensor) and output.is_floating_point() and not func.is_view:
            self.dtypes.add(output.dtype)
        return output


def detect_lowest_dtype(model: Classifier) -> torch.dtype:
    """Return the least precise dtype of a forward pass, including autocast and explicit casts.

    It evaluates one image. A dtype that is used only outside PyTorch is not detected.
    """
    with model.use_eager_backend(), DtypeRecorder() as recorder:
        model(model.examples[:1])
    return max({model.dtype, *recorder.dtypes}, key=lambda dtype: torch.finfo(dtype).eps)
