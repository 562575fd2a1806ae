"""A folder with a changed copy of a built-in family's source, as a family."""

import shutil

import pytest

import workbench
from workbench.cli.main import run
from workbench.families.registry import builtin_family, load_family
from workbench.families.spaces import expand
from workbench.model.architecture import architecture
from workbench.model.columns import BUILD_STATS
from workbench.model.paths import bundled
from workbench.sweeps.cell_details import command_for

pytestmark = pytest.mark.usefixtures("quick_sweeps")

ONE_TILE = {"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "micro_n": 16}


@pytest.fixture
def copy_with(write):
    """A folder that has only the file that changed."""
    return lambda line: (
        write("mine/gemm.c", f"{line}\n{bundled('kernels', 'cpu', 'gemm.c').read_text()}").parent
    )


def test_the_copy_is_what_is_compiled_and_with_no_build_the_table_is_still_that_of_builds(
    copy_with, db, capfd
):
    options = "--problems 8x8x8 --max-instances 1 --compile-only"
    assert run(["sweep", "--family", str(copy_with("#error mine")), "--db", str(db), *options.split()]) == 1
    out, err = capfd.readouterr()
    assert "#error mine" in err
    assert out.splitlines() == [",".join(["kernel", "arch", *BUILD_STATS, "shapes"])]


def test_its_results_say_so_and_lead_back_to_it_after_it_has_gone(copy_with, db):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    from workbench.runtime.kernels import picked_kernel

    folder = copy_with("/* mine */")
    results = workbench.sweep("48x64x64", ONE_TILE, family=folder, db=db, progress=False)
    shutil.rmtree(folder)
    row = results.best(vendor=False).iloc[0]
    assert "1 row of cpu came from a changed copy of its source" in str(results)
    assert workbench.inspect_kernel(results, row["kernel"]).note == ""

    again = command_for(row).partition("--family=")[2].split()[0]
    policy = workbench.fit_policy(results, "table", vendor=False)
    picked = picked_kernel(policy, None, workbench.Problem(48, 64, 64, "fp32"), torch.device("cpu"))
    assert [each.sources.text("gemm.c")[:10] for each in (load_family(again), picked.family)] == [
        "/* mine */"
    ] * 2


def test_an_unchanged_copy_is_the_family_itself_and_another_folder_is_refused(tmp_path, monkeypatch):
    same = shutil.copytree(bundled("kernels", "hopper"), tmp_path / "cpu")
    assert load_family(same).source_hash == builtin_family("hopper").source_hash
    monkeypatch.chdir(tmp_path)
    assert (load_family("cpu").name, load_family("./cpu").name) == ("cpu", "hopper")
    with pytest.raises(workbench.InputError, match="holds no source of a built-in family"):
        load_family(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "newer", "arch", "dtype"),
    [
        ("cpu", "gemm.c", "offsets", "cpu", "fp32"),
        ("ck_tile", "operators.hpp", "offsets", "gfx942", "fp16"),
        ("triton", "gemm.py", "MAX_EXPERTS", "gfx942", "fp16"),
    ],
)
def test_a_copy_from_another_version_is_refused_with_what_to_do(write, name, file, newer, arch, dtype):
    """Like release 0.1's, it lacks something that today's Python gives it. Launched, it would crash."""
    family = load_family(
        write(f"old/{file}", bundled("kernels", name, file).read_text().replace(newer, "x")).parent
    )
    arch, spec = architecture(arch), family.spec(workbench.Problem(64, 64, 64, dtype))
    with pytest.raises(
        workbench.InputError, match=f"{file} is from another version .*{newer}.*kernels/{name}"
    ):
        family.build_inputs(next(config for config, _ in expand(family, None, arch, spec)), arch, spec)
