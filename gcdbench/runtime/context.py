"""A classifier together with the images that it is evaluated on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import sqrt
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gcdbench.data.images import ImageSet, Indices
from gcdbench.errors import InputError
from gcdbench.progress import track_stage
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.devices import choose_device, get_device_and_dtype
from gcdbench.runtime.modules import Network, copy_model, eval_mode, prepare_for_inference
from gcdbench.runtime.outputs import Outputs
from gcdbench.storage.rows import compute_rate_interval

EXAMPLE_COUNT = 4
LARGE_SAMPLE_SIZE = 100
"""From this image count, near-chance accuracy is reported whatever the class count."""
LOW_ACCURACY_PERCENT = 25
"""On fewer images, it is reported if its 95% upper bound is below this."""
PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class EvaluationContext:
    def __init__(
        self,
        network: Network,
        images: ImageSet,
        outputs: Outputs | None = None,
        batch_size: int | None = None,
        fast: bool = True,
        device: torch.device | None = None,
        is_mixed_precision: bool = False,
    ) -> None:
        examples = images.load(np.arange(min(len(images), EXAMPLE_COUNT)))
        self.images, min_class_count = images, int(images.labels.max()) + 1
        options = outputs, batch_size, fast, device, images.classes, min_class_count
        self.model = Classifier(network, examples, *options)
        self.half_model: Classifier | None = None
        """With mixed precision, a float16 copy on which attacks search."""
        if is_mixed_precision and isinstance(network, torch.nn.Module):
            self.half_model = Classifier(copy_model(network).half(), examples, *options)
        self._logits = self.model.example_logits.cpu()
        self.stored_correct_mask = torch.empty(0, dtype=torch.bool)
        """Which of the first images are correctly classified, if a stored run has fixed that."""
        self._accuracy_warnings: set[str] = set()
        images.check_classes(self.model.classes)

    def iterate_batches(self, stop: int, start: int = 0) -> Iterator[Indices]:
        for offset in range(start, stop, self.model.slot_count):
            yield np.arange(offset, min(offset + self.model.slot_count, stop))

    def logits(self, image_count: int) -> Tensor:
        """Return the undefended logits of the first `image_count` clean images. They are cached."""
        self.model.hint_workload(image_count - len(self._logits))
        with track_stage("clean images", image_count - len(self._logits), self.model):
            new_logits = [
                self.model(self.images.load(indices)).cpu()
                for indices in self.iterate_batches(image_count, len(self._logits))
            ]
        self._logits = torch.cat([self._logits, *new_logits])
        return self._logits[:image_count]

    @property
    def cached_count(self) -> int:
        """The number of first images whose logits are cached."""
        return len(self._logits)

    def append_logits(self, logits: Tensor) -> None:
        """Cache `logits` [N,K] as those of the next N clean images."""
        self._logits = torch.cat([self._logits, logits])

    def get_correct_mask(self, image_count: int) -> Tensor:
        if image_count <= len(self.stored_correct_mask):
            return self.stored_correct_mask[:image_count]
        logits = self.logits(image_count)
        is_correct = logits.argmax(1) == self.images.labels[:image_count]
        return is_correct & ~self.model.find_rejected(logits)

    def check_accuracy(self, image_count: int, allow_chance: bool = True) -> None:
        """Warn if the accuracy on the first `image_count` images is near chance or zero.

        Raises:
            InputError: If it is near chance and not `allow_chance`.
        """
        message = self._describe_chance_accuracy(image_count)
        if message and not allow_chance:
            raise InputError(f"{message} To continue regardless, set allow_chance=true.")
        if not message and not self.get_correct_mask(image_count).any():
            message = (
                f"The model misclassifies all {image_count} clean images, so none is attacked. "
                f"{self._diagnose_errors(image_count)}"
            )
        if message and message not in self._accuracy_warnings:
            self._accuracy_warnings.add(message)
            warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,), stacklevel=2)

    def _describe_chance_accuracy(self, image_count: int) -> str | None:
        """Return a message if the accuracy on the first `image_count` images is near chance."""
        correct_count = int(self.get_correct_mask(image_count).sum())
        chance_accuracy = 1 / self.model.classes
        margin = max(0.02, 3 * sqrt(chance_accuracy * (1 - chance_accuracy) / image_count))
        upper_bound = compute_rate_interval(correct_count, image_count)["asr_high"]
        is_conclusive = image_count >= LARGE_SAMPLE_SIZE or upper_bound < LOW_ACCURACY_PERCENT
        if correct_count / image_count > chance_accuracy + margin or not is_conclusive:
            return None
        return (
            f"The model's accuracy on {image_count} clean images is "
            f"{correct_count / image_count:.1%}, where "
            f"guessing gets {chance_accuracy:.1%}. {self._diagnose_errors(image_count)}"
        )

    def _diagnose_errors(self, image_count: int) -> str:
        """Name the likely causes of a low accuracy, from the predictions already computed."""
        predictions = self._logits[:image_count].argmax(1)
        labels = self.images.labels[: len(predictions)]
        diagnosis = ""
        if len(labels.unique()) > 1:
            if len(predictions.unique()) == 1:
                diagnosis = f"Every prediction is class {int(predictions[0])}. "
            elif (predictions == labels - 1).double().mean() > 0.5:
                offset_hint = self.images.format_offset_hint(-1)
                diagnosis = f"Most predictions equal the label minus 1: {offset_hint}. "
            elif (predictions == labels + 1).double().mean() > 0.5:
                diagnosis = (
                    "Most predictions equal the label plus 1, as with a background class: "
                    f"{self.images.format_offset_hint(1)}. "
                )
        return (
            f"{diagnosis}Check the class order, the normalization and the weights. Likely causes: "
            "labels that start at 1 instead of 0; a missing or wrong mean and std, or ones in "
            "0-255 units, since the pixels are in [0,1]; a wrong image size; a model that takes "
            "BGR (model.bgr=true)."
        )


@contextmanager
def open_evaluation_context(
    network: Network,
    images: ImageSet,
    outputs: Outputs | None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
) -> Iterator[EvaluationContext]:
    """Put the caller's `network` in eval mode, and restore its state on exit."""
    target_device = None if device is None else choose_device(device)
    if target_device and target_device != get_device_and_dtype(network, target_device)[0]:
        network = prepare_for_inference(copy_model(network), target_device)
    with eval_mode(network):
        yield EvaluationContext(network, images, outputs, batch_size, fast, target_device)
