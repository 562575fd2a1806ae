"""Source files, read once and then carried by value, so that an edit in mid-sweep changes nothing."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Sources:
    files: Mapping[str, bytes]
    """Content by relative path."""

    @classmethod
    def read(cls, root: Path, paths: Iterable[Path]) -> "Sources":
        return cls({path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths)})

    @classmethod
    def of_folder(cls, folder: Path) -> "Sources":
        """The files directly in `folder`, without editors' hidden and backup files."""
        return cls.read(folder, [path for path in folder.glob("[!.]*[!~]") if path.is_file()])

    @cached_property
    def hash(self) -> str:
        return digest(*(part for name in sorted(self.files) for part in (name, self.files[name])))

    def text(self, name: str) -> str:
        return self.files[name].decode()

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def digest(*parts: str | bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little") + data)
    return state.hexdigest()[:24]
