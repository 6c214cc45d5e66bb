"""The backend interface, the eager reference, and the logic that compiling backends share."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from gcdbench.runtime.batching import Batcher, BatchFunction, is_out_of_memory
from gcdbench.runtime.change_detection import ModelChangeDetector, get_hook_tables
from gcdbench.runtime.eager import eager_mode
from gcdbench.runtime.frozen_weights import FrozenWeightsMode
from gcdbench.runtime.inspection import LayerProfile
from gcdbench.runtime.verification import Tolerance, verify_against_eager

log = logging.getLogger(__name__)

MAX_RETAINED_PASSES = 8
"""Bounds the memory of a sweep, in which each defense may compile a pass of its own."""


class ModelPass(NamedTuple):
    """A computation through the model, whose first output is the logits.

    Attributes:
        key: Identifies the computation in caches.
        eager: The reference implementation.
        build_module: Builds an equivalent module that does not use autograd, for compilation.
    """

    key: Hashable
    eager: BatchFunction
    build_module: Callable[[], nn.Module]

    @classmethod
    def from_module(cls, key: Hashable, module: nn.Module) -> Self:
        return cls(key, module, lambda: module)


class Backend(ABC):
    """Runs passes through one model."""

    @abstractmethod
    def run(self, model_pass: ModelPass, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs of `model_pass` for a batch of any size, and count its images."""

    def hint_workload(self, image_count: int) -> None:  # noqa: B027
        """Take an estimate of the remaining number of image evaluations."""

    def reset_workload(self) -> None:  # noqa: B027
        """Discard what earlier runs have accumulated, except for the latest compiled passes."""

    def open_window(self) -> AbstractContextManager[None]:
        """Return a context for consecutive steps, between which no caller modifies the model."""
        return nullcontext()


class EagerBackend(Backend):
    """Runs the model's own code. It is the reference and the fallback of the other backends.

    Attributes:
        exact: Whether TF32 is disabled on a GPU. If false, the process's settings apply.
    """

    def __init__(self, profile: LayerProfile, batcher: Batcher, exact: bool) -> None:
        self.network, self.batcher, self.exact = profile.network, batcher, exact
        # On a CPU, FrozenWeightsMode speeds up models that matrix products dominate, such as ViTs.
        is_dense = profile.count_flops(nn.Linear) > profile.count_flops(nn.Conv2d)
        self._freezes_weights = batcher.device.type == "cpu" and is_dense

    def run(self, model_pass: ModelPass, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.run_function(model_pass.key, model_pass.eager, *inputs)

    def run_function(
        self, key: Hashable, function: BatchFunction, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Run `function` on micro-batches of `inputs`, in eager mode."""
        frozen_weights_mode = FrozenWeightsMode() if self._freezes_weights else nullcontext()
        with eager_mode(self.network, self.batcher.device, self.exact), frozen_weights_mode:
            return self.batcher.run(key, function, *inputs)


class CompilingBackend[Compiled: BatchFunction](Backend):
    """Caches verified compiled passes for as long as the model is unchanged.

    A compiled pass runs none of the model's Python code, so it is not used while the model has
    hooks. Subclasses define how to compile, and decide when.

    Attributes:
        compiled: The compiled passes by cache key; `None` where compilation failed.
        fallback_reason: Why a pass most recently had to run eagerly.
    """

    tolerance: Tolerance
    hashed_element_count: int | None
    """See `ModelChangeDetector`."""

    def __init__(self, eager: EagerBackend) -> None:
        assert isinstance(eager.network, nn.Module)
        self.eager, self.network = eager, eager.network
        self.compiled: dict[Hashable, Compiled | None] = {}
        self.fallback_reason = ""
        self._hook_tables = get_hook_tables(self.network.modules())
        self._change_detector: ModelChangeDetector | None = None
        self._has_warned = False

    @abstractmethod
    def list_compilers(self, model_pass: ModelPass) -> Iterable[Callable[..., Compiled]]:
        """Return functions from example inputs to a compiled pass, in order of preference."""

    def reset_workload(self) -> None:
        self.compiled = dict(list(self.compiled.items())[-MAX_RETAINED_PASSES:])

    def get_compiled(
        self, key: Hashable, model_pass: ModelPass, inputs: tuple[Tensor, ...]
    ) -> Compiled | None:
        """Return the compiled pass, compiling it on first use; `None` if it must run eagerly."""
        if any(self._hook_tables):
            self.fallback_reason = "it has hooks"
            return None
        if key not in self.compiled:
            self.compiled[key] = self._compile_pass(model_pass, inputs)
        return self.compiled[key]

    def invalidate_if_changed(self) -> bool:
        """Discard the compiled passes if the model has changed, and return whether it has.

        Hooks only suspend the compiled passes, as they are often temporary.
        """
        detector = self._change_detector
        if not detector or any(self._hook_tables) or not detector.has_changed():
            return False
        self.compiled, self._change_detector = {}, None
        self.fallback_reason = "it changes between calls"
        return True

    def warn_fallback(self) -> None:
        """Log `fallback_reason`, once per model."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("The model runs without the fast path: %s.", self.fallback_reason)

    def _compile_pass(self, model_pass: ModelPass, inputs: tuple[Tensor, ...]) -> Compiled | None:
        self._hook_tables = get_hook_tables(self.network.modules())  # layers may have been replaced
        if any(self._hook_tables):
            self.fallback_reason = "it has hooks"
            return None
        device = self.eager.batcher.device
        for compile_pass in self.list_compilers(model_pass):
            try:
                with (
                    torch.inference_mode(False),
                    eager_mode(self.network, device, self.eager.exact),
                ):
                    detector = ModelChangeDetector(self.network, self.hashed_element_count)
                    compiled_pass = verify_against_eager(
                        compile_pass, model_pass.eager, inputs, self.tolerance
                    )
                if detector.has_changed():
                    raise NotImplementedError("it changes as it runs")
            except Exception as error:  # a user's model may raise any exception type here
                if device.type != "cpu" and is_out_of_memory(error):
                    raise  # for the Batcher, which retries with a smaller batch
                self.fallback_reason = _get_first_sentence(error.__cause__ or error)
                log.info("Pass %r was not compiled: %s.", model_pass.key, self.fallback_reason)
            else:
                self._change_detector = self._change_detector or detector
                return compiled_pass
        return None


def _get_first_sentence(error: BaseException) -> str:
    return re.split(r"\n|\.\s|\.$", str(error))[0]
