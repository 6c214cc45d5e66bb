"""The interface through which defenses, metrics and the engine run a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from operator import call
from typing import cast

import torch
from torch import Tensor, nn

from gcdbench.errors import InputError
from gcdbench.runtime.autograd import DifferentiablePass, compute_vjp, needs_gradients
from gcdbench.runtime.backends.base import ModelPass
from gcdbench.runtime.compilation import inline_function, is_compilable, record_call
from gcdbench.runtime.inspection import HeadWeightFinder
from gcdbench.runtime.jacobian import (
    GradientUnavailableError,
    Jacobian,
    JacobianFunction,
    run_with_jacobian,
)
from gcdbench.runtime.layers import (
    Activation,
    LayerReader,
    LayerReplacer,
    concatenate_features,
    find_activation,
    list_named_layers,
)
from gcdbench.runtime.linearize import LinearizedModule
from gcdbench.runtime.model_runner import ModelRunner
from gcdbench.runtime.modules import list_modules
from gcdbench.runtime.outputs import validate_finite, validate_logits

HEAD_JACOBIAN_HINT = "Use GCD(jacobian='head'), which is defense=gcd_fast, and needs none."
FULL_JACOBIAN_HINT = "Use GCD(jacobian='full'), which is defense=gcd."
SCORE_DEFENSE_HINT = "Use a defense that needs only scores, such as AAA (defense=aaa_sine)."


class Classifier(ModelRunner):
    """Maps images [N,C,H,W] in [0,1] to float64 logits [N,K], and exposes gradients and layers.

    A module is random if its first pass draws from a global generator, or if a layer holds a
    generator. Otherwise one image is evaluated again on its own, outside the query budget. If its
    scores differ, a second repeat distinguishes noise from a dependence on the batch. A dependence
    below 1e-4 of the largest score is missed (2e-3 on a GPU, and more in half precision);
    `batch_size=1` rules it out. A model that declares `deterministic` gets no repeats. Nor does a
    function, which is taken to be random.

    A module from `torch.compile` runs uncompiled, since compiled code has no second derivative.
    On MPS only the model runs on the device: scores are float64, so they stay on the CPU.
    `ModelRunner` describes the arguments and attributes.
    """

    _gradients_verified = _autograd_verified = False

    def __call__(self, images: Tensor) -> Tensor:
        """Compute the logits. Autograd can differentiate them with respect to `images`.

        Args:
            images: A batch [N,C,H,W] in [0,1], on any device.

        Returns:
            The float64 logits [N,K] on `self.device`.

        Raises:
            InputError: If a logit is NaN or +∞, or one image does not fit in memory.
        """
        return self._run_pass(ModelPass.from_module("logits", self.logits), images)[0]

    def read_layer(self, images: Tensor, layer: str) -> tuple[Tensor, Tensor]:
        """Compute the logits and the output of a layer. Autograd can differentiate both.

        Args:
            images: A batch [N,C,H,W] in [0,1].
            layer: A key of `self.layers`. Append `":input"` for the layer's input instead.

        Returns:
            The float64 logits [N,K], and a tensor [N, *get_feature_shape(layer)] in the model's
            dtype.

        Raises:
            InputError: See `get_feature_shape`.
        """
        logits, features = self._read_layers(images, (layer,))
        return logits, features

    def pool_layers(
        self, images: Tensor, functions: Mapping[str, Callable[[Tensor], Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Compute the logits and features of several layers in one pass.

        Args:
            images: A batch [N,C,H,W] in [0,1].
            functions: For each `layer` of `read_layer`, a function of its tensor to [N,...]. If
                all are declared with `allow_compilation`, they run within the model's pass.

        Returns:
            The float64 logits [N,K], and the flattened results side by side, [N,D].

        Raises:
            InputError: See `get_feature_shape`.
        """
        layers, poolings = tuple(functions), tuple(functions.values())
        if all(map(is_compilable, poolings)):
            logits, features = self._read_layers(images, layers, poolings)
            return logits, features
        logits, *tensors = self._read_layers(images, layers)
        return logits, concatenate_features(list(map(call, poolings, tensors)))

    def replace_layer(
        self,
        images: Tensor,
        layer: str,
        replacement: Tensor | Callable[..., Tensor],
        *extra_inputs: Tensor,
    ) -> Tensor:
        """Compute the logits with the output of a layer replaced. Autograd can differentiate them.

        Args:
            images: A batch [N,C,H,W] in [0,1].
            layer: As in `read_layer`.
            replacement: A tensor [N,...], or a function that computes it from the layer's output
                and `extra_inputs`. That takes two passes, or one if the function is declared with
                `allow_compilation`.
            *extra_inputs: Tensors [N,...], which the function gets in the model's dtype.

        Returns:
            The float64 logits [N,K].

        Raises:
            InputError: If a tensor does not have N rows. See also `get_feature_shape`.
        """
        activation = self._find_activation(layer)
        _validate_rows(images, *extra_inputs)
        if not is_compilable(replacement):
            if callable(replacement):
                converted_inputs = (x.to(self.device, self.dtype) for x in extra_inputs)
                replacement = replacement(self.read_layer(images, layer)[1], *converted_inputs)
            _validate_rows(images, replacement)
            extra_inputs = (cast(Tensor, replacement),)
            replacement = _select_replacement
        assert callable(replacement)
        module = LayerReplacer(self.logits, activation, inline_function(replacement))
        key = layer, replacement, *(tensor.shape[1:] for tensor in extra_inputs)
        model_pass = ModelPass.from_module(key, module)
        return self._run_pass(model_pass, images, *extra_inputs, functions=(replacement,))[0]

    def differentiate(
        self, function: JacobianFunction, images: Tensor, *extra_inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the logits and a function of their Jacobian with respect to the images.

        Args:
            function: Maps a `Jacobian` and `extra_inputs` to a tensor [N,...]. Each product with
                the Jacobian repeats the forward pass, unless `function` is declared with
                `allow_compilation`.
            images: A batch [N,C,H,W] in [0,1].
            *extra_inputs: Tensors [N,...], which `function` gets in the model's dtype.

        Returns:
            The logits [N,K] and the result of `function`, in float64 and without gradients.

        Raises:
            InputError: If the model has no gradients with respect to its input, or all are 0.
        """
        self.require_module("This defense needs gradients")
        _validate_rows(images, *extra_inputs)
        images, *inputs = (tensor.detach() for tensor in (images, *extra_inputs))
        if is_compilable(function):
            return self._run_jacobian_pass(function, images, *inputs)
        jacobian = Jacobian(
            self(images),
            lambda g: self._run_jacobian_pass(compute_vjp, images, g.detach())[1],
            lambda g: self._run_jacobian_pass(_compute_gram_product, images, g.detach())[1],
        )
        converted_inputs = (tensor.to(self.device, self.dtype) for tensor in inputs)
        return jacobian.z, function(jacobian, *converted_inputs).double()

    def get_head_weight(self) -> Tensor:
        """Get the weight of the last linear layer with K outputs that the model runs.

        Returns:
            The current weight [K,F] on `self.device`, in at least float32.

        Raises:
            InputError: If the model is not a PyTorch module, or runs no such layer.
        """
        self.require_module("jacobian='head' needs the last layer's weight")
        if self._head_weight_getter is None:
            try:
                self._verify_gradients(_compute_gram_product)
                hint = FULL_JACOBIAN_HINT
            except GradientUnavailableError:
                hint = SCORE_DEFENSE_HINT
            raise InputError(
                f"jacobian='head' needs an nn.Linear with {self.inspection.output_spec.width} "
                f"outputs, and the model runs none. {hint}"
            )
        dtype = torch.promote_types(self.dtype, torch.float32)
        weight = self._head_weight_getter().detach().to(self.device, dtype)
        return torch.cat([torch.zeros_like(weight), weight]) if len(weight) == 1 else weight

    def get_head_name(self) -> str:
        """Get the name of the last linear layer with K outputs that the model runs.

        Returns:
            A key of `self.layers`.

        Raises:
            InputError: If the model exposes no such layer.
        """
        self.require_module("This defense needs the last linear layer")
        head = self.inspection.layer_profile.find_head(width := self.inspection.output_spec.width)
        if head is None:
            raise InputError(
                f"This defense needs an nn.Linear with {width} outputs, and the model shows none. "
                f"{SCORE_DEFENSE_HINT}"
            )
        return [name for name, layer in self.layers.items() if layer is head][-1]

    def get_feature_shape(self, layer: str) -> torch.Size:
        """Get the output shape of a layer.

        Args:
            layer: As in `read_layer`.

        Returns:
            The shape without the batch dimension.

        Raises:
            InputError: If the model exposes no layers, has no such layer, or the layer does not
                return exactly one tensor [N,...] per forward pass.
        """
        return self._find_activation(layer).shape

    def require_module(self, requirement: str) -> None:
        """Check that the model is an `nn.Module` that runs in PyTorch.

        Args:
            requirement: The reason, which begins the error message.

        Raises:
            InputError: If the model is a function, or wraps another runtime.
        """
        if not isinstance(self.network, nn.Module):
            raise InputError(
                f"{requirement}, so the model must be an nn.Module, not a plain function. "
                f"{SCORE_DEFENSE_HINT}"
            )
        if self._is_opaque:
            raise InputError(
                f"{requirement}, and this model does not run in PyTorch. {SCORE_DEFENSE_HINT}"
            )

    @cached_property
    def layers(self) -> dict[str, nn.Module]:
        """The submodules by name, without the prefixes of `torch.compile` and input wrappers."""
        return list_named_layers(self.network)

    @property
    def layer_shapes(self) -> dict[nn.Module, list[torch.Size]]:
        """The output shapes of each submodule in one forward pass, in order of first return."""
        return self.inspection.layer_profile.shapes

    def _run_pass(
        self,
        model_pass: ModelPass,
        *inputs: Tensor,
        functions: tuple[Callable[..., Tensor], ...] = (),
    ) -> list[Tensor]:
        """Return the validated logits and the other outputs of a pass that calls `functions`."""
        if declared_functions := tuple(filter(is_compilable, functions)):
            record_call(declared_functions, partial(self._eager.run, model_pass), inputs)
        if needs_gradients(*inputs):
            run_backward = self._run_backward_pass if inputs[0].requires_grad else self._backend.run
            logits, *extra_outputs = DifferentiablePass.apply(
                self._backend.run, run_backward, model_pass, *inputs
            )
        else:
            logits, *extra_outputs = self._backend.run(model_pass, *inputs)
        logits = validate_logits(logits.to(self.device, torch.float64))
        return [logits, *(output.to(self.device) for output in extra_outputs)]

    def _run_backward_pass(self, model_pass: ModelPass, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self._autograd_verified:
            self.require_module("This defense needs gradients")
            with self._explain_missing_gradients():
                self._verify_gradients(compute_vjp)
            self._autograd_verified = True
        return self._backend.run(model_pass, *inputs)

    def _run_jacobian_pass(
        self, function: JacobianFunction, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        model_pass = ModelPass(
            (function, *(tensor.shape[1:] for tensor in inputs)),
            partial(run_with_jacobian, self.logits, inline_function(function)),
            partial(LinearizedModule, self.logits, inline_function(function)),
        )
        with self._explain_missing_gradients():
            logits, result = self._run_pass(model_pass, *inputs, functions=(function,))
            result = validate_finite(result.double())
            if not (self._gradients_verified or result.any()):
                self._verify_gradients(compute_vjp)
        self._gradients_verified = True
        return logits, result

    def _read_layers(
        self,
        images: Tensor,
        layers: tuple[str, ...],
        functions: tuple[Callable[[Tensor], Tensor], ...] = (),
    ) -> list[Tensor]:
        activations = list(map(self._find_activation, layers))
        module = LayerReader(self.logits, activations, list(map(inline_function, functions)))
        model_pass = ModelPass.from_module((layers, functions), module)
        return self._run_pass(model_pass, images, functions=functions)

    def _find_activation(self, layer: str) -> Activation:
        self.require_module("This defense needs a layer")
        if not any(module in self.layer_shapes for name, module in self.layers.items() if name):
            raise InputError(
                "This defense needs a layer, and a scripted or exported model shows none. "
                f"Give the plain module. Or: {SCORE_DEFENSE_HINT}"
            )
        return find_activation(layer, self.layers, self.inspection.layer_profile)

    @contextmanager
    def _explain_missing_gradients(self) -> Iterator[None]:
        try:
            yield
        except GradientUnavailableError as error:
            hint = HEAD_JACOBIAN_HINT if self._head_weight_getter else SCORE_DEFENSE_HINT
            raise InputError(f"This needs gradients, but {error}. {hint}") from error

    def _verify_gradients(self, compute_product: JacobianFunction) -> None:
        """Reject a model whose gradients are all 0, which a gradient defense would not defend."""
        images = torch.cat([self.examples, 1 - self.examples[:1], self.examples[:1] / 2])
        run_probe = partial(
            run_with_jacobian, self.logits, lambda J: compute_product(J, J.z.softmax(1))
        )
        logits, products = self._eager.run_function("gradients", run_probe, images)
        if not products.any() and (logits != logits[0]).any():
            raise GradientUnavailableError("the model's are all 0: it rounds or quantizes")

    @cached_property
    def _is_opaque(self) -> bool:
        modules = list_modules(self.network)
        return any(getattr(module, "opaque", None) is True for module in modules)

    @cached_property
    def _head_weight_getter(self) -> Callable[[], Tensor] | None:
        spec = self.inspection.output_spec
        if spec.kind == "class":
            return None
        if getter := self.inspection.layer_profile.find_head_weight(spec.width):
            return getter
        with HeadWeightFinder(spec.width) as finder:
            self._eager.run_function("logits", self.logits, self.examples[:1])
        return finder.find_head_weight(self.logits)


def _compute_gram_product(J: Jacobian, g: Tensor) -> Tensor:
    return J.gram(g)


def _select_replacement(_: Tensor, replacement: Tensor) -> Tensor:
    return replacement


def _validate_rows(images: Tensor, *values: object) -> None:
    for value in values:
        if not (isinstance(value, Tensor) and value.shape[:1] == images.shape[:1]):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise InputError(
                f"Expected a tensor with one row for each of the {len(images)} images, got {found}."
            )
