"""DLD: the Dashed Line Defense."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.defenses.score_ops import break_ties
from gcdbench.randomness import Streams
from gcdbench.settings import NonNegative, Positive


class DLD(LogitDefense):
    """Serves a margin that alternates between a rising and a falling function of the true margin.

    It changes only the largest logit, and preserves the predicted class.

    Args:
        period: The length of the margin intervals. The served margin stays in the true one's.
        split: The fraction of an interval that the falling branch fills.
        dash: The length of one alternation of the branches, as a fraction of `period`.
        high_share: The fraction of an alternation that is on the rising branch.
        random_branch: Whether to draw the rising branch with probability `high_share` instead.

    References:
        Fu, Guo and Luo, Dashed Line Defense, AISTATS 2026. https://arxiv.org/abs/2602.08679
    """

    period: Positive = 6.0
    split: Annotated[Positive, Field(le=1)] = 0.3
    dash: Positive = 0.04
    high_share: Annotated[NonNegative, Field(le=1)] = 0.5
    random_branch: bool = False

    preserves_label: ClassVar[bool] = True

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.random_branch

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        top_class, top_logits = logits.argmax(1, keepdim=True), logits.topk(2).values
        margin = top_logits[:, :1] - top_logits[:, 1:]
        remainder = margin % self.period
        phase = rng.uniform(1) if self.random_branch else remainder / (self.period * self.dash) % 1
        rise = torch.where(phase > 1 - self.high_share, remainder, 0)
        served_margin = margin - remainder + self.split * (self.period - remainder) + rise
        served_logits = logits.scatter(1, top_class, top_logits[:, 1:] + served_margin)
        return break_ties(served_logits.softmax(1), top_class)
