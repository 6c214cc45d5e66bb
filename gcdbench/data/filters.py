"""Local filters for images [N,C,H,W]."""

import torch.nn.functional as F
from torch import Tensor


def apply_high_pass(images: Tensor) -> Tensor:
    """Return the difference between `images` and their 3×3 box blur."""
    return images - _apply_box_blur(images, 3)


def compute_local_contrast(images: Tensor) -> Tensor:
    """Return [N,1,H,W]: the RMS of the high-pass gray image in a 5×5 window."""
    return _apply_box_blur(apply_high_pass(images.mean(1, keepdim=True)).square(), 5).sqrt()


def _apply_box_blur(images: Tensor, kernel_size: int) -> Tensor:
    return F.avg_pool2d(images, kernel_size, 1, kernel_size // 2, count_include_pad=False)
