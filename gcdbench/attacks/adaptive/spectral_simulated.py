"""SpectralSimulated: SpectralFD through a known transformation of the input."""

from math import sqrt
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.context import AttackContext
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.score.spectral_fd import SpectralFD, SpectralFDState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Count, Positive

PRIOR_BANDWIDTH = 100  # in ranks; the regression's prior widens from this as probes are added
REGULARIZATION = 0.1  # relative to the squared norm of a probe
SMOOTHING_SCALES = (1.0, 0.25, 1.7, 0.6)  # cycled; root mean squares as multiples of `eps`
FINAL_SMOOTHING_FACTOR = 0.2
STEP_SIZE, MOMENTUM = 0.35, 0.5  # the first step is a multiple of `eps`


class SpectralSimulatedState(SpectralFDState):
    model_input: Tensor
    """[N,C,H,W] what the model receives for the query `x`."""


class SpectralSimulated(SpectralFD):
    """Estimates the model's gradient behind an input transformation, and exploits its rounding.

    The defense is run offline to obtain what the model receives. Each answer is regressed on the
    change of that input, so rounding errors are measurements instead of noise. The candidate is the
    point of the ε-ball whose transformed image moves furthest along the gradient, which may be
    further than ε. Intended for quantizers and denoisers, such as JPEG compression.

    Args:
        optimization_steps: The number of offline steps per candidate, of three simulations each.
        probe_scale: As in `SpectralFD`.
        first_sweep_length: As in `SpectralFD`.
        probes_per_candidate: As in `SpectralFD`.
        reference_count: As in `SpectralFD`.
        rival_count: As in `SpectralFD`.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    optimization_steps: Count = 40
    probe_scale: Positive = 0.6
    probes_per_candidate: Count = 39

    version: ClassVar[int] = 1
    state_type: ClassVar[type[State]] = SpectralSimulatedState
    needs: ClassVar[Requirement] = "simulator"

    def get_skip_reason(self, context: AttackContext) -> str | None:
        if reason := super().get_skip_reason(context):
            return reason
        assert context.simulator
        if not context.simulator.transforms_input:
            return "SpectralSimulated needs a defense that transforms the input."
        return None

    def tell(self, s: Any, answer: Answer) -> None:
        if self._get_cycle_step(s) == 0:
            s.model_input = s.briefing.simulator.transform_images(answer.points)
        super().tell(s, answer)

    def _update_gradients(self, s: Any, differences: Tensor, answer: Answer) -> None:
        """Take one step of preconditioned, normalized least mean squares."""
        model_input = s.briefing.simulator.transform_images(answer.points)
        change = s.basis.compute_coefficients(model_input - s.model_input)[:, None]
        bandwidth = PRIOR_BANDWIDTH + max(s.rank, min(s.t, self.first_sweep_length))
        direction = change / (1 + (s.basis.ranks / bandwidth).square())
        errors = differences - (s.coefficients * change).sum((2, 3, 4))
        norms = (change * direction).sum((2, 3, 4)) + REGULARIZATION * self._get_probe_step(s) ** 2
        s.coefficients.addcmul_(
            (errors / norms).nan_to_num(0, 0, 0)[..., None, None, None], direction
        )

    def _build_candidate(self, s: Any, gradient: Tensor) -> Tensor:
        """Maximize the product of `gradient` and the transformed image, by projected ascent.

        A central difference of the transformation along `gradient` is the product with its
        smoothed Jacobian. That is the ascent direction if the Jacobian is symmetric, as it is for
        rounding in any orthonormal basis. The best point is kept, so other cases lose nothing.
        """
        point = best_point = super()._build_candidate(s, gradient)
        if s.t == 0:
            return point
        transform_images = s.briefing.simulator.transform_images
        lower, upper = (s.clean - self.eps).clamp_min_(0), (s.clean + self.eps).clamp_max_(1)
        direction = F.normalize(gradient, dim=(1, 2, 3)) * self.eps * sqrt(s.clean[0].numel())
        max_gain = (transform_images(point) * gradient).sum((1, 2, 3))
        velocity = torch.zeros_like(point)
        for step in range(self.optimization_steps):
            progress = step / self.optimization_steps
            scale = (
                SMOOTHING_SCALES[step % len(SMOOTHING_SCALES)] * FINAL_SMOOTHING_FACTOR**progress
            )
            forward, backward = (
                transform_images(point.add(direction, alpha=alpha).clamp_(0, 1))
                for alpha in (scale, -scale)
            )
            velocity.mul_(MOMENTUM).add_(F.normalize(forward - backward, dim=(1, 2, 3)))
            step_size = STEP_SIZE * self.eps * (1 - progress)
            point = point.add(velocity.sign(), alpha=step_size).clamp_(lower, upper)
            gain = (transform_images(point) * gradient).sum((1, 2, 3))
            best_point = point.where(expand_per_image(gain > max_gain), best_point)
            max_gain = max_gain.maximum(gain)
        return best_point
