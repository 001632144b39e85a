"""A flag that the others leave with nothing to do gets one notice."""

import pytest

from tests.config.runs import parse, reloaded

DATA = "--tokenizer-type NullTokenizer --train-data-path a"
CONSTANT = "--lr-decay-style constant"

# The flag, what leaves it idle, what gives it work, and the cause that the notice names.
IDLE = [
    ("--exit-interval 5", "", "--save s", "without --save"),
    ("--exit-duration-in-mins 5", "", "--save s", "without --save"),
    ("--eval-interval 5", "--eval-iters 0", "", "--eval-iters 0"),
    ("--async-save", "--save s", "--save s --save-interval 5", "without --save-interval"),
    ("--async-save", "", "--save s --save-interval 5", "without --save"),
    ("--min-lr 1e-4", CONSTANT, "", CONSTANT),
    ("--lr-decay-iters 50", CONSTANT, f"{CONSTANT} --lr-warmup-fraction 0.1", CONSTANT),
    ("--decoupled-min-lr 0.1", f"--decoupled-lr 1 {CONSTANT}", "--decoupled-lr 1", CONSTANT),
    ("--override-opt_param-scheduler", "", "--load s", "without --load"),
    ("--reset-position-ids", "--position-embedding-type none", "", "without positions"),
    ("--reset-position-ids", "--no-position-embedding", "", "without positions"),
    ("--add-qkv-bias", "", "--disable-bias-linear", "without --disable-bias-linear"),
    ("--no-bias-gelu-fusion", "--disable-bias-linear", "", "--disable-bias-linear"),
    ("--no-position-embedding", "--position-embedding-type rope", "", "rotary"),
    ("--init-method-std 0.1", "--pretrained-checkpoint p", "", "--pretrained-checkpoint"),
    ("--zero-stage 2", "", "--offload-optimizer", "one data-parallel rank"),
    ("--use-distributed-optimizer", "", "--dp 2", "one data-parallel rank"),
    ("--pipeline-schedule gpipe", "", "--pp 2", "--pipeline-model-parallel-size 1"),
    ("--account-for-loss-in-pipeline-split", "--pp 2", "--pp 13", "a layer for every stage"),
    ("--order dp-tp-pp", "--tp 2", "--tp 2 --dp 2", "two of tp, cp, pp and dp"),
    ("--tp-comm-overlap", "--tp 2 --no-overlap", "--tp 2", "--no-overlap"),
    ("--no-overlap", "", "--dp 2", "on one rank"),
    ("--replica-check-interval 5", "", "--dp 2", "on one rank"),
    ("--lr-warmup-init 1e-4", "", "--lr-warmup-iters 5", "without a warm-up"),
    ("--rampup-batch-size 2 2 10", "", "--global-batch-size 4", "the first batch"),
    ("--consecutive-hysteresis", "--fp16 --hysteresis 1", "--fp16", "--hysteresis below 2"),
    ("--eval-iters 5", DATA, f"{DATA} --test-data-path b", "without validation or test data"),
    ("--valid-data-path b", f"{DATA} --eval-iters 0", DATA, "--eval-iters 0"),
    ("--test-data-path b", f"{DATA} --eval-iters 0", DATA, "--eval-iters 0"),
    ("--no-load-optim", "--load s --finetune", "--load s", "--finetune"),
    ("--save-interval 101", "--save s", "--save s --train-iters 101", "at iteration 100"),
    ("--eval-interval 101", "", "--train-iters 101", "at iteration 100"),
    ("--iterations-to-skip 101-105", "", "--train-iters 101", "at iteration 100"),
]


@pytest.mark.parametrize(("flag", "idle", "busy", "cause"), IDLE, ids=[row[0] for row in IDLE])
def test_a_flag_gets_a_notice_only_while_it_is_idle(flag, idle, busy, cause):
    (notice,) = parse(f"{idle} {flag}").notices
    assert notice.split()[0] == flag.split()[0].replace("_", "-")
    assert cause in notice
    assert parse(f"{busy} {flag}").notices == ()


def test_a_file_draws_the_same_notice(tmp_path):
    (tmp_path / "run.yaml").write_text("min_lr: 1e-4\nlr_decay_style: constant")
    (notice,) = parse(f"--config {tmp_path}/run.yaml").notices
    assert notice == f"--min-lr has no effect with {CONSTANT}"


def test_an_idle_flag_is_saved_and_draws_no_second_notice_from_there(tmp_path):
    run = parse("--zero-stage 2")
    again = reloaded(run, tmp_path)
    assert (len(run.notices), again.notices) == (1, ())
    assert again.config.layout.zero.stage == 2
    (notice,) = parse(f"--config {tmp_path}/saved.json --exit-interval 5").notices
    assert notice.startswith("--exit-interval")


def test_an_interval_is_not_called_late_where_a_resume_decides_the_end():
    flags = "--train-samples 200 --save s --save-interval 101"
    assert len(parse(flags).notices) == 1
    assert parse(f"{flags} --load s").notices == ()


def test_generate_names_what_greedy_decoding_ignores(refused):
    message = refused("generate --load absent --temperature 0 --top-k 5")
    assert "--top-k has no effect with --temperature 0" in message
    assert "--seed" not in message
