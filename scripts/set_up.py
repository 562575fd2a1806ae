"""Makes a virtual environment with the workbench in it. `make lab` and `make test` call this.

usage: set_up.py FOLDER [EXTRA...]

A torch that the calling Python already has is shared with the environment and never replaced: ROCm's
build, or one made for an older driver, is not the one that pip would fetch.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parent.parent

_ASK_TORCH = "import json, torch; print(json.dumps([torch.__path__[0], torch.version.cuda]))"
_ASK_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"


class Torch(NamedTuple):
    folder: str
    cuda: str | None


def find_torch(python: str | Path) -> Torch | None:
    done = subprocess.run([python, "-c", _ASK_TORCH], capture_output=True, text=True)
    return Torch(*json.loads(done.stdout.splitlines()[-1])) if done.returncode == 0 else None


def find_gpu() -> str | None:
    if (
        shutil.which("nvidia-smi")
        and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    ):
        return "nvidia"
    return "amd" if Path("/dev/kfd").exists() else None


def gpu_packages(gpu: str | None, torch: Torch | None) -> tuple[list[str], str]:
    """What to install beyond the workbench itself, and what to tell the user."""
    if gpu == "nvidia" and torch is None:
        return [f"{PROJECT}[cuda]"], ""
    if gpu == "nvidia" and torch is not None and torch.cuda:
        return [f"cuda-bindings=={torch.cuda.partition('.')[0]}.*", "nvidia-ml-py"], ""
    if gpu == "amd" and torch is not None:
        return [], ""  # ROCm's torch has brought its own Triton.
    compilers = [] if torch is not None and torch.cuda else [f"{PROJECT}[compilers]"]
    if gpu == "amd":
        return (
            compilers,
            "There is an AMD GPU, but no PyTorch. Install its ROCm build, and run `make clean lab`.",
        )
    if gpu == "nvidia":
        return compilers, "There is an NVIDIA GPU, but your PyTorch has no CUDA. It was left as it is."
    return compilers, ""


def install(python: Path, requirements: list[str]) -> bool:
    arguments = [part for name in requirements for part in (["-e", name] if name.startswith("/") else [name])]
    return subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments]).returncode == 0


def main(folder: Path, extras: list[str]) -> None:
    python = folder / "bin" / "python"
    if not python.exists() and subprocess.run([sys.executable, "-m", "venv", folder]).returncode:
        shutil.rmtree(folder / "bin", ignore_errors=True)
        sys.exit("Cannot make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    torch = find_torch(python)
    if torch is None and (torch := find_torch(sys.executable)) is not None:
        site = Path(subprocess.check_output([python, "-c", _ASK_SITE], text=True).strip())
        (site / "your_torch.pth").write_text(
            f"import site; site.addsitedir({str(Path(torch.folder).parent)!r})\n"
        )

    print(f"Installing the workbench in {folder}", file=sys.stderr)
    if not install(python, [f"{PROJECT}[{','.join(extras)}]" if extras else str(PROJECT)]):
        sys.exit("Cannot install the workbench; pip's reasons are above.")
    packages, note = gpu_packages(find_gpu(), torch)
    if packages and not install(python, packages):
        note = "The GPU packages could not be installed, for the reasons above. `make clean lab` tries again."
    if note:
        print(f"{note} Until then the workbench runs on the CPU.", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
