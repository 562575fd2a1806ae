"""Taking the host functions out of CUDA sources, since NVRTC refuses them.

Device code cannot call a host function, so no kernel changes. What this misses is a compiler's error.
"""

import re
from collections.abc import Iterator

from workbench.toolchains.cache import Sources

HOST_HEADERS = (
    *("algorithm", "chrono", "cstring", "ctime", "fstream", "iomanip", "iostream", "memory", "random"),
    *("sstream", "stdexcept", "string", "vector", "string.h", "time.h", "sys/time.h", "unistd.h"),
    *("cublas_v2.h", "cublasLt.h", "torch/extension.h", "torch/types.h", "ATen/cuda/CUDAContext.h"),
)
"""Headers that as a rule only host functions need. NVRTC gets empty ones."""

_NOT_CODE = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|^[ \t]*#(?:\\\r?\n|[^\n])*', re.S | re.M
)
_FOR_THE_DEVICE = r"__global__|__device__|constexpr|[A-Z_]*DEVICE[A-Z_]*"
_OPENS_A_SCOPE = re.compile(r"\bnamespace\b[\w\s:]*$|\bextern\s*$")
_ENDS_A_SIGNATURE = re.compile(r"\)\s*(noexcept\s*)?(->[^(){};=]*)?$")
_IS_A_TYPE = re.compile(r"\b(struct|class|union)\s+(alignas|__align__|__attribute__|\w+\s*:[^:])")


def without_host_functions(sources: Sources) -> Sources:
    """Blanks the host functions out. The lines that remain keep their numbers, and so do all directives."""
    code = {name: data.decode("latin-1") for name, data in sources.files.items() if not name.endswith(".py")}
    macros = re.findall(rf"#\s*define\s+(\w+).*\b(?:{_FOR_THE_DEVICE})\b", "\n".join(code.values()))
    annotated = re.compile(rf"\b({'|'.join([_FOR_THE_DEVICE, *macros])})\b")
    return Sources({name: _blanked(text, annotated).encode("latin-1") for name, text in code.items()})


def _blanked(text: str, annotated: re.Pattern[str]) -> str:
    bare = _NOT_CODE.sub(lambda found: _blank(found[0]), text)
    if bare.count("{") != bare.count("}"):  # The branches of an #if each open a brace.
        return text
    for start, brace, end in _definitions(bare):
        head = bare[start:brace]
        if _ENDS_A_SIGNATURE.search(head) and not annotated.search(head) and not _IS_A_TYPE.search(head):
            text = text[:start] + _only_directives(text[start:end]) + text[end:]
    return text


def _definitions(bare: str) -> Iterator[tuple[int, int, int]]:
    """Where each definition at a namespace's level starts, opens its brace, and ends."""
    start = brace = depth = 0
    for found in re.finditer(r"[{};]", bare):
        if found[0] == "{" and (depth or not _OPENS_A_SCOPE.search(bare, start, found.start())):
            brace, depth = brace if depth else found.start(), depth + 1
        elif not depth:
            start = found.end()
        elif found[0] == "}" and not (depth := depth - 1):
            yield start, brace, found.end()
            start = found.end()


def _only_directives(text: str) -> str:
    kept = list(_blank(text))
    for found in (each for each in _NOT_CODE.finditer(text) if each[0].lstrip().startswith("#")):
        kept[found.start() : found.end()] = found[0]
    return "".join(kept)


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)
