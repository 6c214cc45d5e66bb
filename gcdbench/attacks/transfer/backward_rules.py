"""Changes a network's backward pass, so that its gradients transfer better to other networks.

Both rules act on operations and not on modules, so they apply to any architecture.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

RELU_FUNCTIONS = (F.relu, torch.relu, Tensor.relu)


def run_with_backward_rules(
    network: Callable[[Tensor], Tensor], images: Tensor, sharpness: float, branch_scale: float
) -> Tensor:
    """Compute the network's own logits, with a smoother gradient.

    Args:
        network: Maps [N,C,H,W] images to differentiable [N,K] logits.
        images: [N,C,H,W], which require a gradient.
        sharpness: The derivative of a ReLU becomes sigmoid(sharpness · a / std(a)), where the
            standard deviation is over the activations a of one image.
        branch_scale: Multiplies the gradient of each residual branch.

    Returns:
        [N,K] logits.
    """
    with SmoothReLUMode(sharpness, len(images)):
        logits = network(images)
    _scale_residual_branches(logits, images, branch_scale)
    return logits


class SmoothReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: Tensor, sharpness: float) -> Tensor:
        axes = tuple(range(1, activations.ndim))
        # Faster than `std`, which has no vectorized kernel.
        centered = activations - activations.mean(axes, keepdim=True)
        scale = sharpness * centered.square_().mean(axes, keepdim=True).add_(1e-12).rsqrt_()
        ctx.save_for_backward(torch.mul(activations, scale, out=centered).sigmoid_())
        return activations.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


class SmoothReLUMode(TorchFunctionMode):
    """Replaces each ReLU whose input has one row per image."""

    def __init__(self, sharpness: float, image_count: int) -> None:
        super().__init__()
        self.sharpness, self.image_count = sharpness, image_count

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_relu = func in RELU_FUNCTIONS and args and args[0].ndim > 1
        if not (is_relu and len(args[0]) == self.image_count):
            return func(*args, **kwargs)
        output = SmoothReLU.apply(args[0], self.sharpness)
        return args[0].copy_(output) if kwargs.get("inplace") else output


def _scale_residual_branches(logits: Tensor, images: Tensor, scale: float) -> None:
    """In each sum of two functions of `images`, the branch is the one with the longer path."""
    depths: dict[Node | None, int] = {None: 0, get_gradient_edge(images).node: 1}
    stack = [logits.grad_fn]
    while stack:  # a recursion would exceed Python's limit on a deep network
        if (node := stack[-1]) is None or node in depths:
            stack.pop()
            continue
        operands = [operand for operand, _ in node.next_functions]
        if unvisited_operands := [operand for operand in operands if operand not in depths]:
            stack += unvisited_operands
            continue
        operand_depths = [depths[operand] for operand in operands]
        depths[node] = 1 + max(operand_depths) if any(operand_depths) else 0
        if node.name() == "AddBackward0" and 0 < min(operand_depths) < max(operand_depths):
            branch_index = operand_depths.index(max(operand_depths))
            node.register_hook(partial(_scale_gradient, branch_index, scale))


def _scale_gradient(
    index: int, scale: float, gradients: tuple[Tensor, ...], _: object
) -> tuple[Tensor, ...]:
    return (*gradients[:index], scale * gradients[index], *gradients[index + 1 :])
