"""The query histories of a served defense's clients, under one memory limit."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from gcdbench.defenses.base import Gate
from gcdbench.defenses.stateful.history import QueryHistory


class ClientHistories:
    """A least-recently-used cache of query histories, by client. It is not thread-safe.

    Whole histories are evicted, and never that of the current client or the shared one (client
    None). No volume of requests from one account can therefore shorten that account's history.
    These two histories always fit, because each history is limited to half of `max_bytes`.

    Args:
        max_clients: The maximum number of histories, apart from the shared one.
        max_bytes: The maximum total size of all histories between requests.
    """

    def __init__(self, max_clients: int, max_bytes: int) -> None:
        self.max_clients, self.max_bytes, self.byte_count = max_clients, max_bytes, 0
        self._histories: OrderedDict[Hashable, QueryHistory] = OrderedDict()

    @contextmanager
    def open_history(
        self, client: Hashable, gates: tuple[Gate, ...], is_random: bool
    ) -> Iterator[QueryHistory]:
        """Provide the history of `client` for one request, and enforce the limits afterwards."""
        history = self._remove_history(client)
        if history is None or history.gates != gates:
            # Deterministic scores can be recomputed, and at 1000 classes they take 8 kB a query.
            history = QueryHistory(gates, self.max_bytes // 2, caches_scores=is_random)
        try:
            yield history
        finally:
            self._histories[client] = history
            self.byte_count += history.byte_count
            self._evict_idle_clients(client)

    def _remove_history(self, client: Hashable) -> QueryHistory | None:
        if history := self._histories.pop(client, None):
            self.byte_count -= history.byte_count
        return history

    def _evict_idle_clients(self, current_client: Hashable) -> None:
        histories = self._histories
        while (
            self.byte_count > self.max_bytes
            or len(histories) - (None in histories) > self.max_clients
        ):
            oldest_client = next(
                (key for key in histories if key not in (None, current_client)), None
            )
            if oldest_client is None:
                return
            self._remove_history(oldest_client)
