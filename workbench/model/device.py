"""A processor, as the machine that has it sees it."""

from dataclasses import dataclass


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
    """PyTorch's number for it, among the visible devices."""
    uid: str = ""
    """The same in every process, whichever devices are visible."""

    def __str__(self) -> str:
        return self.name if self.kind == "cpu" else f"{self.name} ({self.arch}, {self.cu_count} CUs)"
