"""AAA: Adversarial Attack on Attackers."""

from math import pi, sqrt
from typing import Literal

import torch
from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.defenses.score_ops import make_sign_pair
from gcdbench.randomness import Streams
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.settings import Count, NonNegative, Positive

ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8


class AAA(LogitDefense):
    """Optimizes the logits towards a misleading margin while preserving the top probability.

    Args:
        shape: The served margin as a function of the true margin: a sine or a sawtooth ("linear").
        tau: The period of that function.
        amplitude: The amplitude of the sine, as a multiple of `tau`.
        calibration: The weight of the loss term that preserves the top probability.
        rate: Adam's learning rate.
        iterations: The number of Adam steps for each query.

    References:
        Chen et al., "Adversarial Attack on Attackers: Post-Process to Mitigate Black-Box
        Score-Based Query Attacks", NeurIPS 2022.
    """

    shape: Literal["sine", "linear"] = "sine"
    tau: Positive = 4.0
    amplitude: NonNegative = 0.7
    calibration: NonNegative = 5.0
    rate: Positive = 0.1
    iterations: Count = 100

    def _compute_target_margin(self, margin: Tensor) -> Tensor:
        if self.shape == "sine":
            return margin + self.amplitude * self.tau * torch.sin(2 * pi * margin / self.tau)
        return 2 * ((margin / self.tau).floor() + 0.5) * self.tau - margin

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        return self._optimize_logits(logits)

    @allow_compilation
    def _optimize_logits(self, logits: Tensor) -> Tensor:
        """Run Adam on |margin(u) − μ*| + calibration·|softmax(u)_i − p_i|.

        The gradient and the update are explicit: the dispatch overhead of autograd and torch.optim
        would be many times the cost of the model's forward pass.
        """
        i = logits.argmax(1, keepdim=True)
        e_i = torch.zeros_like(logits).scatter_(1, i, 1)
        p_i = logits.softmax(1).gather(1, i)
        margin_signs = make_sign_pair(logits)[None]
        margin_weights = margin_signs.T
        target_margin = self._compute_target_margin(logits.topk(2).values @ margin_weights)
        u, m, v = logits.clone(), torch.zeros_like(logits), torch.zeros_like(logits)
        for step in range(1, self.iterations + 1):
            q, (top_logits, top_classes) = u.softmax(1), u.topk(2)
            q_i = q.gather(1, i)
            gradient = (e_i - q).mul_((q_i - p_i).sign_().mul_(q_i).mul_(self.calibration))
            margin_error = target_margin.addmm(top_logits, margin_weights, beta=-1)
            gradient.scatter_add_(1, top_classes, margin_error.sign_() * margin_signs)
            m.lerp_(gradient, 1 - ADAM_BETA1)
            v.lerp_(gradient.square_(), 1 - ADAM_BETA2)
            bias_correction = sqrt(1 - ADAM_BETA2**step)
            step_size = self.rate * bias_correction / (1 - ADAM_BETA1**step)
            u.addcdiv_(m, v.sqrt().add_(ADAM_EPSILON * bias_correction), value=-step_size)
        return u.softmax(1)
