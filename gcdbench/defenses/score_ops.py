"""Tensor operations on scores that several defenses share."""

import torch
from torch import Tensor


def break_ties(scores: Tensor, top_class: Tensor) -> Tensor:
    """Raise the score of `top_class` [N,1] just above all other `scores` [N,K] if it is not."""
    runner_up_score = scores.scatter(1, top_class, 0).amax(1, keepdim=True)
    lower_bound = torch.nextafter(runner_up_score, runner_up_score + 1)
    return scores.scatter(1, top_class, torch.maximum(scores.gather(1, top_class), lower_bound))


def normalize_scores(scores: Tensor) -> Tensor:
    return scores / scores.sum(1, keepdim=True)


def make_sign_pair(reference_tensor: Tensor) -> Tensor:
    """Create [1, −1] like `reference_tensor`, without a copy that a CUDA graph cannot capture."""
    return torch.linspace(1, -1, 2, dtype=reference_tensor.dtype, device=reference_tensor.device)
