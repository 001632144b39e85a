"""Values far beyond any real run are refused by name, with the limit."""

import json
from contextlib import suppress

import pytest

from megazero import cli
from megazero.config.flag import dashed
from megazero.config.flags import WORKING
from megazero.errors import UsageError
from tests.config.runs import BASE_FLAGS, config, parse, refusal
from tests.data.helpers import json_lines, read_dataset

WRITES = "--save run --metrics-file metrics.jsonl --tensorboard-dir events"
NUMERIC = [flag.name for flag in WORKING.values() if flag.kind.metavar in ("N", "X")]
PLAN = (
    "plan --num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 16 "
    "--vocab-size 101 --global-batch-size 4 --gpus 2 --gpu h200"
)


@pytest.mark.parametrize(
    ("flag", "limit"),
    [
        ("--train-iters 300e9", "10,000,000,000"),
        ("--global-batch-size 1e12", "16,777,216"),
        ("--hidden-size 1e6", "262,144"),
        ("--distributed-timeout-minutes 1e30", "1,000,000,000,000"),
        ("--num-layers 1e9", "10,000"),
        ("--ffn-hidden-size 1e9", "4,194,304"),
        ("--seq-length 1e12", "134,217,728"),
        ("--vocab-size 1e12", "2,147,483,647"),
        ("--micro-batch-size 1e9", "16,777,216"),
        ("--nproc 1e9", "1,048,576"),
        ("--make-vocab-size-divisible-by 1e12", "16,777,216"),
        ("--lr 1e300", "1e+38"),
        ("--log-interval 1e30", "9,223,372,036,854,775,807"),
    ],
)
def test_a_vast_value_is_refused_with_its_limit(flag, limit, refused):
    name, value = flag.split()
    message = refused(f"pretrain {BASE_FLAGS} {WRITES} {flag}")
    assert message == f"megazero: {name} must be at most {limit}, not '{value}'\n"


@pytest.mark.parametrize(
    ("flags", "named", "limit"),
    [
        ("--train-samples 1e15", "--train-samples", "1e+12"),
        ("--train-tokens 1e18", "--train-tokens", "1e+12"),
        ("--train-iters 1e9 --global-batch-size 1e6", "--train-iters 1000000000 x", "1e+12"),
        ("--step-batch-size-schedule 0:2 1K:99999999998", "--step-batch-size", "16,777,216"),
        ("--num-layers 1e4 --hidden-size 240000", "--hidden-size 240000", "1e+14"),
        ("--max-position-embeddings 1e15", "--max-position-embeddings", "1e+14"),
        ("--tp 1e4 --pp 1e4", "100,000,000 ranks", "1,048,576"),
        ("--rampup-batch-size 2 2 1e9 --global-batch-size 1e7", "--rampup-batch-size", "100,000"),
    ],
)
def test_values_that_are_vast_together_are_refused_with_the_limit(flags, named, limit):
    message = refusal(flags)
    assert named in message
    assert f"is {limit}" in message


@pytest.mark.parametrize("name", NUMERIC)
def test_no_size_of_a_number_gets_past_the_settings_as_a_crash(name):
    needed = "--fp16 --save s --load s --profile --position-embedding-type rope --pp 2"
    assert dashed(name) in refusal(f"{needed} {dashed(name)} 1e999")
    assert dashed(name) in refusal(f"{needed} {dashed(name)} {'9' * 5000}")
    for value in ("1e300", "9e18", "1e6", "1e-300"):
        with suppress(UsageError):
            parse(f"{needed} {dashed(name)} {value}")


def test_the_limit_itself_is_taken():
    run = config("--num-layers 10000 --lr 1e38 --global-batch-size 16777216")
    assert run.model.num_layers == 10_000
    assert run.learning_rate.peak == 1e38
    assert run.training.batch.final_size == 2**24


def test_a_timeout_that_means_never_is_cut_to_what_clocks_hold():
    minutes = config("--distributed-timeout-minutes 999999999").runtime.timeout_minutes
    assert 10 * 365 * 24 * 60 < minutes < 2**63 / 60e9


def test_a_dynamic_loss_scale_may_have_any_floor():
    assert config("--fp16 --min-loss-scale 1e-100").precision.loss_scale.minimum == 1e-100
    assert "from 1e-38 to 3e38" in refusal("--fp16 --loss-scale 1e-100")


def test_files_have_the_same_limits(refused, tmp_path):
    (tmp_path / "run.yaml").write_text("eval_iters: 1e30")
    (tmp_path / "ds.json").write_text(json.dumps({"train_batch_size": 1e12}))
    message = refused(f"pretrain {BASE_FLAGS} --config run.yaml --deepspeed_config ds.json")
    assert "run.yaml: eval_iters must be at most 9,223,372,036,854,775,807" in message
    assert "ds.json: train_batch_size must be at most 16,777,216" in message


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("doctor --nproc 1e9", "--nproc: must be at most 1,048,576"),
        (f"{PLAN} --gpus-per-node 1e12", "--gpus-per-node: must be at most 1,048,576"),
        (f"{PLAN} --teraflops 1e-300", "--teraflops: must be a number from 1e-30 to 1e30"),
        (f"{PLAN} --hidden-size 1e6 --output best.yaml", "--hidden-size must be at most 262,144"),
        (f"verify {BASE_FLAGS} --num-layers 1e9", "--num-layers must be at most 10,000"),
        ("preprocess --input a --output-prefix b --vocab-size 1e12", "at most 2,147,483,647"),
    ],
)
def test_other_commands_have_limits(command, problem, refused):
    assert problem in refused(command)


@pytest.mark.parametrize("figure", ["1e-30", "1e30"])
def test_a_plan_is_made_at_either_end_of_a_speeds_range(figure, capsys):
    speeds = ("teraflops", "memory-speed", "peer-speed", "latency-us", "overhead-us")
    assert cli.main([*PLAN.split(), *(f"--{speed}={figure}" for speed in speeds)]) == 0
    assert "best: " in capsys.readouterr().out


def test_too_many_workers_are_cut_down_with_a_notice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(json_lines(["1 2 3"]))
    flags = "--input a.jsonl --output-prefix b --tokenizer-type NullTokenizer --vocab-size 9"
    assert cli.main(f"preprocess {flags} --workers 1e12".split()) == 0
    assert "is above the limit; using 1024" in capsys.readouterr().err
    assert read_dataset(tmp_path / "b_text_document") == [[1, 2, 3]]
