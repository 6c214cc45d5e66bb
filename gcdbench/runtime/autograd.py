"""Makes a pass through a model differentiable by autograd, on every backend.

The backward pass is another pass, which recomputes the forward one. So it is split into
micro-batches and compiled like any other, retains no activations, and is itself differentiable.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gcdbench.errors import InputError
from gcdbench.runtime.backends.base import ModelPass
from gcdbench.runtime.batching import BatchFunction
from gcdbench.runtime.jacobian import Jacobian
from gcdbench.runtime.linearize import LinearizedModule
from gcdbench.runtime.logits import LogitsModule

PassRunner = Callable[..., Sequence[Tensor]]
"""Maps a `ModelPass` and its inputs to its outputs."""


@contextmanager
def allow_autograd(defense_name: str) -> Iterator[None]:
    """Run a defense without gradients, but so that `torch.enable_grad()` takes effect.

    Backward passes stay in this thread, which holds the model's lock and the replay settings.
    """
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise InputError(
            f"{defense_name} differentiates a tensor that has no gradient. Compute it inside `with "
            "torch.enable_grad():`, from inputs on which `requires_grad_()` was called."
        ) from error


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class DifferentiablePass(torch.autograd.Function):
    """`apply(run_pass, run_backward_pass, model_pass, *inputs)` returns the pass's outputs."""

    @staticmethod
    def forward(
        run_pass: PassRunner, _: PassRunner, model_pass: ModelPass, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(run_pass(model_pass, *(tensor.detach() for tensor in inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.run_backward_pass, ctx.model_pass, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs_input_grad = ctx.saved_tensors, ctx.needs_input_grad[3:]
        indices = tuple(index for index, is_needed in enumerate(needs_input_grad) if is_needed)
        backward_pass = _build_backward_pass(ctx.model_pass, len(inputs), indices)
        _, *gradients = DifferentiablePass.apply(
            ctx.run_backward_pass, ctx.run_backward_pass, backward_pass, *inputs, *cotangents
        )
        gradients_by_index = {
            index: gradient.to(inputs[index])
            for index, gradient in zip(indices, gradients, strict=True)
        }
        return None, None, None, *map(gradients_by_index.get, range(len(inputs)))


class _AutogradOnlyModule(nn.Module):
    def forward(self, *inputs: Tensor) -> NoReturn:
        raise NotImplementedError("only first derivatives of the logits can be exported")


def _build_backward_pass(
    model_pass: ModelPass, input_count: int, indices: tuple[int, ...]
) -> ModelPass:
    """Map a pass's inputs and cotangents to the logits and the gradients of inputs `indices`."""
    function = model_pass.eager
    return ModelPass(
        ("backward", model_pass.key, indices),
        partial(_run_backward_pass, function, input_count, indices),
        partial(LinearizedModule, function, compute_vjp)
        if isinstance(function, LogitsModule)
        else _AutogradOnlyModule,
    )


def compute_vjp(J: Jacobian, g: Tensor) -> Tensor:
    return J.vjp(g)


def _run_backward_pass(
    function: BatchFunction, input_count: int, indices: tuple[int, ...], *tensors: Tensor
) -> tuple[Tensor, ...]:
    is_nested = needs_gradients(*tensors)  # within the backward pass of this one
    # Fused attention has no second derivative.
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        inputs = [tensor.clone() for tensor in tensors[:input_count]]
        variables = [inputs[index].requires_grad_() for index in indices]
        outputs = function(*(tensor.clone() for tensor in inputs))  # it may modify them in place
        products = [
            (output * cotangent.to(output, copy=True)).sum()
            for output, cotangent in zip(outputs, tensors[input_count:], strict=True)
        ]
        total = sum(products, 0 * variables[0].flatten()[0])  # the outputs may all be constant
        gradients = torch.autograd.grad(
            total, variables, create_graph=is_nested, materialize_grads=True
        )
    return outputs[0] if is_nested else outputs[0].detach(), *gradients
