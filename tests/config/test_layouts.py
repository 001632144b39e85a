import random

import pytest

from megazero.errors import UsageError
from tests.config.runs import config, parse, refusal


@pytest.mark.parametrize(
    ("flags", "world_size", "grid"),
    [
        ("--tp 2 --pp 3", None, (2, 3, 1)),
        ("--tp 2 --dp 3", None, (2, 1, 3)),
        ("--tp 2 --nproc 6", None, (2, 1, 3)),
        ("--tp 2 --nproc 6", 6, (2, 1, 3)),
        ("--pp 2", 8, (1, 2, 4)),
        ("--zero-stage 1 --zero-shard-size 2", None, (1, 1, 2)),
        ("--tp 6 --num-key-value-heads 2 --pp 5", None, (6, 5, 1)),
    ],
)
def test_data_parallel_size_is_what_is_left_of_the_world(flags, world_size, grid):
    layout = config(flags, world_size=world_size).layout
    assert (layout.tensor, layout.pipeline, layout.data) == grid


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--tp 8", "by --tensor-model-parallel-size 8; use 1, 2, 3, 4, 6 or 12"),
        ("--tp 3 --num-key-value-heads 2", "2 neither divides nor is divisible by"),
        ("--num-key-value-heads 5", "12 is not divisible by --num-query-groups 5"),
        ("--tp 4 --ffn-hidden-size 50", "--ffn-hidden-size 50 is not divisible"),
        ("--tp 4 --vocab-size 3", "the vocabulary of 3 is smaller"),
        ("--tp 3 --sequence-parallel", "--micro-batch-size 2 x --seq-length 16 tokens"),
        ("--pp 13", "use at most 12 stages"),
        ("--pp 4 --num-virtual-stages-per-pipeline-rank 4", "use at most 3 chunks"),
        ("--dp 3 --global-batch-size 9", "a global batch of 6 or 12, or a micro-batch of 1 or 3"),
        ("--dp 4 --zero-stage 1 --zero-shard-size 3", "size 4; use 1, 2 or 4"),
        ("--zero-shard-size 2", "--zero-shard-size needs --zero-stage 1, 2 or 3"),
        ("--offload-optimizer", "--offload-optimizer needs --zero-stage 1, 2 or 3"),
        ("--offload-param --zero-stage 2", "--offload-param needs --zero-stage 3, not 2"),
        ("--max-position-embeddings 8", "--seq-length 16 is more than the model's 8 positions"),
        ("--use-rotary-position-embeddings --kv-channels 7", "rotated in pairs"),
        ("--order tp-pp", "must name tp, dp and pp once each"),
        ("--tp 2 --nproc 3", "the world size 3 is not divisible"),
        ("--dp 2 --nproc 3", "= 2, but the world size is 3"),
    ],
)
def test_impossible_layout_is_refused_with_the_numbers(flags, problem):
    assert problem in refusal(flags)


def test_nproc_must_agree_with_the_launcher():
    assert "which has started 4 ranks" in refusal("--nproc 2", world_size=4)


def test_refusal_ends_with_the_nearest_layout():
    assert refusal("--tp 8 --global-batch-size 2 --pp 2 --lr fast").endswith(
        "A layout that works on 16 ranks: --tensor-model-parallel-size 4 "
        "--pipeline-model-parallel-size 2 --data-parallel-size 2 --micro-batch-size 1"
    )


def test_no_layout_is_suggested_where_none_works():
    assert "A layout" not in refusal("--tp 13 --global-batch-size 2")


def test_suggested_layout_works_when_added_to_the_command_line():
    pick = random.Random(0).choice
    schedules = [
        "--pipeline-schedule gpipe",
        "--pipeline-schedule interleaved",
        "--num-virtual-stages-per-pipeline-rank 4",
        "--num-layers-per-virtual-pipeline-stage 1",
    ]
    suggestions = 0
    for _ in range(300):
        world = pick([1, 2, 3, 4, 6, 8, 12, 24])
        flags = (
            f"--tp {pick([1, 2, 3, 5, 8])} --pp {pick([1, 2, 3, 7])} "
            f"--num-layers {pick([2, 5, 12])} "
            f"--num-key-value-heads {pick([1, 2, 3, 12])} --global-batch-size {pick([2, 9, 24])} "
            f"--zero-stage {pick([0, 1, 3])} {pick(['', '--sequence-parallel'])} "
            f"{pick(['', '--zero-shard-size 4', '--offload-param', '--dp 5'])} " + pick(schedules)
        )
        try:
            parse(flags, world_size=world)
        except UsageError as error:
            _, offered, layout = str(error).partition("A layout that works on")
            if offered:
                suggestions += 1
                mended = config(f"{flags} {layout.partition(':')[2]}", world_size=world)
                assert mended.layout.world_size == world
    assert suggestions > 150
