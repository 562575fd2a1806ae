"""Running a compiler or a disassembler as a program."""

import errno
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from workbench.model.errors import DISK_FULL, one_line
from workbench.toolchains.cache import CompileError, CompilerCrashError

_STEP_KILLED = re.compile("signal terminated program|failed due to signal|out of memory|memory exhausted")
"""What gcc and clang say when a step of theirs was killed or ran out of memory."""


def run_tool(command: Sequence[str | Path], cwd: Path | None = None, shorten: str = "") -> str:
    """The program's standard output. Its failure becomes a CompileError or a CompilerCrashError.

    `shorten` is the start of the source files' paths, which a CompileError's message leaves out.
    """
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        passing = error.errno == errno.EAGAIN  # The machine has too many processes.
        raise (CompilerCrashError if passing else CompileError)(
            f"cannot run {name}: {error.strerror}"
        ) from None
    if done.returncode < 0:
        raise CompilerCrashError(f"{name} died of {signal_name(-done.returncode)}. {diagnosis(done.stderr)}")
    if done.returncode:
        for code in DISK_FULL:  # A full disk must not be recorded as the kernel's fault.
            if os.strerror(code) in done.stderr:
                raise OSError(code, os.strerror(code))
        if _STEP_KILLED.search(done.stderr):
            raise CompilerCrashError(diagnosis(done.stderr))
        raise CompileError(
            diagnosis(done.stderr.replace(shorten, "")) or f"{name} exited with {done.returncode}"
        )
    return done.stdout


def diagnosis(log: str) -> str:
    """The first error in a compiler's log, or else the log's end."""
    lines = [line for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b", line, re.I)]
    errors = errors or [line for line in lines if "error" in line.lower()]
    return one_line(errors[0] if errors else " ".join(lines[-3:]))


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
