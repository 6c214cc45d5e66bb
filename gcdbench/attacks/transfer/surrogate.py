"""Gradients of surrogate models."""

from collections.abc import Callable

import torch
from torch import Tensor


@torch.inference_mode(False)
@torch.enable_grad()
def compute_vjp(
    network: Callable[[Tensor], Tensor], point: Tensor, get_weights: Callable[[Tensor], Tensor]
) -> Tensor:
    """Compute the gradient of w·logits with respect to the input.

    Args:
        network: Maps [N,C,H,W] images to differentiable [N,K] logits.
        point: [N,C,H,W] the input.
        get_weights: Maps the detached logits to the constant [N,K] weights w.

    Returns:
        [N,C,H,W] the gradient, with non-finite values replaced.
    """
    point = point.clone().requires_grad_()
    logits = network(point)
    weights = get_weights(logits.detach()).to(logits)
    return torch.autograd.grad(logits, point, weights)[0].nan_to_num_()
