"""A transfer attack that trains its own surrogate on the defended model's answers."""

from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import Field, PrivateAttr
from torch import nn

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.transfer.transfer import Transfer
from gcdbench.data.images import ImageSet
from gcdbench.settings import Count, Positive

MAX_POOL_PERCENT = 90
"""Of the query budget."""


class Pool(NamedTuple):
    """The unlabelled images that a run queries once, and the model that learns their scores."""

    images: ImageSet
    public_model: nn.Module
    """Maps [N,3,H,W] images in [0,1] to [N,F] features."""
    public_model_name: str


class Distill(Transfer):
    """Fine-tunes a public model on the answers to a pool of images, and runs `Transfer` on it.

    The pool is queried once for a run, and counts against every image's query budget. Each image
    then gets one query, from the client that sent the pool.

    Args:
        epochs: The number of passes over the pool.
        iterations: As for `Transfer`.
        sharpness: As for `Transfer`.
        branch_scale: As for `Transfer`.
        decay: As for `Transfer`.
        blur: As for `Transfer`.
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Substitute models: Papernot et al., 2017. With a pretrained one: Orekondy et al., 2019.
    """

    epochs: Count = 5
    sharpness: Positive = 2.0
    branch_scale: Annotated[Positive, Field(le=1)] = 0.6
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.06
    blur: Annotated[float, Field(ge=0, le=0.25)] = 0.0

    version: ClassVar[int] = 1
    needs: ClassVar[Requirement] = "pool"
    labels_only: ClassVar[bool] = False
    probes_outside: ClassVar[bool] = True

    _pool: Pool | None = PrivateAttr(None)

    @property
    def pool(self) -> Pool | None:
        """The pool of the run, or None before it has been attached."""
        return self._pool

    def attach_pool(self, pool: Pool) -> Self:
        """Return a copy that queries `pool`."""
        attack = self.model_copy()
        attack._pool = pool
        return attack

    def count_shared_queries(self, query_count: int) -> int:
        max_pool_size = query_count * MAX_POOL_PERCENT // 100
        return min(max_pool_size, len(self._pool.images)) if self._pool else max_pool_size

    def get_query_budget(self, query_count: int) -> int:
        return self.count_shared_queries(query_count) + 1

    def count_steps(self, query_count: int) -> int:
        return 0
