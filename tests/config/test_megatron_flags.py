"""Flags of Megatron's own test configurations train, and compute what one process does."""

import os

import pytest

from megazero import cli
from megazero.config.flag import dashed
from megazero.config.foreign_flags import REFUSED
from megazero.config.layout import local_layout
from megazero.config.miniature import miniature
from megazero.config.parse import parse_run
from tests.config.runs import config, parse, refusal, reloaded
from tests.ranks import run_ranks
from tests.training.harness import GPT, RUN, assert_agree, assert_identical, train, train_each

HINTS = [
    "--dist-ckpt-optim-fully-reshardable",
    "--verify-integrity",
    "--async-strategy mcore",
    "--async-ckpt-use-cpu-shm",
    "--test-mode",
    "--overlap-p2p-communication-warmup-flush",
    "--use-te-activation-func",
    "--fused-single-qkv-rope",
    "--disable-tp-comm-bulk-wgrad",
    "--no-ckpt-fully-parallel-load",
    "--inprocess-restart",
    "--log-memory-interval 5",
]
ENDS = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
EIGHT_CHUNKS = f"--num-layers 6 --pp 4 --num-layers-per-virtual-pipeline-stage 1 {ENDS}"


def test_hints_get_a_notice_each_and_change_no_bit():
    notices = parse(" ".join(HINTS)).notices
    assert [notice.split()[0] for notice in notices] == [hint.split()[0] for hint in HINTS]
    ((hinted, plain),) = run_ranks(1, train_each, f"{GPT} {' '.join(HINTS)}", GPT)
    assert_identical(hinted, plain)


@pytest.fixture(scope="module")
def six_layers():
    return run_ranks(1, train, f"{GPT} --num-layers 6")[0]


def test_layouts_in_megatrons_spelling_equal_one_process(six_layers):
    layouts = (
        "--pp 4 --enable-zbh1-pipeline",
        "--use-distributed-optimizer --num-distributed-optimizer-instances 2",
        EIGHT_CHUNKS,
        f"{EIGHT_CHUNKS} --recompute-granularity full --zero-stage 3 --offload-optimizer",
    )
    for runs in run_ranks(4, train_each, *(f"{GPT} --num-layers 6 {own}" for own in layouts)):
        for steps in runs:
            assert_agree(steps, six_layers)


@pytest.mark.parametrize("untied", ["", "--untie-embeddings-and-output-weights"])
def test_stages_without_a_block_equal_one_process_under_each_schedule(untied):
    model = f"{GPT} --num-layers 1 {untied}"
    schedules = ("1f1b", "gpipe", "zero-bubble")
    layouts = (f"{model} --pp 3 {ENDS} --pipeline-schedule {name}" for name in schedules)
    (reference,) = run_ranks(1, train, model)
    for runs in run_ranks(3, train_each, *layouts):
        for steps in runs:
            assert_agree(steps, reference)


def pretrain_in(folder, flags):
    os.chdir(folder)
    return cli.main(f"pretrain {RUN} {GPT} {flags}".split())


def test_a_stage_without_a_block_evaluates_saves_and_resumes_on_one_rank(tmp_path):
    run = "--num-layers 1 --save run --load run --train-iters 2 --eval-iters 1 --eval-interval 1"
    first = f"{run} --pp 3 {ENDS} {' '.join(HINTS)} --exit-interval 1 --log-layer-grad-norms"
    assert run_ranks(3, pretrain_in, tmp_path, f"{first} --log-interval 1") == [0, 0, 0]
    assert run_ranks(1, pretrain_in, tmp_path, run) == [0]
    assert sorted(path.name[-1] for path in tmp_path.glob("run/iter_*")) == ["1", "2"]


def test_the_embedding_and_the_loss_count_as_layers(tmp_path):
    run = parse(EIGHT_CHUNKS)
    assert (run.config.layout.schedule, run.config.layout.chunks) == ("interleaved", 2)
    assert run.notices == ()
    assert reloaded(run, tmp_path).config == run.config
    assert "use at most 8 stages" in refusal(f"--num-layers 6 --pp 9 {ENDS}")


def test_verify_keeps_stages_without_a_block():
    run = config(EIGHT_CHUNKS)
    assert miniature(run, local_layout(run.layout), 2).model.num_layers == 6


@pytest.mark.parametrize(
    "flags", [EIGHT_CHUNKS, "--num-layers 6 --num-distributed-optimizer-instances 2"]
)
def test_a_plan_keeps_these_layouts(flags, tmp_path):
    model, file = f"{RUN} {GPT} --num-layers 6 --bf16", tmp_path / "best.yaml"
    assert cli.main(f"plan {model} {flags} --gpus 4 --gpu h200 --output {file}".split()) == 0
    layout = parse_run(f"{model} --topology {file}".split(), world_size=4).config.layout
    if flags == EIGHT_CHUNKS:
        assert (layout.pipeline, layout.chunks) == (4, 2)
    else:
        assert layout.zero.shard_size * 2 == layout.data


def test_optimizer_instances_divide_the_replicas():
    instances = "--num-distributed-optimizer-instances"
    zero = config(f"--dp 6 {instances} 3").layout.zero
    assert (zero.stage, zero.shard_size) == (1, 2)
    assert config(f"{instances} 1") == config()
    assert "data-parallel size 6; use 1, 2, 3 or 6" in refusal(f"--dp 6 {instances} 4")


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--fp4-format e2m1", "use --bf16"),
        ("--moe-token-dropping", "no token is ever dropped"),
        ("--softmax-type learnable", "has a plain softmax"),
        ("--cpu-offloading-num-layers 2", "--recompute-granularity"),
        ("--lion-beta1 0.9", "--optimizer adam"),
        ("--use-checkpoint-args", "settings.json"),
        ("--rl-use-sequence-packing", "no reinforcement learning"),
        ("--exit-signal SIGUSR2", "send one of them"),
    ],
)
def test_a_refusal_fits_its_flag(flag, advice):
    message = refusal(flag)
    assert message.startswith(f"{flag.split()[0]} is refused: ")
    assert advice in message


def test_every_refusal_says_what_to_do():
    remedies = ("use ", "leave ", "--", "`megazero ", "give ", "send ")
    lacking = [dashed(f.name) for f in REFUSED if not any(word in f.help for word in remedies)]
    assert lacking == []
