"""The Gradient Confusion Defense (Javeri et al., 2026).

i and j are the top two classes of the logits z, p = softmax z, and J = ∂z/∂x.
"""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.defenses.base import Defense
from gcdbench.defenses.gcd_solvers import solve_exact, solve_trust_constr
from gcdbench.defenses.score_ops import break_ties, normalize_scores
from gcdbench.randomness import Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.runtime.jacobian import Jacobian
from gcdbench.settings import NonNegative

FREE_CLASSES_PER_END = 10  # of the classes sorted by b


class GCD(Defense):
    """Serves the scores near p whose implied gradient is most opposed to the true gradient.

    It is deterministic and preserves the predicted class.

    Args:
        xi: The ℓ1 budget ξ for the change of the scores.
        solver: "exact" finds the global optimum. "trust_constr" is the paper's SciPy solver.
        jacobian: "full" differentiates the whole model. "head" uses the Jacobian of the last linear
            layer, which needs no backward pass.
        bounded: Whether to keep the served scores within ξ of p. The paper's final normalization
            can exceed it.

    References:
        Javeri et al., "Mitigating Black-Box Score-Based Query Attacks via Gradient Confusion",
        2026. https://arxiv.org/abs/2610.17382
    """

    xi: NonNegative = 0.5
    solver: Literal["exact", "trust_constr"] = "exact"
    jacobian: Literal["full", "head"] = "full"
    bounded: bool = False

    default_loss: ClassVar = "prob_margin"
    preserves_label: ClassVar[bool] = True

    def check(self, model: Classifier) -> None:
        if self.jacobian == "head":
            model.get_head_weight()
        else:
            model.require_module("GCD needs gradients")

    def compute_target(self, model: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and b/p_j for b = −J Jᵀ g(p) (Eq. 15). Scaling b does not move the optimum."""
        if self.jacobian == "full":
            z, gram_product = model.differentiate(compute_margin_gram, images)
            return z, -gram_product
        z, W = model(images), model.get_head_weight()
        return z, -(compute_margin_gradient(z).to(W.dtype) @ W @ W.T).double()

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        return self.compute_scores(*self.compute_target(model, images))

    def compute_scores(self, z: Tensor, b: Tensor) -> Tensor:
        """Solve Eq. 16 for the logits `z` and target direction `b`; return the scores [N,K]."""
        return self._solve_exactly(z, b) if self.solver == "exact" else self._solve(z, b)

    @allow_compilation
    def _solve_exactly(self, z: Tensor, b: Tensor) -> Tensor:
        return self._solve(z, b)

    def _solve(self, z: Tensor, b: Tensor) -> Tensor:
        p, (i, j) = z.softmax(1), _find_top_two(z)
        free_classes = torch.cat([i, j, _select_free_classes(b)], 1)
        # i and j are columns 0 and 1 of the free set; later occurrences are padding.
        is_padding = (free_classes == i) | (free_classes == j)
        is_padding[:, :2] = False
        p_free = p.gather(1, free_classes)
        b_free = b.gather(1, free_classes).masked_fill(is_padding, 0)
        if self.solver == "exact":
            s_free = solve_exact(p_free, b_free, self.xi)
        else:
            s_free = solve_trust_constr(p_free, b_free * p.gather(1, j), ~is_padding, self.xi)
        s = p.scatter_add(1, free_classes, s_free - p_free).clamp_(0, 1)
        s = torch.where(b.any(1, keepdim=True) & s.any(1, keepdim=True), s, p)
        s = _restore_argmax(normalize_scores(s), i)
        if self.bounded:
            l1_distance = (s - p).abs().sum(1, keepdim=True)
            s = torch.where(l1_distance > self.xi, p.lerp(s, self.xi / l1_distance), s)
        return break_ties(s, i)


def _find_top_two(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return i and j, [N,1] each. Ties resolve to the lowest index, as in argmax."""
    i = z.argmax(1, keepdim=True)
    return i, z.scatter(1, i, -torch.inf).argmax(1, keepdim=True)


def compute_margin_gradient(z: Tensor) -> Tensor:
    """Return g(p)/p_j for g = ∂(p_i − p_j)/∂z (Eq. 14). g itself is 0 once p_i rounds to 1."""
    p, (i, j) = z.softmax(1), _find_top_two(z)
    p_i, p_j = p.gather(1, i), p.gather(1, j)
    probability_ratios = (z - z.gather(1, j)).scatter(1, i, -torch.inf).exp()
    g = ((p_j - p_i) * probability_ratios).scatter(1, j, p_j - p_i - 1)
    return g.scatter(1, i, p_i * (probability_ratios.sum(1, keepdim=True) + 1))


@allow_compilation
def compute_margin_gram(J: Jacobian) -> Tensor:
    """Return J Jᵀ g(p)/p_j, [N,K]."""
    return J.gram(compute_margin_gradient(J.z))


def _select_free_classes(b: Tensor) -> Tensor:
    """Return the classes with the largest and smallest b, or all classes if there are few."""
    sorted_classes = b.argsort(dim=1, stable=True)
    if b.shape[1] <= 2 * FREE_CLASSES_PER_END:
        return sorted_classes
    return torch.cat(
        [sorted_classes[:, :FREE_CLASSES_PER_END], sorted_classes[:, -FREE_CLASSES_PER_END:]], 1
    )


def _restore_argmax(s: Tensor, i: Tensor) -> Tensor:
    """Swap the largest score with that of class `i`."""
    max_score, max_index = s.max(1, keepdim=True)
    return s.scatter(1, max_index, s.gather(1, i)).scatter_(1, i, max_score)
