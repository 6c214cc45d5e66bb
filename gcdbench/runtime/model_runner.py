"""Inspects a model, and manages its batch sizes and its backend."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gcdbench.errors import InputError
from gcdbench.runtime.backends.base import Backend, EagerBackend
from gcdbench.runtime.backends.selection import select_backend
from gcdbench.runtime.batching import Batcher, plan_batch_sizes
from gcdbench.runtime.cuda_graphs import enable_replay
from gcdbench.runtime.devices import get_device_and_dtype, get_scores_device
from gcdbench.runtime.eager import eager_mode
from gcdbench.runtime.inspection import inspect_model
from gcdbench.runtime.logits import LogitsModule
from gcdbench.runtime.modules import Network
from gcdbench.runtime.openmp import start_contention_monitor
from gcdbench.runtime.outputs import LOG_ZERO, Outputs

log = logging.getLogger(__name__)


class ModelRunner:
    """The base class of `Classifier`: splits batches, selects a backend and counts evaluations.

    Args:
        network: An `nn.Module` in eval mode, or a function from images to scores.
        examples: A few images [N,C,H,W], on which the model is inspected.
        outputs: What the model returns: `"logits"`, `"probabilities"` or `"class_of_K"`,
            optionally followed by `":NAME"` to select one of several outputs. Inferred if `None`.
        batch_size: The maximum number of images per call. Chosen from the image size if `None`.
        fast: Whether ONNX Runtime (CPU) or CUDA graphs (GPU) may run the model.
        device: The input device of a model without parameters, such as a function.
        classes: The dataset's number of classes, for a model that returns only a class index.
        min_class_count: The largest label plus 1, used for such a model if `classes` is `None`.
        serving: Whether the model serves requests. The process's TF32 settings then apply, and
            every weight is checked for changes before each pass through an exported copy.

    Attributes:
        device: The device of the returned tensors, on which attacks and defenses compute.
        dtype: The dtype of the model's weights and inputs.
        classes: The number of classes, K.
        random: Whether repeated calls may return different logits for the same image.
        can_reject: Whether the model may reject a query; see `find_rejected`.
        example_logits: The logits [N,K] of `examples`.
        logits: The model as a module that maps images to a tuple `(logits,)`.

    Raises:
        InputError: If `network` is not callable, `batch_size` is below 1, the model rejects
            `examples`, or its output is ambiguous, not finite or inconsistent with `outputs`.
    """

    def __init__(
        self,
        network: Network,
        examples: Tensor,
        outputs: Outputs | None = None,
        batch_size: int | None = None,
        fast: bool = True,
        device: torch.device | None = None,
        classes: int | None = None,
        min_class_count: int = 0,
        *,
        serving: bool = False,
    ) -> None:
        if not callable(network):
            raise InputError(f"The model must be an nn.Module or a function, not {type(network)}.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size={batch_size}: it must be at least 1.")
        if not serving:  # the application that serves a model configures its own threads
            start_contention_monitor()
        self.network, self.examples, self.fast = network, examples.detach().clone(), fast
        model_device, self.dtype = get_device_and_dtype(network, device)
        self.device = get_scores_device(model_device)
        self.batcher = Batcher(network, model_device, self.dtype, batch_size, len(examples))
        with eager_mode(network, model_device):
            self.inspection = inspect_model(
                network, self.batcher, examples, outputs, classes, min_class_count
            )
        self.example_logits = self.inspection.example_logits.to(self.device)
        self.logits = LogitsModule(network, self.inspection.output_spec)
        self.classes = self.inspection.output_spec.class_count
        self.random = self.inspection.is_random
        self.can_reject = self.inspection.output_spec.can_reject
        self.slot_count, self.batcher.micro_batch_size = plan_batch_sizes(
            network, self.batcher, examples.shape[1:], self.classes, batch_size
        )
        if self.inspection.is_batch_dependent:
            log.warning("The model mixes the images of a batch, so each is sent alone.")
            self.batcher.micro_batch_size = 1
        self._eager = EagerBackend(self.inspection.layer_profile, self.batcher, exact=not serving)
        self._backend: Backend = (
            select_backend(self._eager, self.inspection, serving) if fast else self._eager
        )

    def find_rejected(self, logits: Tensor) -> Tensor:
        """Find the queries that the model rejected, in which every class has probability 0.

        Args:
            logits: Logits [N,K] that this classifier returned.

        Returns:
            A boolean mask [N].
        """
        return (logits.amax(1) < LOG_ZERO + 1) & self.can_reject

    def require_classes(self) -> None:
        """Check that the number of classes is known.

        Raises:
            InputError: If the model returns only a class index, and nothing declares the count.
        """
        if self.inspection.output_spec.has_other_class:
            raise InputError(
                "A targeted attack needs the number of classes, and the model returns only a "
                "class index. Declare it, as in outputs='class_of_10'."
            )

    @property
    def micro_batch_size(self) -> int:
        """The maximum number of images in one call of the model."""
        return self.batcher.micro_batch_size

    @property
    def evaluation_count(self) -> int:
        """The number of images that the model has evaluated."""
        return self.batcher.evaluation_count

    def hint_workload(self, image_count: int) -> None:
        """Give a workload hint, so that the backend can compile at the start of a long run.

        Args:
            image_count: An estimate of the remaining number of image evaluations.
        """
        self._backend.hint_workload(image_count)

    def reset_workload(self) -> None:
        """Start a new run, whose choice of backend and rounding do not depend on earlier runs."""
        self._backend.reset_workload()

    @contextmanager
    def use_graph_replay(self, exact: bool) -> Iterator[None]:
        """Let repeated passes on a GPU be captured and replayed as CUDA graphs.

        Enter it around a window of steps: the model is checked for changes on entry.

        Args:
            exact: Whether to disable TF32. If false, the process's settings apply.
        """
        previous_exact, self._eager.exact = self._eager.exact, exact
        try:
            with self._backend.open_window(), enable_replay(self.fast):
                yield
        finally:
            self._eager.exact = previous_exact

    @contextmanager
    def use_eager_backend(self) -> Iterator[None]:
        """Run passes in eager PyTorch, and exclude them from the backend's workload."""
        previous_backend, self._backend = self._backend, self._eager
        try:
            yield
        finally:
            self._backend = previous_backend

    @contextmanager
    def use_single_image_batches(self) -> Iterator[None]:
        """Send a random model one image per call, as its batch independence cannot be tested."""
        previous_size = self.batcher.micro_batch_size
        self.batcher.micro_batch_size = 1 if self.random else previous_size
        try:
            yield
        finally:
            self.batcher.micro_batch_size = previous_size
