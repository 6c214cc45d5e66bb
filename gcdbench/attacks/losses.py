"""The response to a query, and the losses computed from it. Attacks maximize every loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from gcdbench.runtime.outputs import compute_safe_log

LossName = Literal["log_margin", "prob_margin", "reverse", "tail", "scale_free", "cross_entropy"]
MIN_TAIL_CLASSES = 5
REFUSED_LOSS = -1000.0  # below any served loss; finite so that sums of losses stay finite


def compute_adversarial_mask(predictions: Any, labels_or_targets: Any, targeted: bool) -> Any:
    """Return which predictions equal the target (if `targeted`) or differ from the true label."""
    return predictions == labels_or_targets if targeted else predictions != labels_or_targets


@dataclass(frozen=True)
class Answer:
    """The oracle's response to one query per image.

    Args:
        scores: [N,K] served probabilities in float64. The row of a rejected query is NaN.
        labels_or_targets: [N] true labels, or target classes in a targeted run.
        targeted: Whether the run is targeted.
        loss: The name of the loss that `L` computes.
        clean_scores: [N,K] fresh scores of the clean images, if the attack declares
            `needs_clean_scores`.
        points: [N,C,H,W] the queries as they were sent, after any rounding to `bits`.
    """

    scores: Tensor
    labels_or_targets: Tensor
    targeted: bool = False
    loss: LossName = "log_margin"
    clean_scores: Tensor | None = None
    points: Tensor | None = None

    @property
    def L(self) -> Tensor:
        """[N] the loss to maximize. It is `REFUSED_LOSS` for a rejected query."""
        return LOSSES[self.loss](self).masked_fill(self.refused, REFUSED_LOSS)

    @property
    def refused(self) -> Tensor:
        """[N] whether the defense rejected the query."""
        return self.scores[:, 0].isnan()

    @property
    def fooled(self) -> Tensor:
        """[N] whether the served label is adversarial. False for a rejected query."""
        return (
            compute_adversarial_mask(self.scores.argmax(1), self.labels_or_targets, self.targeted)
            & ~self.refused
        )

    def __getitem__(self, rows: slice) -> "Answer":
        clean_scores = None if self.clean_scores is None else self.clean_scores[rows]
        return replace(
            self,
            scores=self.scores[rows],
            labels_or_targets=self.labels_or_targets[rows],
            clean_scores=clean_scores,
            points=None if self.points is None else self.points[rows],
        )

    def compute_margin(self, values: Tensor) -> Tensor:
        """Compute the margin, which is positive where the top class is adversarial.

        Args:
            values: [N,K] scores, or an increasing function of them.

        Returns:
            [N] the best other class's value minus the true class's. In a targeted run, the target's
            value minus the best other class's.
        """
        class_index = self.labels_or_targets[:, None]
        margin = (
            values.scatter(1, class_index, -torch.inf).amax(1) - values.gather(1, class_index)[:, 0]
        )
        return -margin if self.targeted else margin


def compute_log_margin(answer: Answer) -> Tensor:
    """Return the [N] margin of the log-probabilities."""
    return answer.compute_margin(compute_safe_log(answer.scores))


def compute_prob_margin(answer: Answer) -> Tensor:
    """Return the [N] margin of the probabilities."""
    return answer.compute_margin(answer.scores)


def compute_reverse_loss(answer: Answer) -> Tensor:
    """Return the [N] negated probability margin, for defenses that reverse the margin's slope."""
    return -compute_prob_margin(answer)


def compute_tail_loss(answer: Answer) -> Tensor:
    """Return the [N] mean log-probability of all but the two top and two bottom classes.

    GCD rewrites only those four classes.
    """
    return compute_safe_log(answer.scores).sort(1).values[:, 2:-2].mean(1)


def compute_scale_free_loss(answer: Answer) -> Tensor:
    """Return the [N] log margin divided by the standard deviation of the log-probabilities.

    The result is invariant to a positive scale factor on the logits.
    """
    log_scores = compute_safe_log(answer.scores)
    return answer.compute_margin(log_scores) / log_scores.std(1).clamp_min(1e-300)


def compute_cross_entropy_loss(answer: Answer) -> Tensor:
    """Return the [N] cross-entropy of the true class, or the negated one of the target class."""
    log_scores = compute_safe_log(answer.scores).gather(1, answer.labels_or_targets[:, None])[:, 0]
    return log_scores if answer.targeted else -log_scores


LOSSES: dict[str, Callable[[Answer], Tensor]] = {
    "log_margin": compute_log_margin,
    "prob_margin": compute_prob_margin,
    "reverse": compute_reverse_loss,
    "tail": compute_tail_loss,
    "scale_free": compute_scale_free_loss,
    "cross_entropy": compute_cross_entropy_loss,
}
