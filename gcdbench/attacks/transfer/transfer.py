"""A transfer attack that averages smoothed gradients over random affine warps."""

from functools import partial
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import NormAttack, Requirement
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.threat import normalize_l2
from gcdbench.attacks.transfer.backward_rules import run_with_backward_rules
from gcdbench.attacks.transfer.surrogate import compute_vjp
from gcdbench.settings import Count, Positive

SCALE_STD, SHEAR_STD, MAX_SHIFT = 0.08, 0.04, 1 / 16
MOMENTUM, LOGIT_MOMENTUM = 0.8, 0.7
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 0.3, 0.06  # as fractions of eps
MAX_RELATIVE_STEP = 2
PIXELS_PER_PASS = 2**15
"""Bounds the memory of a backward pass: 32 images of 32×32, or one of 224×224."""


class Transfer(NormAttack):
    """Optimizes a perturbation on the surrogates, and sends the result as its only query.

    Each step differentiates the surrogates' mean logits at a random affine warp of the point. The
    steps are proportional to the gradient's momentum, and the perturbation decays, so that it stays
    smooth and holds only what most warps agree on.

    Args:
        iterations: The number of gradient steps.
        sharpness: In the backward pass, a ReLU's derivative is sigmoid(sharpness · a / std(a)).
        branch_scale: In the backward pass, the factor on the gradient of each residual branch.
        decay: The fraction of the perturbation that each step removes.
        blur: The weight of each neighbor in a separable 3×3 filter on the gradient.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Momentum: Dong et al., 2018. A blurred gradient: Dong et al., 2019. Input diversity: Xie et
        al., 2019. Scaled residual branches: Wu et al., 2020. A smooth ReLU: Zhang et al., 2021.
    """

    iterations: Count = 60
    sharpness: Positive = 3.0
    branch_scale: Annotated[Positive, Field(le=1)] = 0.8
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.04
    blur: Annotated[float, Field(ge=0, le=0.25)] = 0.2

    version: ClassVar[int] = 2
    needs: ClassVar[Requirement] = "surrogates"
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True  # ignores the scores, so one run serves many defenses

    def get_query_budget(self, query_count: int) -> int:
        return 1

    def ask(self, s: State) -> Tensor:
        # Drawn for the whole batch, so that no draw depends on how the batch is split.
        warps = sample_warps(s, self.iterations)
        batch_size = max(1, PIXELS_PER_PASS // s.clean.shape[2:].numel())
        batches = (tensor.split(batch_size) for tensor in (s.clean, s.labels_or_targets, warps))
        return torch.cat([self._optimize_points(s, *batch) for batch in zip(*batches, strict=True)])

    def _optimize_points(
        self, s: State, clean: Tensor, labels_or_targets: Tensor, warps: Tensor
    ) -> Tensor:
        points, momentum = clean, torch.zeros_like(clean)
        warps = _remove_misleading_flips(s, clean, warps)
        objective = Objective(labels_or_targets, s.briefing.classes, s.briefing.targeted)
        for iteration, warp in enumerate(warps.unbind(1)):
            network = partial(self._compute_ensemble_logits, s, warp)
            gradient = compute_vjp(network, points, objective.compute_logit_gradient)
            gradient = _normalize_mean_magnitude(_blur_images(gradient, self.blur))
            momentum = MOMENTUM * momentum + gradient
            if self.norm == "linf":
                direction = _normalize_mean_magnitude(momentum)
                direction.clamp_(-MAX_RELATIVE_STEP, MAX_RELATIVE_STEP)
            else:
                direction = normalize_l2(momentum)
            progress = iteration / self.iterations
            step_size = INITIAL_STEP_SIZE + progress * (FINAL_STEP_SIZE - INITIAL_STEP_SIZE)
            points = points.lerp(clean, self.decay).add_(direction, alpha=step_size * self.eps)
            points = self.threat.project(clean, points)
        return points

    def _compute_ensemble_logits(self, s: State, warps: Tensor, points: Tensor) -> Tensor:
        views = warp_images(points, warps)
        logits = [
            run_with_backward_rules(surrogate, views, self.sharpness, self.branch_scale).float()
            for surrogate in s.briefing.surrogates
        ]
        return torch.stack(logits).mean(0)


class Objective:
    """z_c − (z_y + logsumexp(z without c)) / 2, for logits z, the label y and a rival class c.

    The rival leads the running mean of the logits, so that single warps do not change it. In a
    targeted run it is the target, and the objective is z_c − logsumexp(z without c).
    """

    def __init__(self, labels_or_targets: Tensor, class_count: int, targeted: bool) -> None:
        self.targeted = targeted
        self.class_indices = torch.arange(class_count, device=labels_or_targets.device)
        self.class_mask = self.class_indices == labels_or_targets[:, None]
        self.running_logits: Tensor | float = 0.0

    def compute_logit_gradient(self, logits: Tensor) -> Tensor:
        """Return the [N,K] gradient with respect to `logits`, and update their running mean."""
        if self.targeted:
            probabilities = logits.masked_fill(self.class_mask, -torch.inf).softmax(1)
            return self.class_mask.float() - probabilities
        self.running_logits = LOGIT_MOMENTUM * self.running_logits + logits
        wrong_logits = self.running_logits.masked_fill(self.class_mask, -torch.inf)
        is_rival = self.class_indices == wrong_logits.argmax(1, keepdim=True)
        probabilities = logits.masked_fill(is_rival, -torch.inf).softmax(1)
        return is_rival.float() - (self.class_mask.float() + probabilities) / 2


def sample_warps(s: State, count: int) -> Tensor:
    """Sample [N,count,2,3] affine maps that scale, shear, shift and, half of the time, flip."""
    identity = torch.eye(2, device=s.clean.device)
    std = SHEAR_STD + (SCALE_STD - SHEAR_STD) * identity
    shifts = 2 * MAX_SHIFT * (2 * s.rng.uniform(count, 2, 1) - 1)  # the side has length 2
    warps = torch.cat([identity + std * s.rng.normal(count, 2, 2), shifts], 3)
    warps[:, :, 0] *= s.rng.signs(count, 1)
    return warps


def warp_images(images: Tensor, warps: Tensor) -> Tensor:
    """Resample [N,C,H,W] `images` under [N,2,3] affine maps, with reflection at the borders."""
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


@torch.inference_mode(False)
@torch.no_grad()
def _remove_misleading_flips(s: State, clean: Tensor, warps: Tensor) -> Tensor:
    """Do not flip an image whose mirror image has another class, as a digit's may."""
    images = torch.cat([clean, clean.flip(3)])
    logits = torch.stack([surrogate(images).float() for surrogate in s.briefing.surrogates])
    labels, flipped_labels = logits.mean(0).argmax(1).chunk(2)
    is_symmetric = (labels == flipped_labels)[:, None, None]
    warps = warps.clone()
    warps[:, :, 0] *= torch.where(is_symmetric, 1, warps[:, :, 0, :1].sign())
    return warps


def _blur_images(images: Tensor, neighbor_weight: float) -> Tensor:
    padded = F.pad(images, (1, 1, 1, 1), "replicate")
    rows = padded[:, :, 1:-1].lerp((padded[:, :, :-2] + padded[:, :, 2:]) / 2, 2 * neighbor_weight)
    return rows[..., 1:-1].lerp((rows[..., :-2] + rows[..., 2:]) / 2, 2 * neighbor_weight)


def _normalize_mean_magnitude(batch: Tensor) -> Tensor:
    return batch / expand_per_image(batch.abs().mean((1, 2, 3))).clamp_min(1e-30)
