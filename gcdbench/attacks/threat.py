"""The threat model: images in [0,1] within an ε-ball around the clean image."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

RELATIVE_TOLERANCE = 1e-5
PIXEL_ROUNDING_ERROR = 2.0**-24  # float32 near 1; exceeds the relative tolerance if eps < 0.006


def compute_l2_norm(batch: Tensor) -> Tensor:
    """Return the [N,1,1,1] l2 norms of [N,C,H,W]. `Tensor.norm` is inaccurate on large images."""
    return batch.square().sum((1, 2, 3), keepdim=True).sqrt()


def normalize_l2(batch: Tensor) -> Tensor:
    """Scale each row of [N,C,H,W] to an l2 norm of 1. A zero row stays zero."""
    return batch / compute_l2_norm(batch).clamp_min(1e-30)


@dataclass(frozen=True)
class ThreatModel:
    """The constraint on an adversarial example: a norm, and the perturbation budget `eps`."""

    norm: Literal["linf", "l2", "l0"]
    eps: float

    def distance(self, clean: Tensor, points: Tensor) -> Tensor:
        """Compute the norm of each perturbation.

        Args:
            clean: [N,C,H,W] clean images.
            points: [N,C,H,W] perturbed images.

        Returns:
            [N] distances. The l0 distance counts the pixels in which any channel differs.
        """
        perturbation = points - clean
        if self.norm == "l0":
            return perturbation.ne(0).any(1).sum((1, 2)).float()
        if self.norm == "linf":
            return perturbation.abs().amax((1, 2, 3))
        return compute_l2_norm(perturbation).flatten()

    def contains(self, clean: Tensor, points: Tensor) -> Tensor:
        """Test whether points satisfy the threat model, up to float32 rounding error.

        Args:
            clean: [N,C,H,W] clean images.
            points: [N,C,H,W] perturbed images.

        Returns:
            [N] whether each point is in the ε-ball and in [0,1].
        """
        tolerance = max(self.eps * RELATIVE_TOLERANCE, min(self.eps, PIXEL_ROUNDING_ERROR))
        is_in_ball = self.distance(clean, points).double() <= self.eps + tolerance
        return is_in_ball & (points.amin((1, 2, 3)) >= 0) & (points.amax((1, 2, 3)) <= 1)

    def project(self, clean: Tensor, points: Tensor) -> Tensor:
        """Project points onto the ε-ball, then clamp them to [0,1].

        Args:
            clean: [N,C,H,W] clean images.
            points: [N,C,H,W] perturbed images.

        Returns:
            A new [N,C,H,W] tensor.

        Raises:
            NotImplementedError: If the norm is l0.
        """
        perturbation = points - clean
        if self.norm == "linf":
            perturbation.clamp_(-self.eps, self.eps)
        elif self.norm == "l2":
            perturbation *= (self.eps / compute_l2_norm(perturbation).clamp_min(1e-30)).clamp_max(1)
        else:
            raise NotImplementedError("project() supports norm linf and l2, got l0.")
        return perturbation.add_(clean).clamp_(0, 1)
