"""A baseline that serves scores at a lower precision."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.defenses.score_ops import break_ties, normalize_scores
from gcdbench.randomness import Streams


class Rounded(LogitDefense):
    """Rounds the probabilities and renormalizes them. The predicted class is preserved.

    Args:
        decimals: The number of decimal places, from 0 to 15.
    """

    decimals: Annotated[int, Field(ge=0, le=15)] = 2

    preserves_label: ClassVar[bool] = True

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        top_class = logits.argmax(1, keepdim=True)
        scores = break_ties(logits.softmax(1).round(decimals=self.decimals), top_class)
        return break_ties(normalize_scores(scores), top_class)  # the division can restore a tie
