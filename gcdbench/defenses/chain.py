"""The composition of defenses."""

from typing import Any, Literal, Self

from pydantic import model_validator
from torch import Tensor

from gcdbench.data.images import ImageSet
from gcdbench.defenses.base import Defense, Gate, LogitDefense, NoDefense
from gcdbench.defenses.placement import move_to_device
from gcdbench.randomness import Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.outputs import compute_safe_log


class Chain(Defense):
    """Two defenses as one. A query must pass the gates of both. Longer chains are nested.

    Args:
        first: The defense that is applied first.
        then: A defense that gets the log-scores of `first` as its logits.

    Raises:
        InputError: If a defense that runs the model follows one that changes the scores.
    """

    first: Defense
    then: Defense

    @classmethod
    def of(cls, first: Defense, *rest: Defense) -> Defense:
        """Chain any number of defenses.

        Args:
            first: The defense that is applied first.
            *rest: The others, in order.

        Returns:
            The nested chain, or `first` if there are no others.
        """
        return cls(first=first, then=cls.of(*rest)) if rest else first

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        for stage in self._get_stages()[1:]:
            if not stage.uses_only_logits:
                raise ValueError(
                    f"{type(stage).__name__} runs the model itself, so only gates, such as "
                    "Blacklight, can precede it"
                )
        return self

    @property
    def gates(self) -> tuple[Gate, ...]:
        return self.first.gates + self.then.gates

    @property
    def score_stages(self) -> tuple[Defense, ...]:
        return self._get_stages() if type(self).serve is Chain.serve else (self,)

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.first.random or self.then.random

    @property
    def preserves_label(self) -> bool:  # type: ignore[override]
        return self.first.preserves_label and self.then.preserves_label

    @property
    def default_loss(self) -> Literal["log_margin", "prob_margin"]:  # type: ignore[override]
        return self._get_stages()[0].default_loss

    @property
    def is_builtin(self) -> bool:
        return super().is_builtin and self.first.is_builtin and self.then.is_builtin

    @property
    def needs_fit(self) -> bool:
        return self.first.needs_fit or self.then.needs_fit

    def learn(self, model: Classifier, held_out: ImageSet) -> dict[str, Any]:
        """Fit the unfitted parts, or all parts if the chain is already fitted."""
        parts = [(name, part) for name, part in self if part.needs_fit] or list(self)
        return {name: part.fit_classifier(model, held_out) for name, part in parts}

    def check(self, model: Classifier) -> None:
        self.first.check(model)
        self.then.check(model)

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        first_stage, *later_stages = (
            move_to_device(stage, model.device) for stage in self._get_stages()
        )
        scores = first_stage.serve(model, images, rng)
        for stage in later_stages:
            assert isinstance(stage, LogitDefense)
            scores = stage.reshape(compute_safe_log(scores.double()), rng)
        return scores

    def _get_stages(self) -> tuple[Defense, ...]:
        stages = self.first.score_stages + self.then.score_stages
        return tuple(filter(_changes_scores, stages)) or (NoDefense(),)


def _changes_scores(stage: Defense) -> bool:
    inherits_identity = getattr(type(stage), "reshape", None) is NoDefense.reshape
    return not (stage.uses_only_logits and inherits_identity)
