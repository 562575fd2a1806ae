import re
import runpy
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

import workbench

SET_UP = runpy.run_path(Path(__file__).parents[1] / "scripts" / "set_up.py")
Torch = SET_UP["Torch"]
PROJECT = tomllib.loads((SET_UP["PROJECT"] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("gpu", "torch", "packages", "note"),
    [
        ("nvidia", None, ["[cuda]"], ""),
        ("nvidia", Torch("there", "12.8"), ["cuda-bindings==12.*", "nvidia-ml-py"], ""),
        ("nvidia", Torch("there", None), ["[compilers]"], "has no CUDA"),
        ("amd", Torch("there", None), [], ""),
        ("amd", None, ["[compilers]"], "Install its ROCm build"),
        (None, None, ["[compilers]"], ""),
    ],
)
def test_torch_is_installed_only_for_an_nvidia_gpu_that_has_none(gpu, torch, packages, note):
    chosen, said = SET_UP["gpu_packages"](gpu, torch)
    assert [name.removeprefix(str(SET_UP["PROJECT"])) for name in chosen] == packages
    assert note in said
    assert bool(note) == bool(said)


def test_the_version_is_the_same_in_the_package_its_metadata_and_the_changelog():
    assert PROJECT["version"] == workbench.__version__
    headings = re.findall(r"^## (\d.*)", (SET_UP["PROJECT"] / "CHANGELOG.md").read_text(), re.M)
    assert headings[0] == workbench.__version__


def test_the_conda_environment_has_every_dependency_with_the_same_bound():
    *conda, pip = yaml.safe_load((SET_UP["PROJECT"] / "environment.yml").read_text())["dependencies"]
    assert set(PROJECT["dependencies"]) <= {*conda, *pip["pip"]}


def test_the_cuda_extra_needs_a_torch_whose_triton_is_accepted_and_that_pins_cuda_bindings():
    (torch,) = (r for r in map(Requirement, PROJECT["optional-dependencies"]["cuda"]) if r.name == "torch")
    assert list(torch.specifier.filter(["2.8.0", "2.9.1", "2.10.0"])) == ["2.10.0"]
