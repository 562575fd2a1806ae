"""The driver's line to one worker's agent. It has a thread, so that no network can hold up Cancel."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from workbench.engine.cells import Settings
from workbench.engine.cluster import agent
from workbench.engine.cluster.calls import portable
from workbench.engine.cluster.connection import Cluster
from workbench.engine.orders import Order, Report
from workbench.engine.seats import Seat, Wish
from workbench.model.errors import WorkbenchError

LEASE_S = 30.0
"""How long either end bears with the other's silence."""


class Link(threading.Thread):
    def __init__(
        self,
        cluster: Cluster,
        wish: Wish,
        seats: Sequence[Seat],
        settings: Settings,
        interval_s: Callable[[], float],
        news: threading.Event,
    ) -> None:
        super().__init__(daemon=True)
        self.seats, self.worker = tuple(seats), seats[0].worker
        self.reports: deque[Report] = deque()
        self.failure: WorkbenchError | None = None
        """Set after its last report."""
        self._cluster, self._interval_s, self._news = cluster, interval_s, news
        self._charter = agent.Charter(uuid.uuid4().hex, wish, self.seats, settings, LEASE_S)
        self._orders: deque[Order] = deque()
        self._wake = threading.Event()
        self._ending = False

    def send(self, order: Order) -> None:
        self._orders.append(order)
        self._wake.set()

    def end(self) -> None:
        self._ending = True
        self._wake.set()

    def run(self) -> None:
        token = self._charter.token
        try:
            self._ask(agent.start, self._charter)
            while not self._ending:
                self._wake.clear()
                self._ask(agent.exchange, token, agent.drain(self._orders))
                self._wake.wait(0 if self._ending else self._interval_s())
            self._ask(agent.stop, token)
        except Exception as error:
            self.failure = portable(error)
            self._news.set()
            with suppress(WorkbenchError):  # If it was only slow, its successor need not wait for the lease.
                self._cluster.call(self.worker, agent.stop, token).result(LEASE_S)

    def _ask(self, function: Callable[..., list[Report] | None], *arguments: object) -> None:
        if reports := self._cluster.call(self.worker, function, *arguments).result(LEASE_S):
            self.reports.extend(reports)
            self._news.set()
