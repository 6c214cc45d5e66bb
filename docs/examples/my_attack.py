"""A random search that flips the signs of a few scattered values at a time."""

from typing import Literal

import torch
from torch import Tensor

from gcdbench.attacks import RandomSearch, SearchState
from gcdbench.settings import Positive


class Speckle(RandomSearch):
    norm: Literal["linf"] = "linf"
    share: Positive = 0.05
    """The fraction of the values that a proposal flips."""

    def first(self, s: SearchState) -> Tensor:
        signs = s.rng.signs(*s.clean.shape[1:])
        return (s.clean + self.eps * signs).clamp(0, 1)

    def propose(self, s: SearchState) -> Tensor:
        flip = s.rng.uniform(*s.clean.shape[1:]) < self.share
        # A value that was clipped at 0 or 1 has a zero perturbation, and must move inwards.
        signs = torch.where(s.x == s.clean, s.clean - 0.5, s.x - s.clean).sign()
        return torch.where(flip, (s.clean - self.eps * signs).clamp(0, 1), s.x)
