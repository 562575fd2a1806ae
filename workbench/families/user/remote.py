"""Taking a kernel file to a machine that has the packages that it imports, from one that may lack them."""

import ast
import builtins
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.families.user.bundle import Bundle, gather, is_local
from workbench.families.user.describe import Description, describe
from workbench.families.user.loading import import_file, module_name


def make_bundle(path: Path) -> Bundle:
    """Imports a kernel file only to learn which files it needs. Call it in a worker."""
    sys.dont_write_bytecode = True
    usual_path = set(sys.path)
    sys.path.insert(0, str(path.parent))
    _pretend_missing_packages()
    # The import may fail here for want of a GPU. The other machine reports any real fault.
    with suppress(Exception, SystemExit):
        import_file(path)
    module = sys.modules[module_name(path)]
    if not hasattr(module, "SOURCES"):
        vars(module)["SOURCES"] = _literal_sources(path)
    return gather(path, module, usual_path)


def describe_bundle(bundle: Bundle) -> Description:
    """Runs in a worker on the other machine. The hash is that of the files where they came from."""
    with tempfile.TemporaryDirectory(prefix="gemm-workbench-") as scratch:
        top = Path(scratch).resolve()
        bundle.sources.write(top)
        roots = [top / root for root in bundle.import_roots]
        return replace(describe(top / bundle.main, roots), **vars(bundle))


def _pretend_missing_packages() -> None:
    """Lets the user's own modules import absent packages. Libraries' imports still fail, as they expect."""
    from unittest.mock import MagicMock

    real_import = builtins.__import__

    def forgiving_import(name: str, globals: Any = None, *arguments: Any, **keywords: Any) -> Any:
        try:
            return real_import(name, globals, *arguments, **keywords)
        except (ImportError, OSError):
            importer = (globals or {}).get("__file__")
            if isinstance(importer, str) and is_local(Path(importer)):
                return MagicMock(name=name)
            raise

    builtins.__import__ = forgiving_import


def _literal_sources(path: Path) -> object:
    """SOURCES as the file's text gives it, for an import that failed before that line."""
    with suppress(SyntaxError, ValueError):
        for node in reversed(ast.parse(path.read_bytes()).body):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "SOURCES":
                return ast.literal_eval(node.value)
    return []
