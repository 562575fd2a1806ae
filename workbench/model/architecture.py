"""Devices, and compile targets from `data/architectures/` and from your own folder of that name."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path

from workbench.model.architecture_file import CARD_FIELDS, InstructionRow, read_fields
from workbench.model.cards import Card, Roofline, measured_card
from workbench.model.errors import InputError, unknown
from workbench.model.paths import bundled, config_dir
from workbench.model.text import read_json


@dataclass(frozen=True)
class Device:
    kind: str
    """cpu or gpu."""
    name: str
    arch: str
    cu_count: int
    """Compute units, streaming multiprocessors or cores."""
    driver: str
    memory_bytes: int
    l2_bytes: int
    wave_size: int | None = None
    shared_bytes: int | None = None
    index: int = 0
    """Its number in PyTorch, among the visible devices."""
    uid: str = ""
    """An identifier that is the same in every process, whichever devices are visible."""
    last_level_bytes: int | None = None
    """The last cache before memory: the L2, an L3 or AMD's Infinity Cache. None if it is not known."""

    def __str__(self) -> str:
        return self.name if self.kind == "cpu" else f"{self.name} ({self.arch}, {self.cu_count} CUs)"


_RDNA = re.compile(r"gfx(10[0-9a-f]|11[0-9a-f]|120)[0-9a-f]")
_VERSION = re.compile(r"gfx([1-9]\d?)([0-9a-f])([0-9a-f])|sm_([1-9]\d?)(\d)")
_NO_RELATIVE = re.compile(r"gfx([1-8]..|90[^8a]|10..)|sm_([1-6].|7[0-4])")
"""GCN, RDNA 1 and 2, and NVIDIA's before Turing have none of the instructions in the table."""


@dataclass(frozen=True)
class Processor:
    """What the workgroups resident on one SM, one CU or one of RDNA's pairs of CUs have to share."""

    simds: int
    waves_per_simd: int
    registers_per_lane: int
    """The register file of one SIMD, over the wave size."""
    register_granule: int
    shared_bytes: int
    shared_granule_bytes: int
    reserved_shared_bytes: int
    """What the driver takes for itself from each workgroup."""
    workgroups: int


@dataclass(frozen=True)
class Architecture:
    """A compile target. A figure that is not known is None, or absent from its map."""

    name: str
    vendor: str
    """nvidia, amd or cpu."""
    product: str = ""
    """The card that `cu_count`, `peak_tflops` and `bandwidth_tbs` describe."""
    wave_size: int | None = None
    shared_bytes: int | None = None
    """The shared memory (LDS) that one workgroup can have."""
    cu_count: int | None = None
    peak_tflops: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Dense peaks by element format."""
    bandwidth_tbs: float | None = None
    other_cards: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The bandwidths of cards that differ from `product` only in memory, by a part of their reported name."""
    infinity_cache_bytes: int | None = None
    """The cache behind an AMD GPU's L2, which no runtime reports: the largest among its cards, or 0."""
    max_registers: int | None = None
    """The vector registers that one thread can have, as a build's `registers` counts them."""
    fp8: str | None = None
    """How its matrix instructions read 8-bit floats: ocp or fnuz. None where none reads any."""
    tma: bool = False
    """Whether it has NVIDIA's tensor memory accelerator."""
    cus_per_processor: int = 1
    """How many CUs the runtime counts as one processor."""
    instructions: tuple[str | InstructionRow, ...] = ()
    """Sets of the instruction table by name, and rows of its own. `matrix_instructions` spells them out."""
    processor: Processor | None = None
    cards: tuple[Card, ...] = field(default=(), hash=False)
    """The cards whose figures are known. If it is empty, they are `product` and `other_cards`."""
    relative: str = ""
    """For an architecture with no file, the one whose matrix instructions it is assumed to have."""

    @property
    def kind(self) -> str:
        return "cpu" if self.vendor == "cpu" else "gpu"

    @property
    def caveat(self) -> str:
        """What a user should be told if the architecture has no file. Otherwise it is empty."""
        if self.relative:
            return f"{self.name} has no architecture file, so {self.relative}'s instructions are assumed."
        if self.kind == "gpu" and not self.instructions:
            return f"No matrix instructions are known for {self.name}, so only small tiles are legal."
        return ""

    def card(self, device: str, cu_count: int) -> Card | None:
        """The nominal figures of a device, or None if this file does not describe it.

        A partition of a card has the card's name but fewer CUs, and so is not that card.
        """
        for card in self.cards:
            if card.cu_count == cu_count and card.is_named(device):
                return card
        if cu_count != self.cu_count:
            return None
        product = Card((device,), **{name: getattr(self, name) for name in CARD_FIELDS})
        model = [word for word in re.findall(r"\w+", self.product) if any(map(str.isdigit, word))]
        if not self.cards and model and set(model) <= set(re.findall(r"\w+", device)):
            return product
        others = (tbs for name, tbs in self.other_cards.items() if name in device)
        return next((replace(product, bandwidth_tbs=tbs) for tbs in others), None)

    def bandwidth_of(self, device: str, cu_count: int) -> float | None:
        """The memory bandwidth in TB/s of a card that has this file's `peak_tflops`. None for any other."""
        card = self.card(device, cu_count)
        return card.bandwidth_tbs if card and card.peak_tflops == self.peak_tflops else None

    def highest_peak(self, element: str) -> float | None:
        """The TFLOPS of its fastest card in this element format."""
        every = (self.peak_tflops, *(card.peak_tflops for card in self.cards))
        return max((peaks[element] for peaks in every if element in peaks), default=None)


CPU = Architecture("cpu", "cpu")


def architectures() -> dict[str, Architecture]:
    """The CPU, then AMD's and NVIDIA's from old to new. A user's file replaces a bundled one of its name."""
    built_in = _built_in()
    known = built_in | _read_folder(config_dir() / "architectures", built_in)
    return {CPU.name: CPU} | {name: known[name] for name in sorted(known, key=_age)}


def architecture(name: str) -> Architecture:
    known = architectures()
    found = known.get(canonical_name(name))
    if found is None:
        raise unknown(
            "architecture", name, [*known, f"or a file of yours in {config_dir() / 'architectures'}"]
        )
    return found


def architecture_or_relative(name: str) -> Architecture:
    """An architecture with no file takes its nearest relative's instructions, if it has a relative."""
    known = architectures()
    if name in known:
        return known[name]
    arch = Architecture(name, "amd" if name.startswith("gfx") else "nvidia")
    if (relative := _nearest_relative(arch)) is None:
        return arch
    # The limits behind occupancy differ even between close relatives, so they stay unknown.
    shared = ("wave_size", "shared_bytes", "max_registers", "fp8", "tma", "cus_per_processor", "instructions")
    return replace(arch, relative=relative.name, **{each: getattr(relative, each) for each in shared})


def roofline_of(arch: str, device: str, cu_count: int, dtype: str) -> Roofline | None:
    """The card's nominal limits for this datatype, or else those that were measured on it, if any."""
    card = architecture_or_relative(arch).card(device, cu_count)
    if card and (nominal := card.roofline(dtype)):
        return nominal
    measured = measured_card(arch, device, cu_count)
    return measured.roofline(dtype) if measured else None


def same_generation(name: str, other: str) -> bool:
    """Whether two targets have the same major version, as gfx1103 and gfx1151 do."""
    return name[:2] == other[:2] and _version(name)[:1] == _version(other)[:1] != ()


def _nearest_relative(arch: Architecture) -> Architecture | None:
    """The bundled architecture whose version is closest, and of two such the older one."""
    if not (version := _version(arch.name)) or _NO_RELATIVE.fullmatch(arch.name):
        return None

    def distance(other: Architecture) -> tuple[list[int], tuple[int, ...]]:
        theirs = _version(other.name)
        return [abs(a - b) for a, b in zip(version, theirs, strict=True)], theirs

    return min((other for other in _built_in().values() if other.vendor == arch.vendor), key=distance)


def _version(name: str) -> tuple[int, ...]:
    """gfx90a is (9, 0, 10), and sm_121 is (12, 1). Empty for a name of neither form."""
    if (found := _VERSION.fullmatch(name)) is None:
        return ()
    major, *rest = filter(None, found.groups())
    return int(major), *(int(digit, 16) for digit in rest)


def canonical_name(name: str) -> str:
    """`gfx942:sramecc+:xnack-` is gfx942, and `sm_90a` and `sm90` are sm_90."""
    bare = name.strip().lower().partition(":")[0]
    nvidia = re.fullmatch(r"sm_?(\d+)[af]?", bare)
    return f"sm_{nvidia[1]}" if nvidia else bare


def physical_cu_count(arch_name: str, reported: int) -> int:
    """The CUs of a device of which the runtime reports `reported` processors: on RDNA, pairs of CUs."""
    name = canonical_name(arch_name)
    arch = architectures().get(name)
    if arch is None:
        return reported * _usual_cus_per_processor(name)
    # A runtime set to CU mode reports the CUs themselves.
    return reported if reported == arch.cu_count else reported * arch.cus_per_processor


def _usual_cus_per_processor(name: str) -> int:
    return 2 if _RDNA.fullmatch(name) else 1


def _age(name: str) -> tuple[str, int, str]:
    return name[:2], len(name), name


@cache
def _built_in() -> dict[str, Architecture]:
    return _read_folder(bundled("data", "architectures"))


def _read_folder(folder: Path, models: Mapping[str, Architecture] | None = None) -> dict[str, Architecture]:
    """A user's file can be `like` any of `models`, and a bundled one like one that sorts before it."""
    found: dict[str, Architecture] = {}
    for path in sorted(folder.glob("[!.]*.json")):
        data = read_json(path) if models else json.loads(path.read_bytes())
        try:
            arch = _read(canonical_name(path.stem), data, models or found)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        found[arch.name] = arch
    return found


def _read(name: str, data: object, models: Mapping[str, Architecture]) -> Architecture:
    given = read_fields(data)
    if "like" in given:
        like = given.pop("like")
        if canonical_name(like) not in models:
            raise unknown("like", like, models)
        # A relative has the same instructions and limits, but is another card.
        arch = models[canonical_name(like)]
        card = ("product", "other_cards", "cards", *CARD_FIELDS)
        arch = replace(arch, name=name, **{each: getattr(CPU, each) for each in card})
    elif "vendor" in given:
        arch = Architecture(name, given["vendor"], cus_per_processor=_usual_cus_per_processor(name))
    else:
        raise InputError('needs a "vendor" (amd or nvidia), or "like" and the name of an architecture')
    if given.get("processor") is not None:
        figures = (asdict(arch.processor) if arch.processor else {}) | given["processor"]
        if missing := [figure.name for figure in fields(Processor) if figure.name not in figures]:
            raise InputError(f"processor lacks {', '.join(missing)}")
        given["processor"] = Processor(**figures)
    cards = given.pop("cards", [])
    arch = replace(arch, **given)
    product = {each: getattr(arch, each) for each in CARD_FIELDS}
    arch = replace(arch, cards=tuple(Card(**product | card) for card in cards))
    if not re.fullmatch(r"gfx[0-9a-f]+" if arch.vendor == "amd" else r"sm_\d+", name):
        example = "gfx1150.json" if arch.vendor == "amd" else "sm_86.json"
        raise InputError(f"the file's name has to be the compiler's name for the target, such as {example}")
    if arch.wave_size is None and (arch.instructions or arch.processor):
        raise InputError("instructions and processor need a wave_size")
    return arch
