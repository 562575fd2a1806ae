"""A cluster's seats, behind the same two calls as this machine's."""

import threading
import time
from collections.abc import Callable, Sequence

from workbench.engine.cells import Settings
from workbench.engine.cluster.agent import drain
from workbench.engine.cluster.connection import Cluster
from workbench.engine.cluster.link import Link
from workbench.engine.cluster.roster import Roster
from workbench.engine.orders import Dismissal, Order, Report
from workbench.engine.seats import Seat, Wish
from workbench.model.errors import WorkbenchError

_INTERVAL_S = 0.1
_CALLS_PER_S = 100
"""From all the links together: well within what a scheduler takes."""
_RETRY_S = 1.0
_CLOSE_TIMEOUT_S = 1.0


class ClusterFleet:
    """Each device has one link, to the first worker that offers it. Any other that does is its reserve."""

    def __init__(
        self,
        cluster: Cluster,
        wish: Wish,
        seats: Sequence[Seat],
        settings: Settings,
        warn: Callable[[str], None],
    ) -> None:
        self._cluster, self._wish, self._settings = cluster, wish, settings
        self._roster = Roster(cluster, wish, seats, warn)
        self._links: list[Link] = []
        self._link_to: dict[str, Link] = {}
        """By place."""
        self._dismissed: set[tuple[str, str]] = set()
        self._resting_until: dict[str, float] = {}
        self._news = threading.Event()

    def exchange(self, orders: Sequence[Order], wait_s: float) -> list[Report]:
        if self._cluster.closed:
            raise WorkbenchError(
                f"lost the scheduler {self._cluster.address}; "
                "the finished rows are stored, and the same sweep resumes"
            )
        for order in orders:
            self._pass_on(order)
        self._fill_places()
        if self._roster.ident is None:  # Only now: each seat that the sweep expects has a link to report.
            self._roster.start()
        self._news.wait(wait_s)
        self._news.clear()
        return [report for link in list(self._links) for report in self._collect(link)]

    def close(self) -> list[Report]:
        self._roster.ended.set()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for link in self._links:
            link.end()
        for link in self._links:
            link.join(max(0, deadline - time.monotonic()))
        return [report for link in self._links for report in drain(link.reports)]

    def _pass_on(self, order: Order) -> None:
        seat, link = order.seat, self._link_to.get(order.seat.place)
        if isinstance(order, Dismissal):
            self._dismissed.add(seat.key)
        if link is None or link.worker != seat.worker:
            return
        link.send(order)
        if isinstance(order, Dismissal):
            del self._link_to[seat.place]
            if link not in self._link_to.values():
                link.end()

    def _fill_places(self) -> None:
        for worker, seats in self._roster.offers.items():
            free = [s for s in seats if s.place not in self._link_to and s.key not in self._dismissed]
            if free and time.monotonic() > self._resting_until.get(worker, 0):
                link = Link(self._cluster, self._wish, free, self._settings, self._interval_s, self._news)
                self._link_to |= {seat.place: link for seat in free}
                self._links.append(link)
                link.start()

    def _collect(self, link: Link) -> list[Report]:
        failure = link.failure  # Read first: no report follows it.
        reports = drain(link.reports)
        if failure is not None:
            self._links.remove(link)
            self._link_to = {place: other for place, other in self._link_to.items() if other is not link}
            self._resting_until[link.worker] = time.monotonic() + _RETRY_S
            reports += [Report(seat, failure=failure) for seat in link.seats]
        return reports

    def _interval_s(self) -> float:
        return max(_INTERVAL_S, len(self._links) / _CALLS_PER_S)
