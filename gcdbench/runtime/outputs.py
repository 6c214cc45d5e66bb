"""Converts a model's output to logits."""

import math
import re
import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from gcdbench.errors import InputError
from gcdbench.runtime.devices import get_scores_device
from gcdbench.runtime.output_selection import ALL_SCORES_HINT, convert_to_tensor, flatten_outputs
from gcdbench.runtime.readback import require_condition

Outputs = str
"""`logits`, `probabilities` or `class_of_K`, and optionally `:NAME` to select one output."""

MAX_CLASSES = 100_000
LOG_ZERO = math.log(sys.float_info.min)
MIN_SIGMOID_WIDTH = 10  # this many logits are unlikely to all lie in [0,1]


def compute_safe_log(scores: Tensor) -> Tensor:
    """Return a finite logarithm also for the exact zeros that some models and defenses serve."""
    return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


def replace_negative_infinity(logits: Tensor) -> Tensor:
    """Give a class that is masked with −∞ a finite logit whose probability rounds to 0."""
    return logits.where(logits != -torch.inf, logits.amax(1, keepdim=True) + LOG_ZERO)


def validate_logits(logits: Tensor) -> Tensor:
    """Return `logits` without −∞, and require them to be finite."""
    if logits.is_cpu and logits.sum().isfinite():
        return logits
    return validate_finite(replace_negative_infinity(logits))


def validate_finite(tensor: Tensor) -> Tensor:
    message = "The model gave NaN or infinite scores or gradients; check its weights."
    require_condition(tensor.sum().isfinite(), message)
    return tensor


def are_scores_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare with a `tolerance` relative to the largest magnitude among the unmasked classes."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    scale = float(expected.where(expected > expected.max() + LOG_ZERO, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(
        actual, expected, rtol=tolerance, atol=tolerance * scale
    )


@dataclass(frozen=True)
class OutputSpec:
    """The format of a model's output. `infer` completes what the user has not declared.

    Attributes:
        kind: `logits`, `probabilities` or `class`.
        name: The selected output's key in `flatten_outputs`.
        width: The number of values per image in that output.
        class_count: The number of logits, K.
        has_other_class: Whether the last class represents all indices above the largest label.
        can_reject: Whether a row of NaN represents a query that the model rejected.
    """

    kind: str | None = None
    name: str | None = None
    width: int = 0
    class_count: int = 0
    has_other_class: bool = False
    can_reject: bool = False

    @classmethod
    def parse(cls, outputs: Outputs | None) -> Self:
        if outputs is None:
            return cls()
        match = re.fullmatch(r"(logits|probabilities|class_of_(\d+))(?::(.+))?", str(outputs))
        if not match or not 2 <= int(match[2] or 2) <= MAX_CLASSES:
            raise InputError(
                f"outputs={outputs!r}: it must be 'logits', 'probabilities', or for a class index "
                f"'class_of_K' with K from 2 to {MAX_CLASSES}, as in 'class_of_10'. To select one "
                "of several outputs, append its position or key, as in 'logits:1'."
            )
        return cls(match[1].partition("_")[0], match[3], class_count=int(match[2] or 0))

    def infer(self, scores: Tensor, class_count: int | None, min_class_count: int) -> Self:
        """Return the complete specification.

        Args:
            scores: The first output [N,width].
            class_count: The dataset's number of classes, if it declares one.
            min_class_count: The largest label plus 1, or 0 without labels.
        """
        width = scores.shape[1]
        kind = self.kind or _infer_kind(scores)
        if kind == "probabilities" and not _could_be_probabilities(scores.double()):
            raise InputError(
                "outputs=probabilities is declared, but the model's are not: they must lie in "
                f"[0,1] and sum to at most 1; got a minimum of {float(scores.min()):.3g} and a sum "
                f"of {float(scores.sum(1).max()):.3g}. If they are logits, declare outputs=logits."
            )
        if kind != "class":
            return replace(self, kind=kind, width=width, class_count=max(2, width))
        known_class_count = self.class_count or class_count
        if width != 1 or not (known_class_count or min_class_count):
            raise InputError(
                f"A model without scores must return one class index per image (got {width}), and "
                "be declared with its number of classes, as in outputs='class_of_10'."
            )
        return replace(
            self,
            kind=kind,
            width=1,
            class_count=known_class_count or min_class_count + 1,
            has_other_class=not known_class_count,
        )

    def extract_scores(self, output: Any) -> Tensor:
        """Return the selected output, with its batch dimension and without others of size 1."""
        outputs: dict[Any, Any] = flatten_outputs(output)
        if self.name not in outputs:
            raise InputError(f"The model has no output {self.name!r}; it has {list(outputs)}.")
        if (scores := convert_to_tensor(outputs[self.name])) is None:
            raise InputError(
                f"The model must return numbers, but gave {outputs[self.name]!s:.80}. "
                f"{ALL_SCORES_HINT}, or one class index per image."
            )
        if scores.device != (device := get_scores_device(scores.device)):
            scores = scores.to(device)
        if self.can_reject:
            scores = scores.nan_to_num()
        if scores.ndim > 2 and math.prod(scores.shape[1:]) == max(scores.shape[1:]):
            return scores.flatten(1)
        return scores.reshape(-1, self.width) if scores.ndim < 2 and self.width else scores

    def convert_to_logits(self, scores: Tensor) -> Tensor:
        if self.kind == "class":
            return self._encode_class_indices(scores)
        if self.kind == "logits":
            return torch.cat([torch.zeros_like(scores), scores], 1) if self.width == 1 else scores
        if scores.requires_grad:  # the derivative of log overflows at a subnormal number
            scores = scores.where(scores >= torch.finfo(scores.dtype).tiny, scores.detach())
        p = scores.double()
        return compute_safe_log(torch.cat([1 - p, p], 1) if self.width == 1 else p)

    def _encode_class_indices(self, indices: Tensor) -> Tensor:
        """Return the logarithm of the one-hot encoding of `indices` [N,1]."""
        max_index = self.class_count - 1
        indices = indices.double().clamp_max(max_index if self.has_other_class else torch.inf)
        one_hot_mask = indices == torch.arange(self.class_count, device=indices.device)
        if not one_hot_mask.any(1).all():
            invalid_index = float(indices[~one_hot_mask.any(1)][0])
            raise InputError(
                f"The model gave class {invalid_index:g}, not one of 0 to {max_index}."
            )
        return (~one_hot_mask).double() * LOG_ZERO


def reshape_to_rows(scores: Tensor, image_count: int) -> Tensor:
    """Return `scores` as [N,width], or raise `InputError`."""
    if scores.ndim < 2 and (image_count == 1 or scores.numel() == image_count):
        scores = scores.reshape(image_count, -1)
    if scores.ndim != 2 or len(scores) != image_count or not 0 < scores.shape[1] <= MAX_CLASSES:
        raise InputError(
            f"The model must return [N,K] scores with K at most {MAX_CLASSES:,}; for {image_count} "
            f"images it gave {list(scores.shape)}. If it takes one image per call, give "
            "batch_size=1."
        )
    return scores


def _could_be_probabilities(scores: Tensor) -> bool:
    return bool(validate_finite(scores.clamp_min(-1)).min() >= 0 and scores.sum(1).max() < 1.05)


def _infer_kind(scores: Tensor) -> str:
    """Return `class` or `logits`, or raise `InputError` if the output needs a declaration."""
    is_integer, width, scores = not scores.is_floating_point(), scores.shape[1], scores.double()
    if width == 1 and is_integer:
        return "class"
    if width == 1:
        raise InputError(
            "The model returns one number per image. Declare its meaning: outputs='logits' for a "
            "single logit, 'probabilities' for a sigmoid, or like 'class_of_10' for a class index."
        )
    row_sums, logits_hint = (
        scores.sum(1),
        "or declare outputs='logits' if they are logits after all.",
    )
    is_constant = len(scores) > 1 and bool((scores == scores[0]).all())
    is_top_k = width > 2 and not is_constant and scores.min() == 0 < row_sums.min()
    if _could_be_probabilities(scores) and (row_sums.min() > 0.95 or is_top_k):
        raise InputError(
            "The model returns probabilities, of all classes or of the top ones, not logits. "
            f"Declare it with outputs='probabilities' (model.outputs=probabilities), {logits_hint}"
        )
    if scores.min() >= 0 and (row_sums - 100).abs().max() < 1:
        description = "percentages"
    elif is_integer:
        description = "integers"
    elif width >= MIN_SIGMOID_WIDTH and 0 <= scores.min() < scores.max() <= 1:
        description = "only values in [0,1]"
    else:
        return "logits"
    raise InputError(
        f"The model returns {description}, not logits. Make it return logits, or probabilities "
        f"that sum to 1 (with outputs='probabilities'), {logits_hint}"
    )
