"""Auto: a random search that selects its loss without knowledge of the defense."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.losses import (
    MIN_TAIL_CLASSES,
    Answer,
    compute_log_margin,
    compute_reverse_loss,
    compute_scale_free_loss,
    compute_tail_loss,
)
from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.wrapper import Wrapper, WrapperState
from gcdbench.settings import Count

PROBE_SCALES = (0, 0, 0.5, 1, 1.5, 2, 3, -0.5, -1, -1.5, -2, -3)  # of the first perturbation
CHECK_SCALES = (1.1, 2.5)  # of the current perturbation
LOG_MARGIN, REVERSE, TAIL, SCALE_FREE = range(4)
DEFAULT_LOSS_BONUS = 0.6  # added to the rank correlation of the log margin, which is in [-1,1]


def compute_candidate_losses(answer: Answer) -> Tensor:
    """Return [N,4] losses, indexed by `LOG_MARGIN`, `REVERSE`, `TAIL` and `SCALE_FREE`."""
    has_tail = answer.scores.shape[1] >= MIN_TAIL_CLASSES
    losses = [
        compute_log_margin(answer),
        compute_reverse_loss(answer),
        compute_tail_loss(answer) if has_tail else compute_log_margin(answer),
        compute_scale_free_loss(answer),
    ]
    return torch.stack(losses, 1)


class AutoState(WrapperState):
    inner: SearchState
    probe_losses: Tensor
    """[N,P,4] the candidate losses at each of the P `PROBE_SCALES`."""
    probe_correct_mask: Tensor
    """[N,P] whether each probe was served a non-adversarial label."""
    loss_order: Tensor
    """[N,3] the indices of the losses to use, in order."""
    current_losses: Tensor
    """[N,4] the candidate losses of the current point."""
    failure_count: Tensor
    """[N] consecutive failures. The two checks run at `patience` and `patience` + 1."""
    switch_count: Tensor
    """[N] the number of switches to the next loss."""


class Auto(Wrapper):
    """Selects the loss of a random search from a few probe queries, and switches it on evidence.

    The clean image is queried twice. If the scores differ, the defense is randomized: the attack
    uses `scale_free` if that cancels the noise, and `log_margin` otherwise. If they are equal, it
    uses the loss with the highest rank correlation with the magnitude of the probes' perturbation,
    since the true loss tends to increase with that magnitude.

    A search also stalls on a correct loss, so a stall triggers two checks. Scaling the current
    perturbation by 1.1 must increase the loss, and scaling it by 2.5 must give an adversarial
    label. If a check fails, the attack switches to the next loss.

    Args:
        attack: The wrapped random search.
        patience: The number of consecutive failed proposals that triggers the checks.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    attack: RandomSearch
    patience: Count = 40

    version: ClassVar[int] = 2
    state_type: ClassVar[type[State]] = AutoState
    uses_loss: ClassVar[bool] = False
    probes_outside: ClassVar[bool] = True

    def count_steps(self, query_count: int) -> int:
        return self.attack.count_steps(max(1, query_count - len(PROBE_SCALES)))

    def start(self, s: AutoState) -> None:
        super().start(s)
        s.probe_losses = s.inner.L.new_zeros(len(s.inner.L), len(PROBE_SCALES), 4)
        s.probe_correct_mask = torch.zeros_like(s.probe_losses[:, :, 0])
        s.current_losses = torch.full_like(s.probe_losses[:, 0], -torch.inf)
        s.failure_count = torch.zeros_like(s.inner.L, dtype=torch.long)
        s.switch_count = torch.zeros_like(s.failure_count)

    def ask(self, s: AutoState) -> Tensor:
        if s.t < len(PROBE_SCALES):
            return (s.clean + PROBE_SCALES[s.t] * (s.inner.x - s.clean)).clamp(0, 1)
        check_index = expand_per_image(s.failure_count - self.patience)
        check_scale = torch.where(check_index == 0, *CHECK_SCALES)
        check_points = s.clean.lerp(s.inner.x, check_scale).clamp_(0, 1)
        return torch.where(check_index < 0, super().ask(s), check_points)

    def tell(self, s: AutoState, answer: Answer) -> None:
        losses = compute_candidate_losses(answer).nan_to_num()
        if s.t < len(PROBE_SCALES):
            s.probe_losses[:, s.t] = losses
            s.probe_correct_mask[:, s.t] = ~(answer.fooled | answer.refused)
            if s.t == len(PROBE_SCALES) - 1:
                s.loss_order = self._rank_losses(s)
            return
        loss_index = s.loss_order.gather(1, s.switch_count[:, None] % s.loss_order.shape[1])
        L = losses.gather(1, loss_index)[:, 0]
        current_loss = s.current_losses.gather(1, loss_index)[:, 0]
        check_index = s.failure_count - self.patience
        is_accepted = (
            self.attack.should_accept(L, current_loss) & ~answer.refused & (check_index < 0)
        )
        self.attack.apply_acceptance(s.inner, is_accepted, L)
        s.inner.t += 1
        s.current_losses = torch.where(is_accepted[:, None], losses, s.current_losses)
        has_failed_check = torch.where(check_index == 0, current_loss >= L, check_index == 1)
        is_loss_rejected = ~answer.fooled & has_failed_check
        should_reset = is_accepted | is_loss_rejected | (check_index == 1)
        s.failure_count = torch.where(should_reset, 0, s.failure_count + 1)
        s.switch_count = s.switch_count + is_loss_rejected

    def _rank_losses(self, s: AutoState) -> Tensor:
        """Return the [N,3] indices of the losses to use, best first."""
        magnitudes = s.probe_losses.new_tensor(PROBE_SCALES).abs()
        correct_pair_mask = s.probe_correct_mask[:, :, None] * s.probe_correct_mask[:, None]
        pair_mask = (magnitudes[:, None] > magnitudes) * correct_pair_mask
        difference_signs = (s.probe_losses[:, :, None] - s.probe_losses[:, None]).sign()
        concordance = (difference_signs * pair_mask[..., None]).sum((1, 2))
        rank_correlation = concordance / (pair_mask.sum((1, 2))[:, None] + 1)
        rank_correlation[:, LOG_MARGIN] += DEFAULT_LOSS_BONUS
        ranking = rank_correlation[:, :SCALE_FREE].argsort(dim=1, descending=True, stable=True)
        is_deterministic = torch.isclose(
            s.probe_losses[:, 0], s.probe_losses[:, 1], rtol=1e-3, atol=1e-3
        )
        randomized_loss_index = torch.where(is_deterministic[:, SCALE_FREE], SCALE_FREE, LOG_MARGIN)
        return torch.where(
            is_deterministic[:, LOG_MARGIN, None], ranking, randomized_loss_index[:, None]
        )
