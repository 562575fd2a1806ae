import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench import InputError, Problem, load_problems
from workbench.formats.kinds import GROUPED

TWO = [Problem(16, 7168, 2048), Problem(4096, 4096, 64)]


@pytest.mark.parametrize(
    "source",
    [
        "16x7168x2048,4096x4096x64",
        "16 X 7168 X 2048\n\n# large\n4096x4096x64\n",
        [(16, 7168, 2048), "4096x4096x64"],
        np.array([[16, 7168, 2048], [4096, 4096, 64]]),
        pd.DataFrame({"k": [2048, 64], "M": [16.0, 4096.0], "N": [7168, 4096], "name": [None, None]}),
        {"problems": [{"M": 16, "N": 7168, "K": 2048}, {"M": 4096, "N": 4096, "K": 64}]},
        "M\tN\tK\n16\t7,168\t2,048\n4,096\t4,096\t64",
    ],
)
def test_sources_in_memory(source):
    assert load_problems(source) == TWO


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "text",
    [
        "M,N,K\r\n16,7168,2048\r\n4096,4096,64\r\n",
        'Shapes to tune\n\n k ; m ; n\n2048;16;"7,168"\n;;\n64;4096.0;4096\n',
        '// ours\n{"problems": [{"M": 16, "N": 7168, "K": 2048}, {"m": 4096, "n": 4096, "k": 64,},]}',
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "shapes").write_bytes(text.encode(encoding))
    assert load_problems(tmp_path / "shapes") == TWO


def test_options_carry_over_and_duplicates_add_their_weights():
    (problem,) = load_problems(
        "M,N,K,dtype,layout,bias,count,name\n" + "1,2,3,torch.float16,RRR,True,4,qkv\n" * 2
    )
    assert problem == Problem(1, 2, 3, "fp16", "rrr", d_operands=("bias",))
    assert (problem.weight, problem.name) == (8, "qkv")
    assert load_problems(problem, dtype="bf16")[0].out_dtype == "bf16"
    assert eval(repr(problem)) == problem


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("0x1x1", "M must be a whole number from 1"),
        ("1x-4x1", "N must be a whole number from 1"),
        ("1x2x3,4x5", "'4x5' is not a shape"),
        ((1, 2, 3.5), "K must be"),
        ((1, 2), "a shape is"),
        ("densest", "is not a file, a suite .batched"),
        ("missing_4x4x4.csv", "not a file"),
        ("M,N,K\n1,2,3\n4,096,5,6", "line 3: 4 values under 3 columns"),
        ("M;N;K\n4.096;1;1", "line 2: M is '4.096'"),
        ("M,N,K,groups\n1,2,3,8", GROUPED),
        ("M,N,K,activation\n1,2,3,relu\n1,3,3,swiglu", "line 3: swiglu needs an even N"),
        ('[{"M": 1, "N": 3, "K": 3, "activation": "swiglu"}]', "problem 1: swiglu needs an even N"),
        ("M,N,K,activation\n1,2,3,gleu", "line 2: unknown activation 'gleu'; accepted: gelu"),
        ("M,N,K,accumulate\n1,2,3,maybe", "line 2: accumulate cannot be 'maybe'"),
        ("M,N,K,batch\n1,2,3,0", "line 2: batch must be a whole number"),
        ("M,N,K,dtype\n1,2,3,fp7", "line 2: unknown dtype 'fp7'; accepted: fp32"),
        ("name,M,N,K\nqkv,1,2,3\nTotal,1,2,3", "line 3: this looks like a row of totals"),
        ([], "no problems in the empty list"),
    ],
)
def test_bad_input_is_named(source, message):
    with pytest.raises(InputError, match=message):
        load_problems(source)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.text('MNKx,;\t\n "{}[]:0123456789.-', max_size=40))
def test_any_text_is_read_or_refused_in_one_line(text):
    try:
        outcome = all(problem.flops > 0 for problem in load_problems("M,N,K\n" + text))
    except InputError as error:
        outcome = "\n" not in str(error)
    assert outcome


def test_the_options_replace_the_sources_own():
    source = [Problem(8, 16, 32, "fp16", activation="relu", batch=2), "8x64x32"]
    options = {"batch": 4, "activation": "swiglu", "accumulate": True, "out_dtype": "fp32"}
    assert load_problems(source, dtype="bf16", **options) == [
        Problem(8, n, 32, "bf16", **options) for n in (16, 64)
    ]
    assert load_problems(source)[0] == source[0]
    assert load_problems(source, activation="", batch=1)[0] == Problem(8, 16, 32, "fp16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swiglu"}, "swiglu needs an even N.*not 15"),
        ({"activation": "tanh"}, "unknown activation 'tanh'"),
        ({"batch": 0}, "batch must be a whole number"),
        ({"accumulate": "false"}, "accumulate must be True or False"),
        ({"dtype": "fp8", "out_dtype": "fp32"}, "unknown out_dtype for fp8"),
    ],
)
def test_an_option_that_a_problem_cannot_have_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_problems("8x15x32", **options)
