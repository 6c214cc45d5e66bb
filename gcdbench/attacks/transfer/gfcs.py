"""Gradient First, Coimage Second (GFCS)."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import normalize_l2
from gcdbench.attacks.transfer.surrogate import compute_vjp
from gcdbench.settings import Positive

MAX_JACOBIAN_CLASSES = 16  # limits the memory of the Jacobians, of which each image has its own


class GFCS(OneImageAttack):
    """Steps along the surrogates' loss gradients, and keeps steps that increase the loss.

    If all of those fail, it tries random combinations of the surrogates' logit gradients.

    Args:
        eta: The step size per input value. For l2 it is the root mean square, which matches the
            authors' step lengths within 4%: 0.286 on CIFAR-10 and 2 on ImageNet.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Lord et al., 2022.
    """

    eta: Positive = 0.005

    needs: ClassVar[Requirement] = "surrogates"

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.eta

    def search(self, s: State) -> Queries[None]:
        point = s.clean
        current_answer = yield point
        while True:
            point, current_answer = yield from self._find_improvement(s, point, current_answer)

    def _find_improvement(
        self, s: State, point: Tensor, current_answer: Answer
    ) -> Queries[tuple[Tensor, Answer]]:
        """Query steps from `point` until one increases the loss. Return it and its answer."""
        step_size = self.eta * (1 if self.norm == "linf" else sqrt(s.clean.numel()))
        untried_indices = shuffle_surrogate_indices(s)
        jacobian_caches = [JacobianCache(surrogate, point) for surrogate in s.briefing.surrogates]
        while True:
            if untried_indices:
                weights = compute_margin_weights(current_answer)
                surrogate_index = untried_indices.pop()
            else:
                weights = 2 * s.rng.uniform(s.briefing.classes) - 1
                surrogate_index = shuffle_surrogate_indices(s).pop()
            gradient = jacobian_caches[surrogate_index].compute_gradient(weights)
            direction = gradient.sign() if self.norm == "linf" else normalize_l2(gradient)
            for step in step_size, -step_size:
                proposal = self.threat.project(s.clean, point.add(direction, alpha=step))
                answer = yield proposal
                if answer.L > current_answer.L:
                    return proposal, answer


@dataclass
class JacobianCache:
    """The gradients of a surrogate at one point. After K backward passes it stores the Jacobian."""

    surrogate: Callable[[Tensor], Tensor]
    point: Tensor
    pass_count: int = 0
    jacobian: Tensor | None = None

    def compute_gradient(self, weights: Tensor) -> Tensor:
        """Return the [1,C,H,W] gradient of weights·logits, for [1,K] `weights`."""
        if self.pass_count == weights.shape[1] <= MAX_JACOBIAN_CLASSES:
            basis_vectors = torch.eye(self.pass_count, device=weights.device).split(1)
            self.jacobian = torch.cat(list(map(self._run_backward_pass, basis_vectors)))
        if self.jacobian is None:
            return self._run_backward_pass(weights)
        return torch.tensordot(weights.to(self.jacobian), self.jacobian, 1)

    def _run_backward_pass(self, weights: Tensor) -> Tensor:
        self.pass_count += 1
        return compute_vjp(self.surrogate, self.point, lambda _: weights)


def shuffle_surrogate_indices(s: State) -> list[int]:
    return s.rng.uniform(len(s.briefing.surrogates))[0].argsort().tolist()


def compute_margin_weights(answer: Answer) -> Tensor:
    """Return [1,K] e_c − e_y, where c is the top served class other than y; negated if targeted."""
    class_index, scores = answer.labels_or_targets[:, None], answer.scores.nan_to_num()
    runner_up_index = scores.scatter(1, class_index, -1).argmax(1, keepdim=True)
    weights = torch.zeros_like(scores).scatter(1, runner_up_index, 1).scatter(1, class_index, -1)
    return -weights if answer.targeted else weights
