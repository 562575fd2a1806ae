"""The figures that differ between cards of one architecture: from its file, or measured on the card."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbench.model.architecture_file import read_card
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import InputError
from workbench.model.paths import config_dir
from workbench.model.text import read_json

_BRAND_WORDS = frozenset("nvidia geforce tesla amd radeon instinct graphics tm vf oam".split())  # noqa: SIM905
"""Drivers add these to a card's name, or leave them out. VF is a card inside a virtual machine."""


@dataclass(frozen=True)
class Card:
    """A figure that is not known is None, or absent from its map."""

    names: tuple[str, ...]
    """The names that drivers report for it."""
    cu_count: int | None = None
    peak_tflops: Mapping[str, float] = field(default_factory=dict, hash=False)
    bandwidth_tbs: float | None = None
    infinity_cache_bytes: int | None = None
    measured: bool = False
    """Whether the rates are those that the vendor's library reached on it, and not nominal ones."""

    def is_named(self, device: str) -> bool:
        """One more word, such as NVL or Max-Q, makes another card."""
        return any(_model_words(name) == _model_words(device) for name in self.names)

    def roofline(self, dtype: str) -> "Roofline | None":
        form = DATATYPES[dtype].a  # Narrower weights are widened to A's type.
        converted = form.scaling == "mx" and "fp4" not in self.peak_tflops
        peak = self.peak_tflops.get("bf16" if converted else form.element)
        if not peak or not self.bandwidth_tbs:
            return None
        return Roofline(peak, 1e3 * self.bandwidth_tbs, self.measured)


@dataclass(frozen=True)
class Roofline:
    tflops: float
    gbps: float
    measured: bool


def _model_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower())) - _BRAND_WORDS


def measured_card(arch: str, device: str, cu_count: int) -> Card | None:
    """What `doctor --check` has measured on such a card, if it has."""
    path = _measured_path(arch, device, cu_count)
    if not path.exists():
        return None
    data = read_json(path)
    try:
        return Card(**read_card(data), measured=True)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def save_measured(
    arch: str, device: str, cu_count: int, peak_tflops: Mapping[str, float], bandwidth_tbs: float
) -> Path:
    """The file holds one entry of an architecture file's `cards`."""
    path = _measured_path(arch, device, cu_count)
    card = {"names": [device], "cu_count": cu_count}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(card | {"bandwidth_tbs": bandwidth_tbs, "peak_tflops": peak_tflops}) + "\n")
    return path


def _measured_path(arch: str, device: str, cu_count: int) -> Path:
    key = hashlib.sha256(f"{arch} {device} {cu_count}".encode()).hexdigest()[:12]
    return config_dir() / "cards" / f"{key}.json"
