"""A block of slots: one attack on images that started together, and so are at the same step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.attacks.losses import Answer
from gcdbench.data.images import Indices
from gcdbench.engine.journal import Journal
from gcdbench.engine.quantization import quantize_points
from gcdbench.engine.trial import Surrogates, Trial
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier


@dataclass(eq=False)
class AttackRequest:
    """A trial, and the dataset indices of the images to attack."""

    trial: Trial
    image_indices: Indices
    surrogates: Surrogates = ()
    journal: Journal | None = None


class SlotBlock:
    """Drives an attack one query at a time. It reads nothing from the device.

    A slot is one attack on one image. An attack with `repeats` above 1 keeps its points for that
    many queries, and is then told the mean response.

    Args:
        request: The attack and its trial.
        model: The classifier, for its device and class count.
        image_indices: [N] dataset indices.
        slots: [N] ascending indices into the run's counters.
        clean_images: [N,C,H,W] on the model's device.
        goals: [N] labels, or the targets of a targeted run, on the model's device.
    """

    def __init__(
        self,
        request: AttackRequest,
        model: Classifier,
        image_indices: Indices,
        slots: Indices,
        clean_images: Tensor,
        goals: Tensor,
    ) -> None:
        self.request, self.trial, self.attack = request, request.trial, request.trial.attack
        self.image_indices, self.slots = image_indices, slots
        self.clean, self.goals = clean_images, goals
        self.class_count, self.loss = model.classes, self.trial.loss
        self.threat = self.attack.threat
        self.budget, self.query_count = self.attack.get_query_budget(self.trial.queries), 0
        self.attack_rng, self.defense_rng, self.judging_rng = (
            Streams.from_seed(self.trial.seed, role, image_indices, model.device)
            for role in (StreamId.ATTACK, StreamId.DEFENSE, StreamId.JUDGING)
        )
        self.points = clean_images
        self.repeat_responses: list[Tensor] = []
        # The oracle's work that later queries of this block reuse.
        self.repeated_batch: Any = None
        self.prepared_clean_inputs: Tensor | None = None
        self.current_point_cache: tuple[Tensor, Tensor] | None = None
        context = self.trial.build_attack_context(model, request.surrogates)
        # The attack gets copies, so that it cannot move the center of the ε-ball.
        self.state = self.attack.create_state(
            clean_images.clone(), goals.clone(), self.attack_rng, context
        )

    def ask(self) -> None:
        """Set `points` to those of the next query."""
        self.query_count += 1
        if self.repeat_responses:
            return
        self.state.set_rng(self.attack_rng.fold_in(self.state.t))
        self.points = self._convert_points(self.attack.ask(self.state), "ask")

    def get_current_points(self) -> Tensor | None:
        """Return a copy of the points that the attack holds, in the form of a query."""
        points = self.attack.get_current_point(self.state)
        return None if points is None else self._convert_points(points.clone(), "get_current_point")

    def _convert_points(self, points: Tensor, method_name: str) -> Tensor:
        points = points.float()
        if points.shape != self.clean.shape:
            raise InputError(
                f"{type(self.attack).__name__}.{method_name}() returned shape "
                f"{tuple(points.shape)}; expected {tuple(self.clean.shape)}."
            )
        if self.trial.bits:
            points = quantize_points(points, self.clean, self.threat, self.trial.bits)
        return points

    def encode_response(self, scores: Tensor, clean_scores: Tensor | None) -> Tensor:
        """Return [N, width]: all that the attack may learn from `scores`. A label is one column."""
        if self.attack.labels_only:
            return scores.argmax(1, keepdim=True) + 0 * scores[:, :1]  # a rejection stays NaN
        return scores if clean_scores is None else torch.cat([scores, clean_scores], 1)

    def decode_response(self, response: Tensor) -> Tensor:
        """Return the scores of an encoded response, followed by any clean scores."""
        if self.attack.labels_only:
            class_indices = torch.arange(self.class_count, device=response.device)
            return (response == class_indices) + 0 * response
        return response.clone()  # the attack may modify it

    def tell(self, response: Tensor) -> None:
        """Pass an encoded response to the attack, once all repeats of its points are answered."""
        self.repeat_responses.append(response)
        if len(self.repeat_responses) < self.attack.repeats:
            return
        if self.attack.repeats > 1:
            repeated_scores = torch.stack(list(map(self.decode_response, self.repeat_responses)))
            # Relative to the largest, so that the mean of equal answers is exactly that answer.
            max_scores = repeated_scores.nan_to_num().amax(0)
            response = self.encode_response(
                max_scores + (repeated_scores - max_scores).nanmean(0), None
            )
        decoded_response = self.decode_response(response)
        self.repeat_responses = []
        scores = decoded_response[:, : self.class_count]
        clean_scores = (
            decoded_response[:, self.class_count :]
            if decoded_response.shape != scores.shape
            else None
        )
        answer = Answer(
            scores, self.goals, self.trial.targeted, self.loss, clean_scores, self.points
        )
        self.attack.tell(self.state, answer)
        self.state.t += 1

    def compact(self, is_active: np.ndarray) -> None:
        """Drop the slots where the mask `is_active` is false."""
        rows = np.flatnonzero(is_active)
        self.image_indices, self.slots = self.image_indices[rows], self.slots[rows]
        if not len(rows):
            return
        index = torch.as_tensor(rows, device=self.clean.device)
        self.clean, self.goals = self.clean.index_select(0, index), self.goals[index]
        self.attack_rng, self.defense_rng = self.attack_rng[index], self.defense_rng[index]
        self.judging_rng = self.judging_rng[index]
        if self.current_point_cache:
            self.current_point_cache = (
                self.current_point_cache[0][index],
                self.current_point_cache[1][index],
            )
        if self.repeat_responses:
            self.points = self.points[index]
            self.repeat_responses = [response[index] for response in self.repeat_responses]
        if self.prepared_clean_inputs is not None:
            self.prepared_clean_inputs = self.prepared_clean_inputs[index]
        self.state.select_rows(rows)
