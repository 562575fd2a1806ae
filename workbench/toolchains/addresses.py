"""Pointing a launch's finished arguments at other memory, which costs far less than making them again."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

_ALIGNMENT = 128
"""The driver reads and writes tensor maps only where they are aligned."""


def aligned_buffer(content: bytes) -> Any:
    room = ctypes.create_string_buffer(len(content) + _ALIGNMENT)
    buffer = (ctypes.c_char * len(content)).from_buffer(room, -ctypes.addressof(room) % _ALIGNMENT)
    buffer.raw = content
    return buffer


@dataclass
class Addresses:
    """The places in a launch's arguments that hold an operand's address, by that operand's name."""

    replace_in_map: Callable[[int, int], None]
    pointers: list[tuple[str, ctypes.c_uint64]] = field(default_factory=list)
    tensor_maps: list[tuple[str, int]] = field(default_factory=list)
    _last: Mapping[str, int] = field(default_factory=dict)

    def move(self, addresses: Mapping[str, int]) -> None:
        last, self._last = self._last, {}  # Should the driver refuse one, none is taken to be in place.
        for name, pointer in self.pointers:
            pointer.value = addresses[name]
        for name, tensor_map in self.tensor_maps:
            if addresses[name] != last.get(name):
                self.replace_in_map(tensor_map, addresses[name])
        self._last = addresses
