"""Slow work off the kernel's main thread, which has to stay free for the next click."""

import html
import threading
from collections.abc import Callable, Hashable

import ipywidgets as w

from workbench.model.errors import WorkbenchError


class Tasks:
    """Tasks with one key run in turn, and one that is still waiting gives way to a newer one.

    Jupyter shows nothing of an exception in a thread or a callback, so `error` shows the last task's.
    """

    def __init__(self) -> None:
        self.error = w.HTML().add_class("gw-error")
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, Callable[[], object] | None] = {}

    def submit(self, key: Hashable, work: Callable[[], object]) -> None:
        with self._changed:
            idle, self._waiting[key] = key not in self._waiting, work
        if idle:
            threading.Thread(target=self._serve, args=(key,), daemon=True).start()

    def wait(self) -> bool:
        """Until none is left. Says whether it had to."""
        with self._changed:
            busy = bool(self._waiting)
            self._changed.wait_for(lambda: not self._waiting)
        return busy

    def _serve(self, key: Hashable) -> None:
        while True:
            with self._changed:
                if (work := self._waiting[key]) is None:
                    del self._waiting[key]
                    self._changed.notify_all()
                    return
                self._waiting[key] = None
            try:
                work()
                self.error.value = ""
            except Exception as error:
                self.error.value = explain(error)


def explain(error: BaseException) -> str:
    """As HTML."""
    return html.escape(
        str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
    )
