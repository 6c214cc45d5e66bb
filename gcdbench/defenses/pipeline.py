"""The single path from images to served scores: gates, model, score stages and validation."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self, cast

import numpy as np
import torch
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.defenses.base import Defense, LogitDefense
from gcdbench.defenses.placement import move_to_device
from gcdbench.defenses.stateful.history import QueryHistory, apply_gates, hash_images
from gcdbench.errors import InputError
from gcdbench.randomness import Streams
from gcdbench.runtime.autograd import allow_autograd, needs_gradients
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.outputs import compute_safe_log
from gcdbench.runtime.readback import require_condition


class DefensePipeline:
    """A defense applied to a classifier.

    The pipeline keeps no state between calls. It passes `rng` to the defense, and otherwise only
    indexes it. A defense that does not declare `random` never gets it, so it may then be None.

    Args:
        defense: A fitted defense.
        model: The classifier to defend.

    Attributes:
        gates: The defense's gates, in order; empty for a stateless defense.
        is_random: Whether two samples of one image's scores can differ.
        uses_only_logits: Whether the scores are a function of the logits and `rng` alone.
        can_share_pass: Whether every query needs just one pass for its logits, which can therefore
            be computed in a batch with other defenses' queries.
    """

    def __init__(self, defense: Defense, model: Classifier) -> None:
        self.defense, self.model, self.gates = defense, model, defense.gates
        self.is_random = defense.random or model.random
        self._first_stage, *self._later_stages = (
            move_to_device(stage, model.device) for stage in defense.score_stages
        )
        self.uses_only_logits = self._first_stage.uses_only_logits
        self.can_share_pass = self.uses_only_logits and not (model.random or self.gates)

    def prepare(self, images: Tensor) -> Tensor:
        """Return what all samples of the scores of `images` share: their logits, or the images."""
        return self.model(images) if self.uses_only_logits and not self.model.random else images

    def sample_scores(self, prepared_inputs: Tensor, rng: Streams | None = None) -> Tensor:
        """Draw one sample of the served scores, without the gates.

        Args:
            prepared_inputs: The result of `prepare`, or logits [N,K] if `uses_only_logits`. It is
                not modified.
            rng: One stream for each row.

        Returns:
            float64 probabilities [N,K] on the model's device. The row of a query that the model
            itself rejected, as an endpoint can, is NaN.

        Raises:
            InputError: If the scores are not a distribution, or the defense draws from `rng`
                without declaring `random`.
        """
        stage = self._first_stage
        recorder = (
            _RejectionRecorder(self.model, len(prepared_inputs)) if self.model.can_reject else None
        )
        if prepared_inputs.ndim == 2:
            logits = recorder.record_rejections(prepared_inputs) if recorder else prepared_inputs
            scores = _transform_logits(stage, logits, rng)
        else:
            model = cast(Classifier, recorder or self.model)
            scores = _run_stage(stage, partial(stage.serve, model), prepared_inputs, rng)
        for stage in self._later_stages:
            scores = _transform_logits(stage, compute_safe_log(scores), rng)
        return (
            scores.masked_fill(recorder.rejected_mask[:, None], torch.nan) if recorder else scores
        )

    def query(
        self, images: Tensor, rng: Streams | None, histories: Sequence[QueryHistory] = ()
    ) -> Tensor:
        """Answer queries as a deployed defense does: apply the gates, then sample the scores.

        Args:
            images: [N,C,H,W] in [0,1], on the model's device.
            rng: One stream for each image. Rejected and repeated queries draw nothing.
            histories: One history for each image; images may share one, and are then processed
                in row order. A stateless defense ignores it.

        Returns:
            float64 probabilities [N,K]. The row of a rejected query is NaN.
        """
        if not self.gates:
            return self.sample_scores(self.prepare(images), rng)
        model = self.model if self.model.random else cast(Classifier, _LogitCache(self.model))
        pipeline = DefensePipeline(self.defense, model)

        def compute_scores(rows: Indices) -> Tensor:
            accepted_rng = rng and rng[rows]
            return pipeline.sample_scores(pipeline.prepare(images[rows]), accepted_rng)

        return pipeline.apply_gates(images, histories, compute_scores)

    def apply_gates(
        self,
        images: Tensor,
        histories: Sequence[QueryHistory],
        compute_scores: Callable[[Indices], Tensor],
    ) -> Tensor:
        """Like `query`, but `compute_scores(rows)` supplies the scores of the accepted rows."""
        if not self.gates:
            return compute_scores(np.arange(len(images)))
        return apply_gates(self.gates, self.model, images, histories, compute_scores)

    def create_history(self) -> QueryHistory:
        """Return an empty query history for one client."""
        return QueryHistory(self.gates)


def serve_unchecked(defense: Defense, model: Classifier, images: Tensor) -> Tensor:
    """Return a deterministic defense's float64 scores [N,K], without gates or validation."""
    defense = move_to_device(defense, model.device)
    with allow_autograd(type(defense).__name__):
        return defense.serve(model, images.clone(), _guard_rng(defense, None)).detach().double()


def _transform_logits(stage: Defense, logits: Tensor, rng: Streams | None) -> Tensor:
    assert isinstance(stage, LogitDefense)
    return _run_stage(stage, stage.reshape, logits, rng)


def _run_stage(
    stage: Defense, method: Callable[[Tensor, Streams], Tensor], inputs: Tensor, rng: Streams | None
) -> Tensor:
    """Call the stage's `method` on a copy of `inputs`, and validate its scores."""
    with allow_autograd(type(stage).__name__):
        scores = method(inputs.clone(), _guard_rng(stage, rng)).detach().double()
    require_condition(
        (scores.min() >= 0) & ((scores.sum(1) - 1).abs().max() < 1e-2),
        f"{type(stage).__name__} served scores that are NaN, negative or do not sum to 1.",
    )
    return scores


def _guard_rng(stage: Defense, rng: Streams | None) -> Streams:
    return rng if rng and stage.random else cast(Streams, _ForbiddenStreams(stage))


class _ForbiddenStreams:
    """Raises on any draw. With undeclared noise, an unconfirmed sample would count as a success."""

    def __init__(self, stage: Defense) -> None:
        self._stage = stage

    def __getitem__(self, rows: object) -> Self:
        return self

    def _reject_draw(self, *shape: int) -> NoReturn:
        class_name = type(self._stage).__name__
        raise InputError(f"{class_name} draws from rng, so it must declare `random = True`.")

    uniform = normal = signs = integers = _reject_draw


class _ClassifierProxy:
    def __init__(self, model: Classifier) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _RejectionRecorder(_ClassifierProxy):
    """Records which rows of one batch the model rejected while a defense called it."""

    def __init__(self, model: Classifier, row_count: int) -> None:
        super().__init__(model)
        self.rejected_mask = torch.zeros(row_count, dtype=torch.bool, device=model.device)

    def record_rejections(self, logits: Tensor) -> Tensor:
        rejected_mask = self._model.find_rejected(logits)
        # With another row count, a rejection cannot be attributed to one row.
        self.rejected_mask = self.rejected_mask | (
            rejected_mask if len(rejected_mask) == len(self.rejected_mask) else rejected_mask.any()
        )
        return logits

    def __call__(self, images: Tensor) -> Tensor:
        return self.record_rejections(self._model(images))


class _LogitCache(_ClassifierProxy):
    """Reuses the logits of a gate's feature pass within one batch."""

    def __init__(self, model: Classifier) -> None:
        super().__init__(model)
        self._logits_by_hash: dict[int, Tensor] = {}

    def read_layer(self, images: Tensor, layer: str) -> tuple[Tensor, Tensor]:
        return self._store_logits(images, *self._model.read_layer(images, layer))

    def pool_layers(
        self, images: Tensor, functions: Mapping[str, Callable[[Tensor], Tensor]]
    ) -> tuple[Tensor, Tensor]:
        return self._store_logits(images, *self._model.pool_layers(images, functions))

    def _store_logits(
        self, images: Tensor, logits: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = logits.detach().clone()  # the caller may modify them
        self._logits_by_hash.update(zip(hash_images(images), rows, strict=True))
        return logits, features

    def __call__(self, images: Tensor) -> Tensor:
        can_reuse = self._logits_by_hash and not needs_gradients(images)
        hashes = hash_images(images) if can_reuse else []
        if hashes and self._logits_by_hash.keys() >= set(hashes):
            return torch.stack([self._logits_by_hash[image_hash] for image_hash in hashes])
        return self._model(images)
