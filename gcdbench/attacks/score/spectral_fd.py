"""SpectralFD: finite differences along a basis of smooth patterns."""

from math import sqrt
from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.spectral_basis import SpectralBasis, get_spectral_basis
from gcdbench.attacks.state import State
from gcdbench.runtime.outputs import compute_safe_log
from gcdbench.settings import Count, Positive

SWEEP_GROWTH = 3  # the ratio of the probe counts of consecutive sweeps
DISTANCE_WINDOW_SIZE = 15
OUTLIER_RATIO = 2.5  # to the median of the recent distances
LATER_SWEEP_WEIGHT = 0.6  # the weight of a new measurement after the first sweep


class SpectralFDState(State):
    basis: SpectralBasis
    rivals: Tensor
    """[N,R] the best wrong classes of the first accepted query, or the target."""
    has_rivals: Tensor
    """[N] whether `rivals` is final."""
    coefficients: Tensor
    """[N,R,C,h,w] the estimated gradient of each rival's margin, in `basis`."""
    x: Tensor
    """[N,C,H,W] the last candidate, which the probes are added to."""
    references: Tensor
    """[N,M,K] the centered log scores of each query of `x`; NaN for a rejected one."""
    recent_distances: Tensor
    """[N,DISTANCE_WINDOW_SIZE] from the latest probes' answers to their nearest references."""
    rank: int
    """The rank of the next basis vector."""
    sweep_length: int
    """The number of probes in the current sweep."""


class SpectralFD(NormAttack):
    """Measures the gradient along one basis vector per query, from coarse to fine.

    One answer gives a difference for every class, so the attack keeps a linear model of several
    wrong classes' log margins. The candidate is the vertex of the ε-ball with the highest predicted
    margin, and the probes are taken around it. Each sweep over the basis is longer than the last.
    Intended for deterministic scores of a nearly linear model, as adversarial training produces.

    Args:
        probe_scale: The root mean square of a probe, as a multiple of `eps`.
        first_sweep_length: The number of probes in the first sweep.
        probes_per_candidate: The number of probes before the candidate is updated.
        reference_count: The number of queries of each candidate. A probe's answer is compared with
            the nearest of their answers, which cancels a random choice among few transformations.
        rival_count: The number of wrong classes to model. A targeted run models only its target.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack. SimBA (Guo et al., 2019) also probes a cosine basis.
    """

    norm: Literal["linf"] = "linf"
    probe_scale: Positive = 0.2
    first_sweep_length: Count = 300
    probes_per_candidate: Count = 15
    reference_count: Count = 1
    rival_count: Count = 3

    version: ClassVar[int] = 2
    state_type: ClassVar[type[State]] = SpectralFDState
    uses_loss: ClassVar[bool] = False
    probes_outside: ClassVar[bool] = True

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.probe_scale * self.eps

    def start(self, s: SpectralFDState) -> None:
        rival_count = 1 if s.briefing.targeted else min(self.rival_count, s.briefing.classes - 1)
        s.basis = get_spectral_basis(s.clean.shape[1:], s.clean.device)
        s.x, s.rivals = s.clean, s.labels_or_targets[:, None].repeat(1, rival_count)
        s.has_rivals = torch.full_like(s.labels_or_targets, s.briefing.targeted, dtype=torch.bool)
        s.references = s.clean.new_zeros(len(s.clean), self.reference_count, s.briefing.classes)
        s.coefficients = s.clean.new_zeros(*s.rivals.shape, *s.basis.ranks.shape)
        s.recent_distances = s.clean.new_full((len(s.clean), DISTANCE_WINDOW_SIZE), torch.inf)
        s.rank, s.sweep_length = 0, self.first_sweep_length

    def ask(self, s: SpectralFDState) -> Tensor:
        cycle_step = self._get_cycle_step(s)
        if cycle_step == 0:
            s.x = self._build_candidate(s, self._select_gradient(s))
        if cycle_step < self.reference_count:
            return s.x
        return s.x.add(s.basis.build_vector(s.rank), alpha=self._get_probe_step(s)).clamp_(0, 1)

    def tell(self, s: SpectralFDState, answer: Answer) -> None:
        log_scores = compute_safe_log(answer.scores)
        log_scores = (log_scores - log_scores.mean(1, keepdim=True)).float()
        if (cycle_step := self._get_cycle_step(s)) < self.reference_count:
            s.references[:, cycle_step] = log_scores
            wrong_scores = log_scores.scatter(1, s.labels_or_targets[:, None], -torch.inf)
            rivals = wrong_scores.topk(s.rivals.shape[1]).indices
            s.rivals = s.rivals.where(s.has_rivals[:, None], rivals)
            s.has_rivals = s.has_rivals | ~answer.refused
            return
        distances = (s.references - log_scores[:, None]).norm(dim=2).nan_to_num(torch.inf)
        distance, nearest_index = distances.min(1)
        reference = select_per_image(s.references, nearest_index)
        differences = compute_margins(s, log_scores) - compute_margins(s, reference)
        if self.reference_count > 1:
            differences = differences.masked_fill(detect_outliers(s, distance)[:, None], torch.nan)
        self._update_gradients(s, differences, answer)
        s.rank += 1
        if s.rank == s.sweep_length:
            s.rank, s.sweep_length = 0, SWEEP_GROWTH * s.sweep_length

    def _update_gradients(self, s: SpectralFDState, differences: Tensor, answer: Answer) -> None:
        """Update `s.coefficients` from a probe's [N,R] margin differences, which may be NaN."""
        slopes = differences / self._get_probe_step(s)
        color, row, column = s.basis.get_indices(s.rank)
        coefficients = s.coefficients[..., color, row, column]
        weight = 1 if s.sweep_length == self.first_sweep_length else LATER_SWEEP_WEIGHT
        coefficients.lerp_(slopes.where(slopes.isfinite(), coefficients), weight)

    def _get_cycle_step(self, s: State) -> int:
        return s.t % (self.reference_count + self.probes_per_candidate)

    def _get_probe_step(self, s: SpectralFDState) -> float:
        """Return the factor on the basis vector. Signs alternate, so that a common bias cancels."""
        return (-1) ** s.rank * self.probe_scale * self.eps * sqrt(s.clean[0].numel())

    def _select_gradient(self, s: SpectralFDState) -> Tensor:
        """Return the [N,C,H,W] gradient of the rival with the highest predicted margin."""
        gradients = s.basis.synthesize_images(s.coefficients)
        vertices = s.clean[:, None].add(gradients.sign(), alpha=self.eps).clamp_(0, 1)
        gains = (vertices - s.x[:, None]).mul_(gradients).sum((2, 3, 4))
        margins = compute_margins(s, s.references.nanmean(1)).nan_to_num()
        return select_per_image(gradients, (margins + gains).argmax(1))

    def _build_candidate(self, s: SpectralFDState, gradient: Tensor) -> Tensor:
        return s.clean.add(gradient.sign(), alpha=self.eps).clamp_(0, 1)


def detect_outliers(s: SpectralFDState, distance: Tensor) -> Tensor:
    """Record the [N] `distance` to the nearest reference, and return where none matches."""
    s.recent_distances = torch.cat([distance[:, None], s.recent_distances[:, :-1]], 1)
    return distance > OUTLIER_RATIO * s.recent_distances.sort().values[:, DISTANCE_WINDOW_SIZE // 2]


def compute_margins(s: SpectralFDState, log_scores: Tensor) -> Tensor:
    """Return each rival's [N,R] lead over the label, or a target's over the best other class."""
    class_index = s.labels_or_targets[:, None]
    if s.briefing.targeted:
        baseline = log_scores.scatter(1, class_index, -torch.inf).amax(1, keepdim=True)
    else:
        baseline = log_scores.gather(1, class_index)
    return log_scores.gather(1, s.rivals) - baseline


def select_per_image(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[n, indices[n]]` for each of the N images."""
    return values[torch.arange(len(values), device=values.device), indices]
