"""The bandit attack with time and data priors."""

from math import ceil
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.base import Attack
from gcdbench.attacks.score.antithetic import AntitheticSamplingAttack, AntitheticState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.threat import normalize_l2
from gcdbench.settings import Count, Flag, Positive


class BanditState(AntitheticState):
    prior: Tensor
    """[N,C,P,P] the gradient prior v."""
    prior_sum: Tensor
    """[N,C,P,P] the sum of the prior's updates: atanh v for l∞, and v for l2."""
    has_overflowed: Tensor
    """[N] whether `float32_update` has produced a NaN."""


class Bandit(AntitheticSamplingAttack):
    """Estimates the gradient with a low-resolution prior that each pair of probes updates.

    Args:
        delta: The scale of the exploration noise around the prior.
        kappa: The learning rate of the prior.
        prior_size: The side P of the prior.
        float32_update: Update the l∞ prior as the paper's code does, by exponentiated gradients in
            float32. Entries saturate at ±1, and an overflow stops the attack on that image.
            `protocol=paper` sets it.
        eta: The step size.
        sigma: The l2 distance of the probes from the current point.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Ilyas et al., 2019.
    """

    delta: Positive = 0.1
    kappa: Positive = 0.392
    prior_size: Count = 20
    float32_update: Flag = False

    state_type: ClassVar[type[State]] = BanditState

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.sigma / input_size**0.5

    def count_steps(self, query_count: int) -> int:
        return ceil(query_count / 2)

    def adapt_to_paper_protocol(self) -> Attack:
        return self.model_copy(update={"float32_update": self.norm == "linf"})

    def get_overflow_mask(self, s: BanditState) -> Tensor:
        return s.has_overflowed

    def start(self, s: BanditState) -> None:
        s.x = s.clean
        s.has_overflowed = s.clean.new_zeros(len(s.clean), dtype=torch.bool)
        prior_shape = *s.clean.shape[:2], self.prior_size, self.prior_size
        s.prior = s.prior_sum = s.clean.new_zeros(prior_shape)

    def sample_noise(self, s: BanditState) -> Tensor:
        return s.rng.normal(*s.prior.shape[1:])

    def compute_probe_direction(self, s: BanditState, u: Tensor) -> Tensor:
        return normalize_l2(upsample_prior(s, s.prior.add(u, alpha=self.delta)))

    def update_estimate(self, s: BanditState, loss_difference: Tensor) -> None:
        if self.float32_update and self.norm == "linf":
            self._update_prior_in_float32(s, self.kappa * loss_difference.float() * s.noise)
            return
        s.prior_sum = s.prior_sum.addcmul(loss_difference.float(), s.noise, value=self.kappa)
        s.prior = s.prior_sum.tanh() if self.norm == "linf" else s.prior_sum
        self.take_ascent_step(s, upsample_prior(s, s.prior))

    def _update_prior_in_float32(self, s: BanditState, exponent: Tensor) -> None:
        """Zero a NaN entry, and from the next step on the whole prior: sign(NaN) is 0 in torch."""
        r = (s.prior + 1) / 2
        positive_weight, negative_weight = r * exponent.exp(), (1 - r) * (-exponent).exp()
        prior = 2 * (positive_weight / (positive_weight + negative_weight)) - 1
        s.prior = prior.nan_to_num().masked_fill_(expand_per_image(s.has_overflowed), 0)
        s.has_overflowed = s.has_overflowed | prior.isnan().flatten(1).any(1)
        self.take_ascent_step(s, upsample_prior(s, s.prior))


def upsample_prior(s: State, prior: Tensor) -> Tensor:
    """Upsample [N,C,P,P] to [N,C,H,W] by nearest neighbor.

    Interpolating only the indices is several times faster than interpolating the values.
    """
    cell_indices = torch.arange(prior[0, 0].numel(), device=prior.device).view_as(prior[:1, :1])
    nearest_indices = F.interpolate(cell_indices.float(), s.clean.shape[2:], mode="nearest")
    planes = prior.reshape(-1, cell_indices.numel())
    return planes.index_select(1, nearest_indices.long().flatten()).view_as(s.clean)
