"""The per-batch state of an attack."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Format, get_annotations

from gcdbench.attacks.context import AttackContext
from gcdbench.randomness import Streams


class State:
    """The state of an attack on a batch of N images.

    Subclasses declare their per-image tensors as annotations. Undeclared fields are also allowed.

    Args:
        **fields: The initial attribute values.
    """

    clean: Tensor
    """[N,C,H,W] float32 images in [0,1]."""
    labels_or_targets: Tensor
    """[N] true labels, or target classes in a targeted run."""
    briefing: AttackContext
    """The description of the run."""
    rng: Streams
    """One random stream per image, and the attack's only source of randomness."""
    t: int = 0
    """The step index: the number of answers received."""
    _unbatched_names: frozenset[str] = frozenset()

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def select_rows(self, rows: NDArray[np.int64]) -> None:
        """Restrict every per-image tensor, random stream and nested state to `rows`, in place.

        Args:
            rows: [M] indices of the images that remain.
        """
        index = torch.as_tensor(rows, device=self.clean.device)
        self.rng = self.rng[index]
        for name in self._find_tensors_with_row_count(len(self.clean)) - self._unbatched_names:
            setattr(self, name, getattr(self, name).index_select(0, index))
        for value in vars(self).values():
            if isinstance(value, State):
                value.select_rows(rows)

    def set_rng(self, rng: Streams) -> None:
        """Give this state and all nested states the random streams of the next step."""
        self.rng = rng
        for value in vars(self).values():
            if isinstance(value, State):
                value.set_rng(rng)

    def find_undeclared_tensors(self) -> set[str]:
        """Return the names of the tensors that have N rows and no class annotation."""
        class_annotations = (
            get_annotations(cls, format=Format.FORWARDREF) for cls in type(self).__mro__
        )
        return self._find_tensors_with_row_count(len(self.clean)).difference(*class_annotations)

    def mark_unbatched(self, single_image_state: "State") -> None:
        """Exclude tensors whose first axis is not the batch axis from row selection.

        Args:
            single_image_state: The state for a batch of one. Its tensors with N rows are shared.
        """
        self._unbatched_names = frozenset(
            single_image_state._find_tensors_with_row_count(len(self.clean))
        )

    def _find_tensors_with_row_count(self, row_count: int) -> set[str]:
        named_tensors = (
            (name, tensor) for name, tensor in vars(self).items() if isinstance(tensor, Tensor)
        )
        return {name for name, tensor in named_tensors if tensor.shape[:1] == (row_count,)}


def expand_per_image(values: Tensor) -> Tensor:
    """Reshape [N] values to [N,1,1,1], which broadcasts over images."""
    return values[:, None, None, None]
