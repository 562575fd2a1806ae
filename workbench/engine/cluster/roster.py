"""Which seats a cluster offers now. A batch system starts and ends workers in mid-sweep."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from workbench.engine.cluster.connection import Call, Cluster
from workbench.engine.orders import WorkerLostError
from workbench.engine.seats import Seat, Wish, offer_seats
from workbench.model.errors import WorkbenchError

_INTERVAL_S = 0.5
_FETCH_TIMEOUT_S = 30


class Roster(threading.Thread):
    def __init__(
        self, cluster: Cluster, wish: Wish, seats: Sequence[Seat], warn: Callable[[str], None]
    ) -> None:
        super().__init__(daemon=True)
        self._cluster, self._wish, self._warn = cluster, wish, warn
        self.offers: dict[str, list[Seat]] = {}
        """By worker. Replaced, never changed, so that another thread can read it."""
        for seat in seats:
            self.offers.setdefault(seat.worker, []).append(seat)
        self._asked: dict[str, Call] = {}
        self.ended = threading.Event()

    def run(self) -> None:
        while not self.ended.wait(_INTERVAL_S):
            with suppress(WorkerLostError):  # The links meet the same trouble, and report it.
                self._refresh()

    def _refresh(self) -> None:
        offers, asked = {}, {}
        for worker in self._cluster.workers():
            if worker in self.offers:
                offers[worker] = self.offers[worker]
                continue
            call = self._asked.pop(worker, None) or self._cluster.call(
                worker, offer_seats, self._wish, worker
            )
            if not call.done:
                asked[worker] = call
                continue
            try:
                offers[worker] = call.result(_FETCH_TIMEOUT_S)
            except WorkerLostError:
                continue
            except WorkbenchError as error:
                offers[worker] = []
                self._warn(f"not using worker {worker}: {error}")
        self.offers, self._asked = offers, asked
