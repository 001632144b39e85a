import random

import pytest

from tests.config.runs import config, parse, refusal


def batches(training):
    """Each iteration's batch size."""
    sizes = []
    for _ in range(training.iterations):
        sizes.append(training.batch.size_at(sum(sizes)))
    return sizes


def test_ramp_follows_megatrons_formula_and_fills_its_samples():
    draw = random.Random(0).randint
    for _ in range(100):
        start, increment, count, ramp = 2 * draw(1, 3), 2 * draw(1, 3), draw(1, 5), draw(1, 90)
        final, samples = start + count * increment, draw(40, 200)
        training = config(
            f"--global-batch-size {final} --rampup-batch-size {start} {increment} {ramp} "
            f"--train-samples {samples}"
        ).training
        for consumed in range(100):
            expected = min(final, start + increment * int(consumed / (ramp / count)))
            assert training.batch.size_at(consumed) == expected
        consumed = sum(batches(training))
        assert consumed <= samples < consumed + training.batch.size_at(consumed)
        assert training.samples == samples


@pytest.mark.parametrize("length", ["--train-samples 51", "--train-tokens 801"])
def test_step_schedule_ends_with_the_batch_that_crosses_the_length(length):
    training = config(f"--step-batch-size-schedule 0:2 80:8 160:4 400:10 {length}").training
    assert batches(training) == [2, 2, 2, 8, 4, 4, 4, 10, 10, 10]
    assert training.samples == 56


def test_tokens_end_the_run_early_and_leave_the_sample_order_alone():
    run = config("--train-samples 1000 --train-tokens 320")
    assert (run.training.iterations, run.training.samples) == (10, 1000)
    assert run.learning_rate.decay_samples == 1000


def test_iterations_count_in_final_batches_under_a_ramp():
    run = config("--global-batch-size 8 --rampup-batch-size 2 2 50 --lr-warmup-iters 5")
    assert (run.training.samples, run.learning_rate.warmup_samples) == (800, 40)


def test_tokens_win_over_another_unit_aloud():
    run = parse("--lr-decay-iters 5 --lr-decay-tokens 320")
    assert run.config.learning_rate.decay_samples == 20
    assert run.notices == ("--lr-decay-iters has no effect beside --lr-decay-tokens",)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--train-iters 5 --train-samples 9", "--train-iters and --train-samples exclude"),
        ("--train-samples 1", "less than one batch of 2"),
        ("--lr-warmup-iters 5 --lr-warmup-fraction .1", "exclude each other"),
        ("--lr-warmup-iters 5 --lr-decay-iters 5", "warm-up (10 samples) must be shorter"),
        ("--lr-decay-style WSD", "needs --lr-wsd-decay-iters"),
        ("--rampup-batch-size 2 2", "three whole numbers"),
        ("--rampup-batch-size 2 4 9 --global-batch-size 8", "never reaches --global-batch-size 8"),
        ("--rampup-batch-size 2 1 9 --global-batch-size 4", "scheduled global batch size 3"),
        ("--step-batch-size-schedule 5:2", "start at 0 and rise"),
        ("--step-batch-size-schedule 0:2 1Q:4", "not '1Q:4'"),
        ("--step-batch-size-schedule 0:2 1K:4 --global-batch-size 2", "which ends at 4"),
    ],
)
def test_contradictory_lengths_are_refused(flags, problem):
    assert problem in refusal(flags)
