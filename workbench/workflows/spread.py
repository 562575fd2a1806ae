"""The devices of a sweep that has several, or whose device is a cluster's."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.engine.cells import Settings
from workbench.engine.cluster.fleet import ClusterFleet
from workbench.engine.crew import Crew
from workbench.engine.orders import Fleet
from workbench.engine.seats import Seat, Wish, offer_seats
from workbench.families.base import Family
from workbench.families.registry import builtin_family
from workbench.model.architecture import Architecture
from workbench.model.errors import ToolchainError
from workbench.model.reading import BASELINE
from workbench.workflows.sites import Site


@dataclass(frozen=True)
class Spread:
    site: Site
    wish: Wish
    seats: tuple[Seat, ...]
    """One for each device. A cluster may add more while the sweep runs."""

    @classmethod
    def over(
        cls, site: Site, families: Sequence[Family], archs: Sequence[Architecture], compile_only: bool
    ) -> "Spread":
        running = families if compile_only else with_baseline(families)
        wish = Wish(tuple(running), tuple(archs), site.indices, compile_only)
        wish = wish if site.cluster is None else wish.packed()
        by_place: dict[str, Seat] = {}
        for seats in site.ask_all(offer_seats, wish).values():
            by_place |= {seat.place: seat for seat in seats if seat.place not in by_place}
        if not by_place:
            raise ToolchainError(f"no {archs[0].name} device is left {site.where}")
        seats = sorted(by_place.values(), key=lambda seat: archs.index(seat.arch))
        if compile_only:  # Another compiler's figures would only repeat the rows.
            seats = [seat for seat in seats if seat.setup == seats[0].setup]
        return cls(site, wish, tuple(seats))

    def fleet(self, settings: Settings, warn: Callable[[str], None]) -> Fleet:
        if self.site.cluster is None:
            return Crew(self.seats, self.wish.unpacked(), settings)
        return ClusterFleet(self.site.cluster, self.wish, self.seats, settings, warn)

    def __str__(self) -> str:
        counts = Counter(str(seat.device) for seat in self.seats if seat.device)
        names = " and ".join(f"{count} x {name}" if count > 1 else name for name, count in counts.items())
        through = f", through {self.site.cluster.address}" if self.site.cluster else ""
        return f"{names or f'{self.seats[0].arch.name}, compile only'}{through}"


def with_baseline(families: Sequence[Family]) -> tuple[Family, ...]:
    return (*(family for family in families if family.name != BASELINE), builtin_family(BASELINE))
