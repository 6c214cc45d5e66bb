"""The base class of attacks that are written as one generator per image."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State
from gcdbench.errors import InputError

type Queries[Result] = Generator[Tensor, Any, Result]
"""A generator that queries with `answer = yield point`, and returns a `Result` to `yield from`.

Points are [1,C,H,W]. By default each answer is an `Answer` with a batch size of 1.
"""


class GeneratorState(State):
    generators: list[Queries[None]]
    answers: list[Any]
    """The value to send to each generator, or None before its first query."""

    def select_rows(self, rows: NDArray[np.int64]) -> None:
        super().select_rows(rows)
        self.generators = [self.generators[row] for row in rows]
        self.answers = [self.answers[row] for row in rows]


class OneImageAttack(NormAttack):
    """An attack whose control flow differs between images.

    Subclasses implement `search`. The points of all images are queried as one batch.

    Args:
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.
        InputError: From `ask`, if `search` returns without yielding a point.
    """

    state_type: ClassVar[type[State]] = GeneratorState

    @abstractmethod
    def search(self, s: State) -> Queries[None]:
        """Attack one image. The generator is restarted whenever it returns.

        Args:
            s: The state of a batch of one image. `s.t` continues across restarts.

        Yields:
            [1,C,H,W] points in [0,1]. Each `yield` evaluates to an item of `split_answer`.
        """

    def split_answer(self, answer: Answer) -> list[Any]:
        """Compute the value that each image's `yield` evaluates to.

        An override such as `answer.L.tolist()` reads from the device once for the whole batch.

        Args:
            answer: The response to the points of N images.

        Returns:
            N values. By default each is an `Answer` with a batch size of 1.
        """
        return [answer[row : row + 1] for row in range(len(answer.scores))]

    def start(self, s: GeneratorState) -> None:
        s.generators = []
        for row in range(len(s.clean)):
            row_slice = slice(row, row + 1)
            image_state = State(
                clean=s.clean[row_slice].clone(),
                labels_or_targets=s.labels_or_targets[row_slice],
                rng=s.rng[row_slice].fold_in(-1),  # with a call counter of its own
                briefing=s.briefing,
            )
            s.generators.append(self._repeat_search(image_state))
        s.answers = [None] * len(s.clean)

    def ask(self, s: GeneratorState) -> Tensor:
        # Generators advance here and not in `tell`, so that none runs for a finished image.
        points = [
            generator.send(answer)
            for generator, answer in zip(s.generators, s.answers, strict=True)
        ]
        return torch.cat(points)

    def tell(self, s: GeneratorState, answer: Answer) -> None:
        s.answers = self.split_answer(answer)

    def _repeat_search(self, s: State) -> Queries[None]:
        while True:
            search_generator = self.search(s)
            point = next(search_generator, None)
            if point is None:
                raise InputError(
                    f"{type(self).__name__}.search() returned without yielding a point."
                )
            with suppress(StopIteration):
                while True:
                    answer = yield point
                    s.t += 1
                    point = search_generator.send(answer)
