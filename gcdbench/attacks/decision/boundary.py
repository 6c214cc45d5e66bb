"""The base class and subroutines of decision-based attacks that are written as generators."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State


class BoundaryAttack(OneImageAttack):
    """Starts from a distant adversarial point and reduces its distance to the clean image."""

    can_target: ClassVar[bool] = False
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True
    probes_outside: ClassVar[bool] = True

    def split_answer(self, answer: Answer) -> list[bool]:
        return answer.fooled.tolist()


def query_is_adversarial(point: Tensor) -> Queries[bool]:
    """Query the [1,C,H,W] `point`, clamped to [0,1]. Return whether its label is adversarial."""
    return bool((yield point.clamp(0, 1)))


def find_adversarial_noise(s: State) -> Queries[Tensor]:
    """Query uniform noise images, and return the first with an adversarial label."""
    while True:
        noise = s.rng.uniform(*s.clean.shape[1:])
        if (yield from query_is_adversarial(noise)):
            return noise


def bisect_boundary(
    path: Callable[[float], Tensor], high: float, tolerance: float
) -> Queries[float]:
    """Locate the decision boundary on a path by binary search.

    Args:
        path: Maps a value in [0, `high`] to a [1,C,H,W] point.
        high: A value at which the path is adversarial.
        tolerance: The interval width at which the search stops.

    Returns:
        The adversarial end of the final interval.
    """
    low = 0.0
    while high - low > tolerance:
        middle = (low + high) / 2
        low, high = (
            (low, middle) if (yield from query_is_adversarial(path(middle))) else (middle, high)
        )
    return high
