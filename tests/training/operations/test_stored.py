"""Checkpoints that releases wrote are operated like new ones. Never regenerate `stored`.

`without_history` is from commit 983b2b1, which kept only a count of samples: RUN at iteration 4,
its unbroken metrics, and a fine-tune of it at iteration 2. `with_history` has been through a new
length, mix, batch and seed, and a rollback. Its `read.json` has every iteration's samples.
"""

import json
import shutil
from pathlib import Path

import pytest

from megazero.data.sources import Sources
from tests.training.operations.runs import RUN, held, megatrons, metrics, run_id, start
from tests.training.operations.test_starting_points import shown

pytestmark = pytest.mark.filterwarnings("ignore")
STORED = Path(__file__).with_name("stored")
LONGER = f"{RUN} --train-iters 40 --lr-decay-iters 10"


@pytest.fixture
def old(folder):
    return shutil.copytree(STORED / "without_history", folder, dirs_exist_ok=True)


def test_an_unchanged_run_goes_on_as_its_release_did(old):
    outcome = start(old, RUN)
    assert outcome.read() == megatrons(old, "ab", (3, 1), 40)[16:40]
    for ours, theirs in zip(metrics(old), metrics(old, "whole.jsonl")[4:], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    assert run_id(old / "run") == run_id(STORED / "without_history/run")


@pytest.mark.parametrize(
    "change", ["--train-data-path 1 b 1 a 1 c --global-batch-size 3", "--train-data-path b"]
)
def test_each_dataset_goes_on_from_its_place_in_a_longer_run_of_another_mix(old, change):
    if change.endswith(" b"):  # The other is not needed to find that place.
        (old / "a.bin").rename(old / "gone")
    outcome = start(old, f"{LONGER} {change}")
    for name, done in [("b", 4)] if change.endswith(" b") else [("a", 12), ("b", 4)]:
        rest = megatrons(old, name, None, 1)[done:]
        assert len(outcome.read(name)) > 20
        assert outcome.read(name)[: len(rest)] == rest[: len(outcome.read(name))]


def test_a_rollback_to_it_skips_and_is_safe_to_requeue(old):
    start(old, f"{RUN} --save-interval 3")
    flags = f"{RUN} --ckpt-step 4 --iterations-to-skip 6 --exit-interval 7 --keep-checkpoints 1"
    first, second = start(old, flags), start(old, flags)
    expected = megatrons(old, "ab", (3, 1), 40)
    assert first.read() + second.read() == expected[16:20] + expected[24:40]
    assert held(old / "run") == [4, 10]
    assert [tuple(sample["tokens"]) for sample in shown(old, RUN, 2)] == expected[4:8]


def test_its_unfinished_fine_tune_goes_on(old):
    outcome = start(old, f"{RUN} --finetune --save tuned --train-data-path c")
    assert outcome.read() == megatrons(old, "c", None, 40)[8:40]


def test_it_is_evaluated_with_its_own_settings(old):
    start(old, "--load run --valid-data-path d --metrics-file alone.jsonl", command="evaluate")
    start(old, f"{RUN} --skip-train --valid-data-path d --metrics-file told.jsonl")
    (alone,), (told,) = metrics(old, "alone.jsonl"), metrics(old, "told.jsonl")
    assert alone["validation_loss"] == pytest.approx(told["validation_loss"], abs=1e-6)


def test_a_stored_history_keeps_its_meaning(folder):
    shutil.copytree(STORED / "with_history", folder, dirs_exist_ok=True)
    read = json.loads((folder / "read.json").read_text())
    flags = "--config run/iter_0000030/settings.json --load run --save run --exit-interval 99"
    for iteration in (3, 20, 28):
        assert [s["tokens"] for s in shown(folder, flags, iteration)] == read[iteration - 1]
    outcome = start(folder, flags)
    assert [list(map(list, step)) for step in outcome.steps.values()] == read[30:]


def test_moved_training_data_beside_new_validation_data_goes_on(old):
    (old / "moved").mkdir()
    for path in old.glob("[ab].*"):
        path.rename(old / "moved" / path.name)
    # As if it had had validation data, which its fingerprint would cover.
    outcome = start(old, f"{RUN} --train-data-path 3 moved/a 1 moved/b", hook=(_other_fingerprint,))
    assert outcome.read() == megatrons(old / "moved", "ab", (3, 1), 40)[16:40]
    assert "is taken to be the same under a new path" in outcome.output


def _other_fingerprint():
    Sources.fingerprint = "other"
