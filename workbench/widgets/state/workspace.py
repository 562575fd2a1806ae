"""What all the panels on one store share: the running jobs, and the folder beside the store."""

import json
import threading
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from workbench.model.errors import StoreError
from workbench.results.output import write_files
from workbench.toolchains.cache import digest
from workbench.widgets.state.jobs import CancellableJob

_FILE = "panel.json"


class Workspace:
    """The folder is `STORE.panel`. It holds `panel.json`, the policies, and the files that were uploaded."""

    def __init__(self, store: Path) -> None:
        self.store, self.folder = store, store.with_name(f"{store.name}.panel")
        self.policies = self.folder / "policies"
        self.jobs: dict[str, CancellableJob] = {}
        """The last job of each kind. It is replaced and never changed, since other threads go through it."""
        self.warning = ""
        """Why `panel.json` could not be read or written. The panel works on without it."""
        self._lock = threading.Lock()
        self._kept: dict[str, Any] = {}
        try:
            self._kept = dict(json.loads((self.folder / _FILE).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, TypeError) as error:
            self.warning = f"The last form is lost: cannot read {self.folder / _FILE}: {error}"

    def is_running(self, kind: str) -> bool:
        return kind in self.jobs and self.jobs[kind].running

    def kept(self, name: str, kind: type) -> Any:
        """An entry of `panel.json`, or an empty `kind` if there is none of that kind."""
        return value if isinstance(value := self._kept.get(name), kind) else kind()

    def keep(self, **entries: Any) -> None:
        with self._lock:
            self._kept |= entries
            try:
                write_files({self.folder / _FILE: json.dumps(self._kept, indent=1)}, force=True)
            except (StoreError, ValueError) as error:
                self.warning = f"The form will not survive a restart: {error}"

    def keep_upload(self, name: str, content: bytes) -> Path:
        """Uploads are kept, so that errors can name them, and the form and its code can read them again."""
        path = self.folder / "uploads" / digest(content) / file_name(name)
        return write_files({path: content}, force=True)[0]

    def new_policy_path(self, name: str) -> Path:
        """A path for a policy of this name, with a number added if the name is taken."""
        paths = (self.policies / f"{name}{f'-{number}' * (number > 1)}.json" for number in count(1))
        return next(path for path in paths if not path.exists())


@cache
def workspace_of(store: Path) -> Workspace:
    return Workspace(store)


def file_name(uploaded: str) -> str:
    """The name that a browser sent, without any folder."""
    return Path(uploaded.replace("\0", "")).name.lstrip(".") or "upload"
