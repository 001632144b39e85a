"""Samples, epochs and defaults. No rank starts."""

import random
from collections import Counter

import numpy as np
import pytest

from megazero.config.optimization import BatchSchedule
from megazero.data.chat import dataset
from megazero.data.chat.packing import best_fit
from megazero.diagnostics.samples import find_samples
from megazero.errors import UsageError
from megazero.training.data_loaders import open_data
from megazero.training.job import prepare_job
from tests.finetune.support import make_chats, write_chats


@pytest.fixture
def job(shelf, tmp_path):
    def job(flags="", chats=200, source="--data"):
        path = write_chats(
            tmp_path / "a.jsonl", make_chats(chats) if isinstance(chats, int) else chats
        )
        return prepare_job(f"--init-from-hf {shelf / 'llama'} {source} {path} {flags}".split())

    return job


def test_best_fit_overfills_nothing_and_equals_the_plain_algorithm():
    lengths = np.random.default_rng(0).integers(1, 101, 1000)
    plain = []
    for length in sorted(lengths, reverse=True):
        if fitting := [used for used in plain if used + length <= 100]:
            plain.remove(max(fitting))
        plain.append(max(fitting, default=0) + length)
    assert sorted(np.bincount(best_fit(lengths, 100), lengths)) == sorted(plain)


def test_a_schedule_with_epochs_counts_as_stepping_through_it_does():
    draw = random.Random(0)
    for _ in range(300):
        thresholds = [0, *sorted(draw.sample(range(1, 40), draw.randint(0, 3)))]
        steps = tuple((threshold, draw.randint(1, 9)) for threshold in thresholds)
        schedule = BatchSchedule(steps, draw.choice([None, *range(1, 14)]))
        consumed = [start := draw.randint(0, 30)]
        for done in range(25):
            assert schedule.samples_after(done, start) == consumed[-1]
            consumed.append(consumed[-1] + schedule.size_at(consumed[-1]))
            for samples in range(consumed[-2] + 1, consumed[-1] + 1):
                assert schedule.iterations_to(samples, start) == done + 1


@pytest.mark.parametrize("cached", [False, True])
def test_each_chat_is_seen_once_an_epoch_which_ends_with_a_short_step(job, monkeypatch, cached):
    monkeypatch.setattr(dataset, "_WORTH_CACHING", 0 if cached else 10**6)
    run = job("--epochs 2 --global-batch-size 16 --split 100,0,0", 100)
    iterations = run.config.training.iterations
    steps = [list(find_samples(run, number + 1)[0]) for number in range(iterations)]
    epochs = steps[: iterations // 2], steps[iterations // 2 :]
    for epoch in epochs:
        assert {len(step) for step in epoch[:-1]} == {16} and 0 < len(epoch[-1]) < 16
        seen = Counter(x.document for step in epoch for sample in step for x in sample.documents)
        assert seen == Counter(range(100))
    assert epochs[0][0][0].tokens != epochs[1][0][0].tokens


def test_held_out_chats_are_not_trained_on_whatever_the_seed(job):
    sources, other = (open_data(job(f"--split 8,1,1 --seed {n}").config, None) for n in (1, 2))
    parts = [set(part.sequences) for part in (sources.train, *sources.valid, *sources.test)]
    assert list(map(len, parts)) == [160, 20, 20] and len(set().union(*parts)) == 200
    assert sources.fingerprint == other.fingerprint


def test_long_chats_are_truncated_or_left_out_and_counted(job):
    def pair(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    # The template adds 9 tokens before an answer, and one after it. The last is only a label.
    chats = [pair("q", "a" * 22), pair("q", "a" * 40), pair("q" * 23, "ab"), pair("q" * 24, "a")]
    sources = open_data(job("--seq-length 32", chats).config, None)
    assert sorted(sources.train[n]["loss_mask"].sum() for n in range(3)) == [1, 23, 23]
    (notice,) = sources.notices
    assert "3 training examples" in notice and "2 are truncated, and 1 are left out" in notice
    with pytest.raises(UsageError, match="nothing to train on, as all is too long"):
        job("--seq-length 8", chats)


def test_defaults_follow_the_data_and_never_the_layout(job):
    config = job(chats=1000).config
    training, rate = config.training, config.learning_rate
    assert (config.data.seq_length, training.batch.final_size) == (128, 8)
    assert training.iterations == 3 * training.eval_interval
    assert (rate.peak, rate.style, config.optimizer.weight_decay) == (2e-5, "cosine", 0)
    assert rate.warmup_samples == pytest.approx(0.03 * 8 * training.iterations)
    other = job("--nproc 6 --tp 2 --micro-batch-size 2 --lora-rank 4", 1000)
    assert (other.config.training, other.config.data) == (training, config.data)
    assert other.config.learning_rate.peak == 2e-4
    assert any("leaves 4 of each step's 12 rows empty" in notice for notice in other.notices)
    given = job("--train-iters 50 --lr-warmup-iters 0").config
    assert (given.training.iterations, given.learning_rate.warmup_samples) == (50, 0)


def test_megatrons_sft_makes_a_sample_of_each_line_and_a_chat_of_each_system_turn(job):
    system = {"role": "system", "content": "s"}
    turns = [system, {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    flags = "--sft --split 1 --seq-length 48 --train-iters 1 --global-batch-size 2"
    flags += " --sft-tokenizer-prompt-format default --calculate-per-token-loss"
    run = job(flags, [turns * 2, turns * 3], "--data-path")
    assert (run.config.learning_rate.style, run.config.optimizer.weight_decay) == ("linear", 0.01)
    sources = open_data(run.config, None)
    for sample in range(2):  # The third conversation's answer does not fit.
        assert sources.train[sample]["positions"].tolist() == [*range(17), *range(17), *range(14)]
    assert len(sources.train) == 2 and "1 are left out" in sources.notices[0]


@pytest.mark.parametrize(
    ("flags", "source", "message"),
    [
        ("--lora-rank 4 --lora-targets lm_head", "--data", "choose among q_proj, k_proj, v_proj"),
        ("--tokenizer-type NullTokenizer", "--data", "chats need a Hugging Face tokenizer"),
        ("--data-path x", "--data", "--data and --data-path exclude each other"),
        ("--sft", "--data-path 1 x 2", "has weights, but each chat is read once an epoch"),
        ("--epochs 1", "--data-path", "--epochs counts passes over chats"),
        ("--valid-data-path nothing*", "--data", r"--valid-data-path nothing\* matches no file"),
        (
            "--lora-rank 4 --model examples/custom_model.py:spec",
            "--data",
            "cannot adapt the layers",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, flags, source, message):
    with pytest.raises(UsageError, match=message):
        job(flags, 3, source)
