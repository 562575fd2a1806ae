"""The notebooks that a new user starts from."""

import shutil
from pathlib import Path

from workbench.model.errors import InputError
from workbench.model.paths import bundled


def copy_notebooks(folder: Path) -> list[Path]:
    """Copies those that `folder` lacks, and returns them."""
    source, copied = bundled("notebooks"), []
    for original in sorted(source.rglob("[!.]*.*")):
        relative = original.relative_to(source)
        copy = folder / relative
        if any(part.startswith((".", "__")) for part in relative.parts) or copy.is_symlink():
            continue
        try:
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copied.append(Path(shutil.copyfile(original, copy)))
        except OSError as error:
            raise InputError(f"cannot copy the notebooks to {folder}: {error.strerror}") from None
    return copied
