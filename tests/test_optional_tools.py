"""`make test` runs without the optional packages, and CI with all of them."""

import subprocess
import sys
from pathlib import Path

COLLECT = """
import sys, pytest
sys.modules.update(dict.fromkeys(["torch", "transformers", "playwright"]))
sys.exit(pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider"]))
"""


def test_every_file_of_tests_loads_or_skips_without_them(monkeypatch):
    monkeypatch.delenv("NO_SKIPS", raising=False)
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", COLLECT], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "torch is not installed" in done.stdout
