"""The queries that all images of a `Distill` run share: sent once, and counted for each image."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench.attacks import Distill
from gcdbench.attacks.transfer.student import train_student
from gcdbench.data.images import Indices, Subset
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.defenses.stateful.history import QueryHistory
from gcdbench.engine.early_stopping import EarlyStopping
from gcdbench.engine.scheduler import ImageResult, Scheduler
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.slot_table import SlotTable
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import EvaluationContext
from gcdbench.storage.rows import Row

MIN_ANSWER_COUNT = 2  # batch normalization needs two images


def run_pool_attack(
    context: EvaluationContext,
    request: AttackRequest,
    indices: Indices,
    targets: Tensor | None,
    early_stopping: EarlyStopping | None,
) -> Iterator[list[ImageResult]]:
    """Query the pool, then attack each image with one query that is optimized on the student.

    It runs after the other attacks, so that no pool is queried if they were faster on every image.
    """
    trial, labels, class_count = request.trial, context.images.labels, context.model.classes
    if early_stopping:
        table = SlotTable({request: indices}, labels, class_count, targets)
        query_limits = early_stopping.get_query_limits(trial.attack, indices)
        table.last_queries = table.last_queries.clip(max=query_limits)
        is_stopped = table.last_queries < table.budgets
        rows = (table.build_row(slot, None) for slot in np.flatnonzero(is_stopped).tolist())
        yield [ImageResult(request, row._replace(outside=None, refused=None)) for row in rows]
        indices = indices[~is_stopped]
    if not len(indices):
        return
    pool_queries = PoolQueries(request, context.model, int(indices[-1]))
    final_trial = trial.model_copy(update={"queries": 1})
    final_request = AttackRequest(final_trial, indices, (pool_queries.train_student(),))
    table = SlotTable({final_request: indices}, labels, class_count, targets)
    scheduler = Scheduler(context, table, None)
    scheduler.oracles[final_request].histories.default_factory = pool_queries.copy_history
    while scheduler.is_pending.any():
        yield [
            result._replace(request=request, row=pool_queries.add_to_row(result.row))
            for result in scheduler.run_window()
        ]


class PoolQueries:
    """Sends a request's pool through the defense, as one client.

    Args:
        request: A request whose attack has a pool.
        model: The undefended model.
        journal_image: The image that finishes last. The journal holds the responses as its steps,
            and so keeps them until the run is complete.
    """

    def __init__(self, request: AttackRequest, model: Classifier, journal_image: int) -> None:
        self.trial, attack = request.trial, request.trial.attack
        assert isinstance(attack, Distill) and attack.pool
        self.pool, self.epoch_count = attack.pool, attack.epochs
        self.journal, self.journal_images = request.journal, np.array([journal_image])
        self.pipeline = DefensePipeline(self.trial.defense, model)
        self.history = self.pipeline.create_history()
        steps, batch_size = np.arange(len(self.pool.images)), model.micro_batch_size
        model.hint_workload(len(steps))
        batches = np.split(steps, range(batch_size, len(steps), batch_size))
        self.scores = torch.cat([self._query_batch(batch) for batch in batches])
        self.is_answered = ~self.scores[:, 0].isnan().cpu().numpy()

    def train_student(self) -> nn.Module:
        """Distill the public model. Without answers, its logits are constant."""
        rows = np.flatnonzero(self.is_answered)
        if len(rows) < MIN_ANSWER_COUNT:
            rows = np.arange(MIN_ANSWER_COUNT)
        images, scores = Subset(self.pool.images, rows), self.scores[rows.tolist()].nan_to_num(1)
        return train_student(
            self.pool.public_model, images, scores, self.epoch_count, self.trial.seed
        )

    def copy_history(self) -> QueryHistory:
        """Return the client's history after the pool, without responses: no query repeats one."""
        history = self.pipeline.create_history()
        history.buffers = deepcopy(self.history.buffers)
        return history

    def add_to_row(self, row: Row) -> Row:
        """Count the pool in the row of the query that followed it."""
        count, rejected_count = len(self.scores), int((~self.is_answered).sum())
        return row._replace(
            queries=row.queries + count,
            first_queries=row.first_queries and row.first_queries + count,
            outside=(row.outside or 0) + count,
            refused=(row.refused or 0) + rejected_count,
        )

    @torch.inference_mode()
    def _query_batch(self, steps: Indices) -> Tensor:
        device, histories = self.pipeline.model.device, [self.history] * len(steps)
        images = self.pool.images.load(steps).to(device)
        if self.trial.bits:
            max_level = 2**self.trial.bits - 1
            images = (images * max_level).round() / max_level
        if (responses := self._read_journal(steps)) is not None:
            scores = torch.as_tensor(responses, device=device)
            self.pipeline.apply_gates(images, histories, scores.__getitem__)
            return scores
        rng = Streams.from_seed(self.trial.seed, StreamId.POOL, steps, device)
        scores = self.pipeline.query(images, rng, histories)
        if self.journal:
            counters = np.zeros((len(steps), 1), np.uint64)
            journal_images = self.journal_images.repeat(len(steps))
            self.journal.write(journal_images, steps, steps, counters, scores.cpu().numpy())
        return scores

    def _read_journal(self, steps: Indices) -> np.ndarray | None:
        """The journal's name covers the pool, so a step's number serves as its checksum."""
        journal, images, responses = self.journal, self.journal_images, []
        for step in steps.tolist():
            if not (journal and journal.get_cached_mask(images, step, np.array([step]))[0]):
                return None
            responses.append(journal.read(images, step)[1])
        return np.concatenate(responses)
