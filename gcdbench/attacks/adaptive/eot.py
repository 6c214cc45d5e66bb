"""Expectation over transformation (EOT)."""

from math import ceil

from gcdbench.attacks.base import Attack
from gcdbench.attacks.wrapper import Wrapper
from gcdbench.settings import Count


class EOT(Wrapper):
    """Runs an attack on the mean scores of `k` queries per point, to average out noise.

    Args:
        attack: The wrapped attack.
        k: The number of queries per point. All count against the query budget.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Athalye et al., 2018.
    """

    k: Count = 10

    @property
    def repeats(self) -> int:
        return self.k * self.attack.repeats

    def simplify_for_deterministic_oracle(self) -> Attack:
        return self.attack.simplify_for_deterministic_oracle()

    def get_query_budget(self, query_count: int) -> int:
        return min(query_count, self.k * self.attack.get_query_budget(query_count))

    def count_steps(self, query_count: int) -> int:
        return self.attack.count_steps(ceil(query_count / self.k))
