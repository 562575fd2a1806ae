"""How far a sweep has come, and the bar that shows it."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from workbench.model.reading import FAILURES, Status

_LOG_INTERVAL_S = 10


@dataclass
class Progress:
    run: int
    cells: int
    resumed: int
    """The cells that an earlier run had finished."""
    statuses: Counter[Status] = field(default_factory=Counter)
    """Of all finished cells, resumed ones too."""
    rows_stored: int = 0
    built: int = 0
    builds: int = 0
    waiting_for_device: bool = False

    @property
    def done(self) -> int:
        return self.statuses.total()

    @property
    def failed(self) -> int:
        return sum(self.statuses[status] for status in FAILURES)

    def __str__(self) -> str:
        parts = [f"compiled {self.built}/{self.builds}"] if self.built < self.builds else []
        parts += ["waiting for another sweep on this device"] if self.waiting_for_device else []
        parts += [f"{self.resumed:,} from earlier runs"] if self.resumed else []
        parts += [f"{self.failed:,} failed"] if self.failed else []
        return ", ".join(parts)


class ProgressBar:
    """A widget in a notebook, a line on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def __call__(self, progress: Progress) -> None:
        if self._bar is None:
            live = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bar = tqdm(
                total=progress.cells,
                initial=progress.done,
                unit="cell",
                miniters=0,
                mininterval=0.25 if live else _LOG_INTERVAL_S,
                smoothing=0,
            )
        self._bar.set_postfix_str(str(progress), refresh=False)
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
