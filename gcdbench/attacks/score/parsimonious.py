"""The parsimonious attack."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import batched, product
from math import isnan, log2, sqrt
from typing import Literal

import torch
from torch import Tensor

from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.losses import REFUSED_LOSS, Answer, LossName
from gcdbench.attacks.state import State
from gcdbench.settings import Count

type Block = tuple[int, int, int, int]
"""A square of one channel: its channel, top row, left column and side."""


@dataclass
class Vertex:
    """A vertex of the ε-ball of one image."""

    clean: Tensor
    perturbation: Tensor
    """[1,C,H,W] values of ±ε."""
    loss: float = REFUSED_LOSS

    def flip_block(self, block: Block) -> None:
        channel, top, left, side = block
        self.perturbation[0, channel, top : top + side, left : left + side].neg_()

    def build_point(self) -> Tensor:
        return (self.clean + self.perturbation).clamp_(0, 1)

    def measure_gain(self, block: Block) -> Queries[float]:
        """Return the change of the loss with `block` flipped, or NaN if the query is rejected."""
        self.flip_block(block)
        loss: float = yield self.build_point()
        self.flip_block(block)
        return loss - self.loss


class Parsimonious(OneImageAttack):
    """Lazy greedy selection of the blocks whose sign is positive, from coarse blocks to fine ones.

    Args:
        side: The side of the first blocks in pixels, which halves after each pass over the image.
            None selects the power of two nearest to an eighth of the image side: the authors' 4 for
            CIFAR-10 and 32 for ImageNet.
        group_size: The number of blocks that one greedy selection considers.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`. The default is "cross_entropy".

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Moon, An and Song, 2019, https://arxiv.org/abs/1905.06635.
    """

    norm: Literal["linf"] = "linf"
    side: Count | None = None
    group_size: Count = 64

    def get_default_loss(self, targeted: bool) -> LossName:
        return "cross_entropy"

    def split_answer(self, answer: Answer) -> list[float]:
        return answer.L.masked_fill(answer.refused, torch.nan).tolist()

    def search(self, s: State) -> Queries[None]:
        vertex = Vertex(s.clean, torch.full_like(s.clean, -self.eps))
        for blocks in self._iterate_groups(s):
            if not isnan(loss := (yield vertex.build_point())):
                vertex.loss = loss
            corners = torch.tensor(blocks)[:, :3].unbind(1)
            for is_sign_negative in True, False:
                negative_mask = vertex.perturbation[0][corners].signbit().tolist()
                candidates = [
                    block
                    for block, is_negative in zip(blocks, negative_mask, strict=True)
                    if is_negative == is_sign_negative
                ]
                yield from flip_best_blocks(vertex, candidates)

    def _iterate_groups(self, s: State) -> Iterator[tuple[Block, ...]]:
        """Yield groups of shuffled blocks without end. The last passes have a side of 1."""
        channel_count, height, width = s.clean.shape[1:]
        side = self.side or 2 ** max(0, round(log2(sqrt(height * width) / 8)))
        while True:
            blocks = list(
                product(range(channel_count), range(0, height, side), range(0, width, side), [side])
            )
            order = s.rng.uniform(len(blocks))[0].argsort(stable=True).tolist()
            yield from batched((blocks[index] for index in order), self.group_size)
            side = max(1, side // 2)


def flip_best_blocks(vertex: Vertex, candidates: list[Block]) -> Queries[None]:
    """Flip the best candidate, and then each next best one until its gain is negative.

    A stored gain is taken as an upper bound, so only the top candidate's is measured again. A
    candidate whose query is rejected is dropped.
    """
    heap: list[tuple[float, int, Block]] = []  # by negated gain, then in the shuffled order
    for index, block in enumerate(candidates):
        if not isnan(gain := (yield from vertex.measure_gain(block))):
            heap.append((-gain, index, block))
    if not heap:
        return
    heapify(heap)
    negated_gain, _, block = heappop(heap)
    vertex.flip_block(block)
    vertex.loss -= negated_gain
    while heap:
        _, index, block = heappop(heap)
        if isnan(gain := (yield from vertex.measure_gain(block))):
            continue
        if heap and gain < -heap[0][0]:
            heappush(heap, (-gain, index, block))
        elif gain < 0:
            return
        else:
            vertex.flip_block(block)
            vertex.loss += gain
