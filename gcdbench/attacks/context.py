"""The information that an attack has before its first query."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gcdbench.attacks.defense_simulator import DefenseSimulator
from gcdbench.attacks.losses import LossName


@dataclass(frozen=True)
class AttackContext:
    """The description of a run, which attacks read as `s.briefing`."""

    classes: int
    """The class count K."""
    loss: LossName = "log_margin"
    """The loss that `Answer.L` computes."""
    targeted: bool = False
    bits: int | None = None
    """The bit depth to which queries are quantized, or None."""
    surrogates: tuple[Callable[[Tensor], Tensor], ...] = ()
    """Surrogate models, each from [N,C,H,W] images to differentiable [N,K] logits."""
    gates: tuple[Any, ...] = ()
    """The components of the defense that can reject a query. The attacker knows their rules."""
    input_size: int = 3 * 32 * 32
    """C × H × W."""
    simulator: DefenseSimulator | None = None
    """The defense's code without the model, if the attack needs it and the defense allows it."""
