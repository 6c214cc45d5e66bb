"""OnLabels: converts a random search into a decision-based attack."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.losses import Answer
from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.wrapper import Wrapper, WrapperState
from gcdbench.settings import Positive

INITIAL_SCALE = 2.0
EXPLORATION_LOG_STEP = 0.06  # the increase of the log scale until the first adversarial label


class OnLabelsState(WrapperState):
    inner: SearchState
    scale: Tensor
    """[N] the factor on the perturbation of each proposal."""
    consecutive_success_count: Tensor
    """[N] the number of consecutive adversarial labels."""
    has_found_boundary: Tensor
    """[N] whether any label was adversarial."""


class OnLabels(Wrapper):
    """Queries the proposals of a random search, scaled to the decision boundary.

    An adversarial proposal is accepted and decreases the scale. Any other response increases the
    scale, so an outlier cannot stall the search. The attack succeeds at a scale of 1. Before the
    first adversarial label it accepts every proposal that the defense does not reject.

    Args:
        attack: The wrapped random search.
        step: The decrease of the log scale per adversarial label. It is larger in the first steps
            and for consecutive adversarial labels.
        patience: The number of non-adversarial labels that cancel one such decrease.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    attack: RandomSearch
    step: Positive = 0.015
    patience: Positive = 8

    state_type: ClassVar[type[State]] = OnLabelsState
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True
    probes_outside: ClassVar[bool] = True

    def start(self, s: OnLabelsState) -> None:
        super().start(s)
        s.scale = s.clean.new_full((len(s.clean),), INITIAL_SCALE)
        s.consecutive_success_count = torch.zeros_like(s.scale)
        s.has_found_boundary = torch.zeros_like(s.scale, dtype=torch.bool)

    def ask(self, s: OnLabelsState) -> Tensor:
        return s.clean.lerp(super().ask(s), expand_per_image(s.scale)).clamp_(0, 1)

    def tell(self, s: OnLabelsState, answer: Answer) -> None:
        is_adversarial = answer.fooled
        s.consecutive_success_count = (s.consecutive_success_count + 1) * is_adversarial
        s.has_found_boundary = s.has_found_boundary | is_adversarial
        step = max(self.step, 0.24 / (1 + s.t / 10))
        log_scale_change = (
            step * torch.where(is_adversarial, -s.consecutive_success_count, 1 / self.patience)
        ).where(s.has_found_boundary, EXPLORATION_LOG_STEP)
        max_scale = 1 / max(self.eps, 1e-3)
        s.scale = (s.scale * log_scale_change.exp()).clamp_max_(max_scale).clamp_min_(1)
        is_exploring = ~(s.has_found_boundary | answer.refused)
        self.attack.apply_acceptance(s.inner, is_adversarial | is_exploring, answer.L)
        s.inner.t += 1
