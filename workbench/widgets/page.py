"""The one widget. It sends the state to the browser as HTML, and turns the browser's events into calls."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets
from plotly.offline import get_plotlyjs

from workbench.model.errors import InputError
from workbench.widgets.rendering import REGIONS, Renderer
from workbench.widgets.state.basics import message
from workbench.widgets.state.files import download, import_file, upload
from workbench.widgets.state.panel_state import Notice, PanelState

MOST_UPLOAD_MB = 256

_BUSY_POLL_S, _IDLE_POLL_S = 0.3, 1.0
_SHARE_SPENT_DRAWING = 0.2
"""While a sweep runs, its rows are drawn so seldom that drawing takes no more of the time than this."""
_TABS_OF_THE_FORM = ("plan", "model", "compare", "code")
"""These show something of the form, and so are drawn again when it changes."""

Event = dict[str, Any]


class _Script(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    owner = traitlets.Unicode().tag(sync=True)


class Page(ipywidgets.Box):
    """Each of its three regions is a trait, so a reloaded page gets them back.

    An anywidget that a busy browser takes over two seconds to start drops all that the kernel sends it from
    then on. So the anywidget only carries the script, and the regions and the messages go through this box.
    """

    bar = traitlets.Dict().tag(sync=True)
    form = traitlets.Dict().tag(sync=True)
    view = traitlets.Dict().tag(sync=True)

    def __init__(self, state: PanelState) -> None:
        super().__init__()
        self.state, self._renderer = state, Renderer(state)
        self._actions = ThreadPoolExecutor(1)
        self._painters = {region: ThreadPoolExecutor(1) for region in REGIONS}
        self._waiting: set[str] = set()
        self._work: list[Future[None]] = []
        self._lock = threading.Lock()
        self._answered = dict.fromkeys(REGIONS, 0)
        self._chunks: dict[str, bytearray] = {}
        self._seen: Counter[str] = Counter()
        self._in_view, self._watcher = False, threading.Thread()
        self._next_refresh = 0.0

        static = files("workbench.widgets") / "static"
        constants = {"STYLE": (static / "panel.css").read_text(), "MOST_UPLOAD_BYTES": MOST_UPLOAD_MB * 10**6}
        script = "".join(f"const {name} = {json.dumps(value)};\n" for name, value in constants.items())
        script += "".join((static / name).read_text() for name in ("morph.js", "plot.js", "panel.js"))
        self.children = [_Script(_esm=script, owner=self.model_id)]
        self.add_class("gw-host")
        self.on_msg(lambda _, event, buffers: self.receive(event, buffers))
        self._redraw(*REGIONS)

    def receive(self, event: Event, buffers: Sequence[Any] = ()) -> None:
        """Takes an event from the browser. This is the kernel's own thread, so nothing slow is done in it."""
        match event["do"]:
            case "hello":
                self._watch()
            case "bye":  # The panel may be on the page twice. Any other view says hello again.
                self._in_view = False
                self.send({"roll_call": True})
            case "plotly":  # As state, these 5 MB would outlast the time that JupyterLab gives a reload.
                self.send({"plotly": True}, [get_plotlyjs().encode()])
            case "cancel":  # It does not wait behind a slow action.
                self.state.cancel(event["name"])
                self._redraw("bar")
            case _:
                self._submit(self._actions, self._act, event, b"".join(buffers))

    def settle(self) -> None:
        """Waits until the regions show the state as it is. It loops because drawing follows an action."""
        while True:
            self._catch_up()
            with self._lock:
                work, self._work = self._work, []
            if not work:
                return
            for each in work:
                each.result()

    def _act(self, event: Event, data: bytes) -> None:
        state, name, value = self.state, event.get("name", ""), event.get("value")
        actions: dict[str, Callable[[], object]] = {
            "edit": lambda: state.edit(**{name: value}),
            "tick": lambda: state.tick(name, event["key"], bool(value)),
            "reset_ticks": state.reset_ticks,
            "run": state.run,
            "choose": lambda: state.choose(**{name: value}),
            "clear_filters": state.clear_filters,
            "select": lambda: state.select(event["value"]),
            "read_counters": state.read_counters,
            "fit": state.fit,
            "tune": state.tune,
            "confirm": state.confirm,
            "compare_variants": lambda: state.compare_variants(code=name == "code"),
            "self_test": state.self_test,
            "open_policy": lambda: state.open_policy(event["value"]),
            "remove_policy": lambda: state.policies.remove(event["value"]),
            "import": lambda: import_file(state, event["value"]),
            "dismiss": state.dismiss,
            "upload": lambda: self._upload(event, data),
            "download": lambda: self._download(event),
        }
        if state.notice and state.notice.is_error and event["do"] != "upload":
            state.notice = None
        try:
            actions[event["do"]]()
        except Exception as error:
            state.notice = Notice([message(error)], is_error=True)
        if event.get("more"):
            return
        region = event.get("region", "view")
        self._answered[region] = event.get("stamp", 0)
        follows_form = state.choices["tab"] in _TABS_OF_THE_FORM or event["do"] not in ("edit", "tick")
        self._redraw("bar", "form", *["view"] * (region == "view" or follows_form))

    def _upload(self, event: Event, data: bytes) -> None:
        """A file comes in pieces, since Jupyter drops the connection on a message above 10 MB."""
        if event["size"] > MOST_UPLOAD_MB * 10**6:
            size = f"{event['file']} has {event['size'] / 1e6:,.0f} MB"
            raise InputError(f"{size}, and an upload can have {MOST_UPLOAD_MB} MB; give its path instead")
        if not event["offset"]:
            self._chunks[event["name"]] = bytearray()
        self._chunks[event["name"]] += data
        if not event.get("more"):
            upload(self.state, event["name"], event["file"], bytes(self._chunks.pop(event["name"])))

    def _download(self, event: Event) -> None:
        name, content = download(self.state, event["name"])
        self.send({"download": event["stamp"], "name": name}, [content])

    def _submit(self, pool: ThreadPoolExecutor, work: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self._work = [*(each for each in self._work if not each.done()), pool.submit(work, *arguments)]

    def _redraw(self, *regions: str) -> None:
        """Each region has a thread, so a slow plot never holds up the form or the Cancel button."""
        for region in regions:
            if region not in self._waiting:
                self._waiting.add(region)
                self._submit(self._painters[region], self._draw, region)

    def _draw(self, region: str) -> None:
        self._waiting.discard(region)
        started, answered = time.monotonic(), self._answered[region]
        setattr(self, region, self._renderer.render(region) | {"answered": answered})
        if region == "view":
            self._next_refresh = started + (time.monotonic() - started) / _SHARE_SPENT_DRAWING

    def _catch_up(self) -> None:
        self.state.refresh()
        revisions = self.state.revisions.copy()
        changed, self._seen = set(revisions - self._seen), revisions
        if changed:
            self._redraw("bar", "view", *["form"] * ("form" in changed or not self._is_busy()))

    def _is_busy(self) -> bool:
        return any(job.running for job in self.state.jobs)

    def _watch(self) -> None:
        """Follows the jobs, the store and the form's files for as long as the panel is on a page."""

        def watch() -> None:
            while self._in_view and threading.main_thread().is_alive():
                if busy := self._is_busy():
                    self._redraw("bar")
                if not busy or time.monotonic() >= self._next_refresh:
                    self._catch_up()
                time.sleep(_BUSY_POLL_S if busy else _IDLE_POLL_S)

        self._in_view = True
        if not self._watcher.is_alive():
            self._watcher = threading.Thread(target=watch, daemon=True)
            self._watcher.start()
