import os

import pytest

import workbench
from workbench import InputError
from workbench.families.registry import load_family

pytestmark = pytest.mark.usefixtures("quick_sweeps")

PLAIN = 'DEVICE = "cpu"\n{}\ndef gemm(a, b, out, **config):\n    out[...] = a @ b.T\n'
WITH_HELPER = """
    from pathlib import Path
    import eager

    DEVICE = "cpu"
    SOURCES = ["scale.txt"]

    def gemm(a, b, out):
        from lib import lazy
        scale = float(Path(__file__).with_name("scale.txt").read_text())
        out[...] = a @ b.T * (eager.SCALE * lazy.SCALE * scale)
"""


@pytest.fixture
def project(write):
    def project(folder, name="kernel.py", scale=1):
        write(f"{folder}/eager.py", "SCALE = 1")
        write(f"{folder}/lib/lazy.py", f"SCALE = {scale}")
        write(f"{folder}/scale.txt", "1")
        write(f"{folder}/unrelated.py", "")
        return write(f"{folder}/{name}", WITH_HELPER)

    return project


def statuses(families, db, **options):
    rows = workbench.sweep("16x24x32", family=families, db=db, progress=False, **options).df
    return rows[rows["family"] != "vendor"].set_index("kernel")["status"].to_dict()


def test_the_hash_covers_imports_and_declared_sources(project):
    kernel = project("one")
    before = load_family(kernel)
    assert set(before.sources.files) == {"kernel.py", "eager.py", "lib/lazy.py", "scale.txt"}
    for edited, counts in (("unrelated.py", False), ("lib/lazy.py", True)):
        with (kernel.parent / edited).open("a") as file:
            file.write("\n")
        assert (load_family(kernel).source_hash != before.source_hash) == counts


def test_an_edit_after_the_sweep_has_begun_changes_nothing(project, db):
    kernel = project("one")
    family = load_family(kernel)
    (kernel.parent / "lib/lazy.py").write_text("SCALE = 2")
    (kernel.parent / "scale.txt").write_text("2")
    assert statuses(family, db) == {"kernel.py": "ok"}
    assert statuses(kernel, db) == {"kernel.py": "mismatch"}


def test_two_files_keep_their_own_modules_of_the_same_name(project, db):
    kernels = [project("a", "right.py"), project("b", "wrong.py", scale=2), project("c", "also.py")]
    assert statuses(kernels, db) == {"right.py": "ok", "wrong.py": "mismatch", "also.py": "ok"}


def test_the_file_is_never_imported_in_the_callers_process(write, db, tmp_path):
    kernel = write(
        "k.py", PLAIN.format(f"import os; print(os.getpid(), file=open({str(tmp_path / 'pids')!r}, 'a'))")
    )
    assert statuses(kernel, db) == {"k.py": "ok"}
    assert str(os.getpid()) not in (tmp_path / "pids").read_text().split()


def test_prepare_aliases_dtypes_and_a_list_of_configs(write, db):
    kernel = write(
        "k.py",
        """
        import numpy as np

        DEVICE = "cpu"
        DTYPES = ["bfloat16"]
        SPACE = [{"BLOCK_M": 4, "unroll": 1}, {"BLOCK_M": 8, "unroll": 2}]
        ALIASES = {"tile_m": "BLOCK_M"}

        def prepare(problem, operands, *, BLOCK_M, unroll):
            b = operands.b.astype(np.float32).T
            def call():
                for i in range(0, problem.M, BLOCK_M):
                    operands.out[i : i + BLOCK_M] = operands.a[i : i + BLOCK_M].astype(np.float32) @ b
            return call
        """,
    )
    assert statuses(kernel, db) == {"k_tile_m=4_unroll=1": "ok", "k_tile_m=8_unroll=2": "ok"}
    assert set(workbench.open_results(db).df["dtype"]) == {"bf16"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def gemm(a, b, out): pass", "it sets no DEVICE"),
        ('DEVICE = "cpu"', "must define gemm"),
        ("x = 1\n1 / 0", "line 2: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        (PLAIN.format('SPACE = {"status": [1]}'), "name of a result column"),
        (PLAIN.format('SPACE = {"x": []}'), "x has no values"),
        (PLAIN.format('SPACE = {"x": [object()]}'), "SPACE holds"),
        (PLAIN.format('DTYPES = ["fp7"]'), "unknown DTYPES entry 'fp7'"),
        (PLAIN.format('SOURCES = ["gone.cu"]'), "no such file"),
        ('DEVICE = "cpu"\nSPACE = {"x": [1]}\ndef gemm(a, b, out): pass', "takes no such keyword"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(write, text, message):
    with pytest.raises(InputError, match=r"k\.py") as refusal:
        load_family(write("k.py", text))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "space", [{"v": [1, "1"]}, {"v": [None, "None"]}, {"a": ["x", "x_b=y"], "b": ["z", "y_b=z"]}]
)
def test_two_kernels_cannot_have_one_name(write, db, space):
    with pytest.raises(InputError, match=r"two kernels one name|would both be named"):
        statuses(write("k.py", PLAIN.format(f"SPACE = {space!r}")), db)
