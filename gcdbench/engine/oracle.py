"""The oracle answers the queries of blocks of slots. Its step reads nothing from the device."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.defenses.stateful.history import QueryHistory
from gcdbench.engine.judging import Candidates, score_current_points
from gcdbench.engine.replay import BlockQuery
from gcdbench.engine.slot_block import SlotBlock
from gcdbench.engine.slot_table import SlotTable
from gcdbench.randomness import Streams
from gcdbench.runtime.devices import describe_device


class QueryBatch(NamedTuple):
    """The points that one step evaluated. The first axis of every field is the slot."""

    slots: Indices
    clean: Tensor
    points: Tensor
    inside: Tensor
    """Whether each point lies in the threat model."""
    prepared: Tensor
    """What all samples of a point's scores share; see `Oracle.prepare`."""


class SharedPass(NamedTuple):
    """One oracle's rows of a model pass that several oracles share."""

    points: Tensor
    logits: Tensor


class Step(NamedTuple):
    queries: list[BlockQuery]
    batch: QueryBatch
    scores: Tensor
    candidates: Candidates | None = None
    """What `protocol=paper` judges. None where the queries themselves are judged."""


class Oracle:
    """Serves one defense to blocks of slots.

    Args:
        pipeline: The defense and the model.
        table: The run's slots. The oracle counts the queries that it replays from a journal.
        exact: Whether the model runs without TF32.

    Attributes:
        histories: The query history of each slot, which is a client of its own.
        verifier: If the model is a float16 copy, the oracle whose scores decide a success.
    """

    def __init__(self, pipeline: DefensePipeline, table: SlotTable, exact: bool) -> None:
        self.pipeline, self.table, self.exact = pipeline, table, exact
        self.device_description = describe_device(pipeline.model.batcher.device, exact)
        self.histories = defaultdict[int, QueryHistory](pipeline.create_history)
        self.verifier: Oracle | None = None

    def answer_queries(
        self, all_queries: list[BlockQuery], shared_pass: SharedPass | None = None
    ) -> Step | None:
        """Tell each block its response. Return None if the journals held every response.

        Args:
            all_queries: One query for each block. One that repeats its points must be alone.
            shared_pass: The part of a shared pass that holds the queries' `rows`, if any.
        """
        step = None
        if queries := [query for query in all_queries if len(query.rows)]:
            batch = self._reuse_batch(queries[0]) or self._build_batch(queries, shared_pass)
            step = Step(queries, batch, self._compute_scores(queries, batch))
            row_counts = [len(query.rows) for query in queries]
            for query, scores in zip(queries, step.scores.split(row_counts), strict=True):
                query.response = query.block.encode_response(
                    scores, self._score_clean_images(query)
                )
        for query in all_queries:
            query.block.tell(
                self._replay_cached_rows(query) if len(query.cached_rows) else query.response
            )
            if query.number <= query.block.attack.independent_query_count:
                for slot in query.block.slots.tolist():
                    self.histories.pop(slot, None)
        return self._add_candidates(step) if step and self.table.protocol == "paper" else step

    def _add_candidates(self, step: Step) -> Step:
        row_counts = [len(query.rows) for query in step.queries]
        query_results = zip(
            step.queries,
            step.batch.prepared.split(row_counts),
            step.scores.split(row_counts),
            strict=True,
        )
        columns = zip(
            *(score_current_points(self, *query_result) for query_result in query_results),
            strict=True,
        )
        return step._replace(candidates=Candidates(*map(concatenate_tensors, columns)))

    def prepare(self, images: Tensor, logits: Tensor | None = None) -> Tensor:
        """Do the work that all samples of the images' scores share: without noise, all of it."""
        inputs = self.pipeline.prepare(images) if logits is None else logits
        return inputs if self.pipeline.is_random else self.pipeline.sample_scores(inputs)

    def sample_scores(self, prepared_inputs: Tensor, rng: Streams | None) -> Tensor:
        """Return [N,K] served scores for the result of `prepare`, without the gates."""
        return (
            self.pipeline.sample_scores(prepared_inputs, rng)
            if self.pipeline.is_random
            else prepared_inputs
        )

    def _build_batch(self, queries: list[BlockQuery], shared_pass: SharedPass | None) -> QueryBatch:
        points, logits = shared_pass or (_concatenate_points(queries), None)
        clean_images = concatenate_tensors([query.select(query.block.clean) for query in queries])
        inside_masks, stop = [], 0
        for threat, group in groupby(queries, lambda query: query.block.threat):
            start, stop = stop, stop + sum(len(query.rows) for query in group)
            inside_masks.append(threat.contains(clean_images[start:stop], points[start:stop]))
        # A point that a gate rejects must not reach the model.
        prepared_inputs = points if self.pipeline.gates else self.prepare(points, logits)
        slots = np.concatenate([query.slots for query in queries])
        batch = QueryBatch(
            slots, clean_images, points, concatenate_tensors(inside_masks), prepared_inputs
        )
        if queries[0].block.attack.repeats > 1:
            queries[0].block.repeated_batch = batch
        return batch

    def _reuse_batch(self, query: BlockQuery) -> QueryBatch | None:
        """Return the batch of the previous query, if this one repeats its points."""
        batch = query.block.repeated_batch
        if not (query.block.repeat_responses and batch and np.isin(query.slots, batch.slots).all()):
            query.block.repeated_batch = None
            return None
        if len(query.slots) < len(batch.slots):
            rows = np.searchsorted(batch.slots, query.slots)
            batch = query.block.repeated_batch = QueryBatch(*(column[rows] for column in batch))
        return batch

    def _compute_scores(self, queries: list[BlockQuery], batch: QueryBatch) -> Tensor:
        rng = self._get_defense_rng(queries) if self.pipeline.defense.random else None
        if not self.pipeline.gates:
            return self.sample_scores(batch.prepared, rng)
        return self.pipeline.query(
            batch.points, rng, [self.histories[slot] for slot in batch.slots]
        )

    def _get_defense_rng(self, queries: list[BlockQuery]) -> Streams:
        keys = [
            Streams(
                concatenate_tensors([query.select(query.block.defense_rng.keys) for query in group])
            )
            .fold_in(query_number)
            .keys
            for query_number, group in groupby(queries, lambda query: query.number)
        ]
        return Streams(concatenate_tensors(keys))

    def _score_clean_images(self, query: BlockQuery) -> Tensor | None:
        """Return the uncounted scores of the clean images, if the attack compares with them."""
        block = query.block
        if not block.attack.needs_clean_scores:
            return None
        if block.repeat_responses:
            return query.select(block.repeat_responses[0][:, block.class_count :])
        if block.prepared_clean_inputs is None:
            block.prepared_clean_inputs = self.prepare(block.clean)
        rng = block.defense_rng.fold_in(-1 - block.state.t)
        return self.sample_scores(query.select(block.prepared_clean_inputs), query.select(rng))

    def _replay_cached_rows(self, query: BlockQuery) -> Tensor:
        """Count the cached rows, and return the block's whole response."""
        block, rows = query.block, query.cached_rows
        records, cached_responses = query.read_cached_responses()
        block.current_point_cache = None
        self.table.add_queries(block.slots[rows], records)
        if self.pipeline.gates:
            scores = block.decode_response(cached_responses)[:, : block.class_count]
            histories = [self.histories[slot] for slot in block.slots[rows]]
            self.pipeline.apply_gates(block.points[rows], histories, scores.__getitem__)
        response = cached_responses.new_empty(len(block.slots), cached_responses.shape[1])
        response[rows] = cached_responses
        if len(query.rows):
            response[query.rows] = query.response
        return response


def run_step(blocks_by_oracle: Mapping[Oracle, Sequence[SlotBlock]]) -> list[Step | None]:
    """Advance each block by one query, and return each oracle's step.

    Several oracles share one model pass. They must have the same model and `exact`, and pipelines
    that `can_share_pass`.
    """
    queries_by_oracle = {
        oracle: [_ask_block(block) for block in blocks]
        for oracle, blocks in blocks_by_oracle.items()
    }
    row_counts = [sum(len(query.rows) for query in group) for group in queries_by_oracle.values()]
    passes: Iterable[SharedPass | None] = [None] * len(row_counts)
    if len(row_counts) > 1 and any(row_counts):
        model = next(iter(queries_by_oracle)).pipeline.model
        points = _concatenate_points(chain(*queries_by_oracle.values()))
        passes = map(SharedPass, points.split(row_counts), model(points).split(row_counts))
    return [
        oracle.answer_queries(queries, shared_pass)
        for (oracle, queries), shared_pass in zip(queries_by_oracle.items(), passes, strict=True)
    ]


def _ask_block(block: SlotBlock) -> BlockQuery:
    block.ask()
    return BlockQuery(block)


def _concatenate_points(queries: Iterable[BlockQuery]) -> Tensor:
    return torch.cat([query.select(query.block.points) for query in queries])


def concatenate_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but return a single tensor without copying it."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
