"""Rollbacks, branches and fine-tunes. A requeue of the same command goes on."""

import json
import shutil
import signal
from importlib.util import find_spec

import pytest

from tests.checkpoint.runs import assert_same_state
from tests.data.helpers import read_dataset
from tests.metrics.wandb_tools import local_only, stored_runs
from tests.ranks import free_port
from tests.training.operations import runs
from tests.training.operations.runs import (
    RUN,
    column,
    held,
    metrics,
    newest,
    run_id,
    snapshot,
    start,
)

SAVING = f"{RUN} --save-interval 2"
TUNE = f"{SAVING} --train-data-path c --train-iters 8 --metrics-file tuned.jsonl"
ANNEAL = (
    f"{SAVING} --load run --ckpt-step 4 --save anneal --metrics-file anneal.jsonl "
    "--lr-decay-style WSD --lr-wsd-decay-iters 4 --train-iters 8 --override-opt_param-scheduler"
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "work"
    runs.write_datasets(folder)
    return folder, start(folder, SAVING)


@pytest.fixture
def folder(original, tmp_path):
    """With a finished run: checkpoints of iterations 2, 4, 6, 8 and 10."""
    return shutil.copytree(original[0], tmp_path / "work")


def first_steps(folder, flags, starts=3):
    """Of that many starts, each but the last killed in its fourth step."""
    firsts = []
    for number in range(starts):
        at = 4 + 2 * number + 4 * ("iter_0000004" in flags or "--ckpt-step 4" in flags)
        hook = runs.signalled(at, signal.SIGKILL) if number < starts - 1 else None
        firsts.append(min(start(folder, flags, hook=hook, status=None if hook else 0).steps))
    return firsts


@pytest.mark.parametrize("back", ["--ckpt-step 4", "--load run/iter_0000004"])
def test_a_rollback_skips_a_spike_and_is_safe_to_requeue(folder, original, back):
    flags = f"{SAVING} {back} --iterations-to-skip 5 7-7 --keep-checkpoints 1"
    assert first_steps(folder, flags) == [5, 7, 9]
    (aside,) = (folder / "run/set-aside").iterdir()
    assert held(folder / "run") == [4, 10] and held(aside) == [6, 8, 10]
    assert metrics(aside) == metrics(original[0])
    lines = metrics(folder)
    assert [line["iteration"] for line in lines if line["skipped"]] == [5, 7]
    assert column(folder, "consumed_samples") == list(range(4, 41, 4))
    assert (lines[4]["loss"], lines[4]["learning_rate"]) == (None, lines[5]["learning_rate"])
    assert newest(folder / "run").tensors["embedding.weight"].steps == 8
    assert run_id(folder / "run") == run_id(aside)
    assert not start(folder, flags).steps


def test_a_skipped_iteration_updates_nothing_and_the_next_reads_its_own_batch(folder, original):
    flags = f"{SAVING} --ckpt-step 4 --iterations-to-skip 5-6 --log-throughput --pp 2"
    outcome = start(folder, flags, ranks=2)
    assert outcome.steps == {n: None if n < 7 else original[1].steps[n] for n in range(5, 11)}
    before, after = (runs.Checkpoint(folder / f"run/iter_000000{n}") for n in (4, 6))
    for name, stored in before.tensors.items():
        assert all(before.read(name, s).equal(after.read(name, s)) for s in (None, *stored.state))
    assert "skipping iterations 5 to 6" in outcome.output
    assert "number of nan iterations:   1" not in outcome.output and " nan |" not in outcome.output


def test_a_second_try_goes_back_again_and_a_later_skip_does_not(folder):
    flags = f"{SAVING} --ckpt-step 4 --exit-interval 8 --iterations-to-skip 5"
    start(folder, flags)
    again = start(folder, f"{flags} 6")
    assert min(again.steps) == 5 and "--iterations-to-skip differs at iteration 6" in again.output
    assert start(folder, f"{flags} 6 9").steps.keys() == {9, 10}
    assert len(list((folder / "run/set-aside").iterdir())) == 2


def test_a_skip_that_comes_too_late_says_so(folder):
    output = start(folder, f"{SAVING} --iterations-to-skip 7").output
    assert "--iterations-to-skip 7 has no effect" in output and "--ckpt-step" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ckpt-step 5", "no checkpoint of --ckpt-step 5; the nearest are 2, 4, 6, 8, 10"),
        ("--load rnu --exit-on-missing-checkpoint", "--load rnu holds no checkpoint"),
        ("--load new --pretrained-checkpoint none", "--pretrained-checkpoint none holds no"),
        ("--ckpt-step 4 --lr 0.5", "add --override-opt_param-scheduler"),
        ("--ckpt-step 4 --tensorboard-dir a.bin/board", "cannot write --tensorboard-dir"),
        ("--ckpt-step 4 --tensorboard-dir board --metrics-file a.bin/m", "cannot write --metrics"),
        ("--iterations-to-skip 0", "counted from 1"),
        ("--iterations-to-skip 9-7", "ranges such as"),
    ],
)
def test_a_refused_command_has_changed_nothing(folder, flags, message):
    before = snapshot(folder)
    assert message in start(folder, f"{SAVING} {flags}", status=2).output
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    "flags",
    [
        "--finetune --load run --save tuned",
        "--pretrained-checkpoint run --load tuned --save tuned --exit-on-missing-checkpoint",
        "--pretrained-checkpoint run --load tuned --save tuned --finetune",
        "--finetune --load run --save run --keep-checkpoints 1",
        "--finetune --load run/iter_0000010 --save run",
    ],
)
def test_an_unfinished_fine_tune_goes_on_and_its_base_stays(folder, flags):
    start(folder, f"{TUNE} --finetune --save whole --metrics-file whole.jsonl")
    base = {n: snapshot(folder / f"run/iter_{n:07d}") for n in held(folder / "run")}
    assert first_steps(folder, f"{TUNE} {flags}") == [1, 3, 5]
    assert not start(folder, f"{TUNE} {flags}").steps
    assert metrics(folder, "tuned.jsonl") == metrics(folder, "whole.jsonl")
    tuned = newest(folder / ("tuned" if "tuned" in flags else "run"))
    assert_same_state(tuned, newest(folder / "whole"))
    assert snapshot(folder / "run/iter_0000010") == base[10]
    kept = [snapshot(path) for path in (folder / "run").rglob("iter_*")]
    assert all(checkpoint in kept for checkpoint in base.values())


def test_a_fine_tune_in_place_survives_overtaking_its_base(folder):
    flags = f"{TUNE} --finetune --ckpt-step 2 --exit-interval 3 --keep-checkpoints 1"
    assert [min(start(folder, flags).steps) for _ in range(3)] == [1, 4, 7]


def test_another_fine_tune_into_the_same_folder_starts_over(folder):
    flags = f"{TUNE} --finetune --save tuned"
    start(folder, f"{flags} --exit-interval 4")
    outcome = start(folder, f"{flags} --train-data-path d")
    assert min(outcome.steps) == 1 and "the command has changed: the data" in outcome.output
    assert held(next((folder / "tuned/set-aside").iterdir())) == [2, 4]


def test_damage_never_falls_back_from_a_fine_tune_to_its_base(folder):
    flags = f"{TUNE} --save-interval 3 --exit-interval 3"
    start(folder, f"{flags} --finetune")
    (folder / "run/iter_0000003/model_00000.safetensors").unlink()
    assert "iter_0000002 belongs to another run" in start(folder, flags, status=2).output


def test_a_branch_goes_on_when_its_starting_point_has_been_pruned(folder, original):
    before = snapshot(folder / "run")
    first = start(folder, f"{ANNEAL} --exit-interval 6 --no-load-optim")
    assert snapshot(folder / "run") == before
    shutil.rmtree(folder / "run/iter_0000004")
    second = start(folder, f"{ANNEAL} --no-load-optim")
    assert first.steps | second.steps == {n: original[1].steps[n] for n in range(5, 9)}
    assert newest(folder / "anneal").tensors["embedding.weight"].steps == 4


@pytest.mark.parametrize(
    ("flags", "same"),
    [
        ("--save moved --train-iters 12 --lr-decay-iters 10", True),
        ("--save moved --train-iters 12 --override-opt_param-scheduler", False),
        ("--save moved --wandb-project p --wandb-exp-name other", False),
        ("--save moved --load run/iter_0000010", False),
    ],
)
def test_only_a_run_that_merely_moves_keeps_its_id(folder, flags, same):
    start(folder, f"{SAVING} {flags}", environment={"WANDB_MODE": "disabled"})
    assert (run_id(folder / "moved") == run_id(folder / "run")) == same


def test_a_branch_into_its_parents_metrics_file_keeps_a_copy(folder, original):
    output = start(folder, f"{ANNEAL} --metrics-file metrics.jsonl").output
    (kept,) = folder.glob("metrics.jsonl.*")
    assert metrics(folder, kept.name) == metrics(original[0]) and kept.name in output


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_a_branch_has_one_wandb_run_of_its_own(folder):
    environment = local_only(folder, free_port(), WANDB_MODE="offline")
    flags = f"{ANNEAL} --wandb-project tests --wandb-exp-name other --exit-interval 2"
    for _ in range(2):
        start(folder, flags, environment=environment)
    ids = [stored.run.run_id for stored in stored_runs(folder / "anneal")]
    assert ids == [run_id(folder / "anneal")] * 2 and run_id(folder / "run") not in ids


def shown(folder, flags, iteration):
    output = start(folder, f"{flags} --iteration {iteration} --json", command="samples").output
    return [json.loads(line) for line in output.splitlines() if not line.startswith("megazero:")]


def test_samples_shows_what_was_read_before_a_change_and_what_will_be(folder, original):
    flags = f"{SAVING} --train-iters 14 --lr-decay-iters 10 --train-data-path c"
    before = snapshot(folder)
    planned = shown(folder, f"{flags} --global-batch-size 3", 12)
    assert snapshot(folder) == before
    later = start(folder, f"{flags} --global-batch-size 3")
    assert [tuple(sample["tokens"]) for sample in planned] == later.steps[12]
    past = shown(folder, flags, 7)
    assert [tuple(sample["tokens"]) for sample in past] == original[1].steps[7]
    assert [sample["sample"] for sample in past] == [24, 25, 26, 27]
    for sample in past:
        documents = read_dataset(folder / sample["dataset"])
        pieces = (
            documents[d["document"]][d["start"] :][: d["length"]] for d in sample["documents"]
        )
        assert [token for piece in pieces for token in piece] == sample["tokens"]


def test_samples_prints_text_and_refuses_an_iteration_past_the_end(folder, original):
    output = start(folder, f"{RUN} --iteration 1", command="samples").output
    assert output.startswith("sample 0: a, documents ")
    assert all(f"  '{' '.join(map(str, sample))}'\n" in output for sample in original[1].steps[1])
    refused = start(folder, f"{RUN} --iteration 11", command="samples", status=2)
    assert "past the run's last, which is 10" in refused.output
