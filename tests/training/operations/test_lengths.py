"""A resume goes on from what was really consumed, whatever has changed."""

import shutil
from collections import Counter
from itertools import pairwise

import pytest

from tests.training.operations.runs import (
    DATASETS,
    KEPT,
    MODEL,
    RUN,
    SEQ,
    column,
    dataset_of,
    megatrons,
    metrics,
    start,
)

pytestmark = pytest.mark.filterwarnings("ignore")
OVERRIDE = "--override-opt_param-scheduler"
OPEN_ENDED = f"{MODEL} {KEPT} --lr-decay-style constant --global-batch-size 4"


def test_a_smaller_batch_trains_on_real_data_at_the_same_rates(folder):
    flags = f"{RUN} --global-batch-size 8 --lr-warmup-iters 2"
    whole = start(folder, f"{flags} --save whole --load whole --metrics-file whole.jsonl")
    first = start(folder, f"{flags} --exit-interval 4")
    second = start(folder, f"{flags} --global-batch-size 4")
    assert first.read() + second.read() == whole.read()[:56]
    assert column(folder, "learning_rate") == column(folder, "learning_rate", "whole.jsonl")


def test_the_default_batch_follows_the_ranks_and_a_larger_one_does_not_run_out(folder):
    flags = f"{MODEL} {KEPT} --train-data-path 3 a 1 b --train-iters 30"
    first = start(folder, f"{flags} --exit-interval 4")
    second = start(folder, flags, ranks=3)
    assert "--global-batch-size is 3; the checkpoint has 1" in second.output
    read = first.read() + second.read()
    assert len(read) == 4 + 26 * 3 and read[:30] == megatrons(folder, "ab", (3, 1), 30)[:30]


@pytest.mark.parametrize("batch", [8, 2, 7])
@pytest.mark.parametrize("budget", ["--train-samples 80", f"--train-tokens {80 * SEQ}"])
def test_a_budget_is_spent_to_within_a_batch(folder, budget, batch):
    flags = f"{RUN.replace('--train-iters 10', budget)}"
    start(folder, f"{flags} --exit-interval 10")
    start(folder, f"{flags} --global-batch-size {batch}")
    lines = metrics(folder)
    assert abs(lines[-1]["consumed_samples"] - 80) < batch
    for before, line in pairwise(lines[9:]):
        expected = 0.01 * (1 - before["consumed_samples"] / 80)
        assert line["learning_rate"] == pytest.approx(
            expected, abs=0.01 * batch / 80 * (batch == 7)
        )


def test_tokens_count_across_a_new_sequence_length(folder):
    flags = f"{MODEL} {KEPT} --train-data-path a --train-tokens 256"
    flags += " --step-batch-size-schedule 0:2 128:4"
    start(folder, f"{flags} --exit-interval 8")
    second = start(folder, f"{flags} --seq-length 8")
    assert [len(step) for step in second.steps.values()] == [2] * 4 + [4] * 4
    assert metrics(folder)[8]["learning_rate"] == pytest.approx(0.01 * (1 - 64 / 256))
    assert "each dataset starts a new epoch" in second.output


def test_a_schedule_that_is_kept_in_samples_by_hand_keeps_its_clock(folder):
    start(folder, f"{RUN} --exit-interval 4")
    start(folder, f"{RUN} --global-batch-size 2 --train-iters 16 --lr-decay-iters 20")
    done = [0, *column(folder, "consumed_samples")[:-1]]
    assert column(folder, "learning_rate") == pytest.approx([0.01 * (1 - n / 40) for n in done])


def test_a_new_schedule_in_iterations_is_entered_at_the_iteration(folder):
    start(folder, f"{OPEN_ENDED} --train-data-path a --train-iters 4")
    start(folder, f"{OPEN_ENDED} --train-data-path a --train-iters 6 --global-batch-size 12")
    anneal = "--lr-decay-style WSD --lr-wsd-decay-style linear --lr-wsd-decay-iters 4"
    start(folder, f"{OPEN_ENDED} --train-data-path a --train-iters 10 {anneal} {OVERRIDE}")
    assert column(folder, "learning_rate")[5:] == pytest.approx([0.01, 0.01, 0.0075, 0.005, 0.0025])


def test_a_new_schedule_says_that_it_lags_by_the_skipped_iterations(folder):
    flags = f"{OPEN_ENDED} --train-data-path a --iterations-to-skip 2-3"
    start(folder, f"{flags} --train-iters 4")
    flags += f" --lr-decay-style linear --train-iters 6 --ckpt-step 4 {OVERRIDE}"
    assert "together, give --lr-decay-iters 4" in start(folder, flags).output
    assert "together" not in start(folder, f"{flags} --lr-decay-iters 4").output
    assert column(folder, "learning_rate")[4:] == pytest.approx([0.005, 0.0025])


def test_a_much_longer_run_finishes_each_epoch_before_the_next(folder):
    flags = f"{OPEN_ENDED} --train-data-path a"
    read = start(folder, f"{flags} --train-iters 5").read()
    read += start(folder, f"{flags} --train-iters 35").read()
    epoch = (DATASETS["a"] - 1) // SEQ
    assert read[:epoch] == megatrons(folder, "a", None, 20)
    for epochs in (1, 2):
        counts = Counter(token for sample in read[: epochs * epoch] for token in sample[:-1])
        assert max(counts.values()) == epochs


def test_each_dataset_goes_on_from_its_own_place_under_new_weights(folder):
    flags = f"{OPEN_ENDED} --train-iters 14 --exit-interval 4 --train-data-path"
    mixes = ["3 a 1 b", "1 a 3 b", "1 c 1 b", "2 a 1 c"]
    outcomes = [start(folder, f"{flags} {mix}") for mix in mixes]
    drawn = [Counter(map(dataset_of, outcome.read())) for outcome in outcomes]
    assert drawn == [{"a": 12, "b": 4}, {"a": 4, "b": 12}, {"c": 8, "b": 8}, {"a": 5, "c": 3}]
    for name in "abc":
        read = [sample for outcome in outcomes for sample in outcome.read(name)]
        assert len(set(read)) == len(read)
        assert name == "c" or read == megatrons(folder, name, None, 1)[: len(read)]
    assert "each dataset goes on from its own place" in outcomes[1].output
    assert "are new: c" in outcomes[2].output and "for a return: a" in outcomes[2].output


def test_a_moved_dataset_keeps_its_place(folder):
    whole = start(folder, f"{RUN} --save whole --load whole --metrics-file whole.jsonl")
    first = start(folder, f"{RUN} --exit-interval 4")
    for suffix in (".bin", ".idx"):
        shutil.move(folder / f"a{suffix}", folder / f"moved{suffix}")
    second = start(folder, f"{RUN} --train-data-path 3 moved 1 b")
    assert first.read() + second.read() == whole.read() and "checkpoint's" not in second.output


def test_a_new_seed_shuffles_only_what_is_left(folder):
    flags = f"{OPEN_ENDED} --train-data-path b --train-iters 8"
    read = start(folder, f"{flags} --exit-interval 3").read()
    read += start(folder, f"{flags} --seed 5").read()
    order = megatrons(folder, "b", None, 32)
    assert read[:12] == order[:12] and read != order and sorted(read) == sorted(order)


def test_a_blend_without_weights_is_still_read_only_once(folder):
    flags = f"{OPEN_ENDED} --train-iters 20"
    read = start(folder, f"{flags} --train-data-path a b --exit-interval 10").read()
    refused = start(folder, f"{flags} --train-data-path b d --train-iters 30", status=2)
    assert "needs 80 training samples and its datasets have 40 left" in refused.output
    read += start(folder, f"{flags} --train-data-path b d").read()
    assert len(set(read)) == len(read) == 80


def test_a_run_that_is_past_its_new_end_trains_no_more(folder):
    start(folder, f"{OPEN_ENDED} --train-data-path a --train-samples 24")
    assert not start(folder, f"{OPEN_ENDED} --train-data-path a --train-samples 8").steps
    assert column(folder, "iteration") == [1, 2, 3, 4, 5, 6]


def test_the_summary_gives_each_datasets_share_and_warns_of_repetition(folder):
    flags = f"{OPEN_ENDED} --train-data-path 1 a 3 d --train-iters 20"
    output = start(folder, flags).output
    assert "dataset 1: a, 250 tokens, weight 0.25, 0.32 epochs" in output
    assert "dataset 2: d, 90 tokens, weight 0.75, 2.67 epochs" in output
    assert "overfitting" not in output
    output = start(folder, f"{flags} --train-data-path d --train-iters 30").output
    assert "dataset 1: d, 90 tokens, weight 1, 4.44 epochs" in output
    assert "d will have been read 4.4 times" in output
