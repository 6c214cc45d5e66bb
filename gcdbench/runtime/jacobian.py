"""Products with the Jacobian of a model's logits, computed by autograd."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gcdbench.errors import InputError, summarize_error
from gcdbench.runtime.batching import is_out_of_memory
from gcdbench.runtime.frozen_weights import FrozenWeightsMode, TensorFunction
from gcdbench.runtime.logits import LogitsModule
from gcdbench.runtime.outputs import replace_negative_infinity

# Autograd's worker thread starts without a CUDA context. PyTorch sets one itself, and warns.
warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")


class GradientUnavailableError(InputError):
    """Its message is only the cause. `Classifier` appends the hint that fits the model."""


class Jacobian(NamedTuple):
    """The logits, and products with J = ∂z/∂x, which is never materialized.

    Attributes:
        z: The logits [N,K].
        vjp: Maps g [N,K] to Jᵀg [N,C,H,W].
        gram: Maps g [N,K] to J Jᵀg [N,K].
    """

    z: Tensor
    vjp: TensorFunction
    gram: TensorFunction


JacobianFunction = Callable[..., Tensor]
"""Maps a `Jacobian` and any further inputs to one tensor."""


def run_with_jacobian(
    logits_module: LogitsModule, function: JacobianFunction, images: Tensor, *extra_inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits and `function(jacobian, *extra_inputs)`, on the device of the logits."""

    def compute_vjp(g: Tensor, create_graph: bool = False) -> Tensor:
        v = _run_backward(z, x, g.to(z.dtype), create_graph) if z.grad_fn else None
        if v is None:
            raise GradientUnavailableError(
                "none reach the model's input: it detaches or quantizes it, or leaves PyTorch"
            )
        return v.to(z.device)

    def compute_gram_product(g: Tensor) -> Tensor:
        """Jᵀg is linear in g, so its backward pass with respect to g applies J."""
        g = g.to(z.dtype).requires_grad_()
        v = compute_vjp(g, create_graph=True)
        # Scaling by a power of two is exact, and prevents overflow in half precision.
        max_magnitude = v.detach().abs().flatten(1).amax(1, keepdim=True)
        scale = max_magnitude.clamp_min(1e-4).log2().round().exp2()
        tangent = v.detach() / scale[..., None, None]
        product = _run_backward(v, g, tangent) if v.requires_grad else None
        if product is None and v.any():
            raise GradientUnavailableError("a layer of the model has no second backward pass")
        return (0 * g if product is None else product).detach().double() * scale

    # Enable gradients in any caller's mode. Fused attention has no second derivative.
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        x = images.clone().requires_grad_()
        z = _run_forward(logits_module, x)
        logits = replace_negative_infinity(z.detach().double())
        jacobian = Jacobian(logits, compute_vjp, compute_gram_product)
        return z.detach(), function(jacobian, *(tensor.to(z.device) for tensor in extra_inputs))


def _run_forward(logits_module: LogitsModule, x: Tensor) -> Tensor:
    try:
        with FrozenWeightsMode():
            return logits_module(x.clone())[0]  # a model may normalize its input in place
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        with torch.no_grad():
            logits_module(x.clone())  # raises again, unless autograd caused the error
        raise GradientUnavailableError(
            f"the model cannot run with them ({summarize_error(error)})"
        ) from error


def _run_backward(
    y: Tensor, x: Tensor, cotangent: Tensor, create_graph: bool = False
) -> Tensor | None:
    try:
        return torch.autograd.grad(
            y, x, cotangent, retain_graph=True, create_graph=create_graph, allow_unused=True
        )[0]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise GradientUnavailableError(
            f"a backward pass fails for this model ({summarize_error(error)})"
        ) from error
