"""Reading grouped GEMMs from tables, suites and options."""

import pandas as pd
import pytest

from workbench import InputError, Problem, load_problems

HEADER = "M,N,K,Experts,Experts per token,routing\n"


def test_a_table_mixes_dense_and_grouped_rows_and_adds_up_repeats():
    rows = (
        '16,8,4,,,\n16,8,4,4,2,\n16,8,4,4,2,Skewed\n32,8,4,4,2,uniform\n16,8,4,3,1,"[9, 0, 7]"\n16,8,4,0,,\n'
    )
    problems = load_problems([HEADER + rows, Problem(16, 8, 4, experts=3, routing=[9, 0, 7])])
    assert problems == [
        Problem(16, 8, 4),
        Problem(16, 8, 4, experts=4, experts_per_token=2),
        Problem(32, 8, 4, experts=4, experts_per_token=2, routing="uniform"),
        Problem(16, 8, 4, experts=3, routing=[9, 0, 7]),
    ]
    assert [problem.weight for problem in problems] == [2, 2, 1, 2]


def test_a_record_and_a_frame_may_hold_the_rows_as_a_list():
    record = {"M": 8, "N": 2, "K": 2, "experts": 2, "routing": [3, 5]}
    assert load_problems(record) == load_problems(pd.DataFrame([record])) == [Problem(**record)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("16,8,4,2,2,9+6", "line 2: routing's rows sum to 15, not to M=16"),
        ("16,8,4,4,2,9+7+0+0", "line 2: routing gives one expert 9 rows.*only 8 tokens"),
        ("15,8,4,4,2,", "line 2: M=15 is not a multiple of experts_per_token=2"),
        ("16,8,4,4,2,zipf", "line 2: routing must be skewed or uniform"),
        ("16,8,4,-4,,", "line 2: experts must be a whole number"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(row, cause):
    with pytest.raises(InputError, match=cause):
        load_problems(HEADER + row)


def test_a_routing_without_experts_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="read as dense, with no number above 1 under 'experts'"):
        assert load_problems(HEADER + "16,8,4,,2,") == [Problem(16, 8, 4)]
    with pytest.raises(InputError, match="no problem is grouped"):
        load_problems("16x8x4", routing="uniform")


def test_options_group_shapes_and_replace_a_suites_routing():
    given = {"experts": 3, "experts_per_token": 2, "routing": "8,0,8"}
    assert load_problems("16x8x4", **given) == [Problem(16, 8, 4, **given)]
    moe = load_problems("moe", routing="uniform", dtype="fp8_block")
    assert {(problem.routing, problem.dtype) for problem in moe} == {("uniform", "fp8_block")}
    assert {problem.tokens for problem in moe} == {16, 128, 1024, 8192}
    assert not any(problem.routing for problem in load_problems("moe", experts=1))


@pytest.mark.parametrize(
    ("columns", "cells", "grouping", "note"),
    [
        ("experts,top_k", "8,2", (8, 2), "'top_k' as experts_per_token"),
        ("Experts,num_experts_per_tok", "8,4.0", (8, 4), "as experts_per_token"),
        ("experts,experts_per_token,topk", "8,4,2", (8, 4), None),
        ("num_experts,topk", "8,2", (1, 1), "read as dense, without 'num_experts' and 'topk'"),
        ("n_routed_experts", "8", (1, 1), "give columns named experts"),
        ("num_local_experts,top_k", "1,all", (1, 1), None),
    ],
)
def test_other_tools_names_for_the_experts_are_never_ignored_in_silence(
    columns, cells, grouping, note, recwarn
):
    problems = load_problems(f"M,N,K,{columns}\n64,32,32,{cells}")
    assert [(each.experts, each.experts_per_token) for each in problems] == [grouping]
    assert [note in each for each in problems.notes] == [True] * bool(note)
    assert len(recwarn) == bool(note)
