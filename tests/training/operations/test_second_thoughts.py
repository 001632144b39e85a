"""Commands that come back to a run: repeated, changed a little, or reaching it by another path."""

import shutil

import pytest

from tests.training.operations import runs
from tests.training.operations.runs import MODEL, RUN, column, held, metrics, snapshot, start

SAVING = f"{RUN} --save-interval 2"
TUNE = f"{SAVING} --pretrained-checkpoint run --save tuned --load tuned --metrics-file tuned.jsonl"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "work"
    runs.write_datasets(folder)
    start(folder, f"{SAVING} --exit-interval 6")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """With a run of 10 iterations that has checkpoints of 2, 4 and 6."""
    return shutil.copytree(original, tmp_path / "work")


def test_a_decay_after_a_constant_rate_is_entered_by_iterations_whatever_the_batch_was(folder):
    flags = f"{RUN} --save new --load new --metrics-file new.jsonl --train-iters 8"
    start(folder, f"{flags} --lr-decay-style constant --global-batch-size 16 --exit-interval 3")
    start(folder, f"{flags} --lr-decay-style constant --exit-interval 4")
    start(folder, f"{flags} --override-opt_param-scheduler")
    assert column(folder, "learning_rate", "new.jsonl")[4:] == pytest.approx(
        [1e-2 * left / 8 for left in (4, 3, 2, 1)]
    )


def test_a_fine_tune_with_lengths_in_two_units_goes_on_with_another_batch(folder):
    flags = (
        f"{MODEL} --train-data-path c --train-samples 40 --lr-warmup-iters 2 --finetune "
        "--load run --save run --metrics-file tuned.jsonl"
    )
    start(folder, f"{flags} --global-batch-size 4 --exit-interval 3")
    assert min(start(folder, f"{flags} --global-batch-size 2").steps) == 4
    assert column(folder, "consumed_samples", "tuned.jsonl")[-1] == 40
    rates = column(folder, "learning_rate", "tuned.jsonl")[3:]
    assert rates == pytest.approx([1e-2 * left / 36 for left in range(28, 0, -2)])


def test_a_run_that_moves_between_two_folders_takes_the_newer(folder):
    def first(load, save):
        return min(start(folder, f"{RUN} --load {load} --save {save} --exit-interval 1").steps)

    assert [first("run", "b"), first("b", "run"), first("run", "b")] == [7, 8, 9]
    assert column(folder, "iteration") == list(range(1, 10))


@pytest.mark.parametrize("back", ["--ckpt-step 2", "--load tuned/iter_0000002"])
def test_megatrons_fine_tune_can_be_rolled_back(folder, back):
    start(folder, f"{TUNE} --finetune --exit-interval 4")
    assert min(start(folder, f"{TUNE} --finetune {back} --iterations-to-skip 3").steps) == 3


def test_a_rollback_through_a_link_leaves_the_named_checkpoint(folder):
    (folder / "best").symlink_to("run/iter_0000002")
    start(folder, f"{RUN} --load best --exit-interval 3")
    assert held(folder / "run") == [2, 3]


def test_a_second_rollback_without_the_optimizer_goes_back_again(folder):
    start(folder, f"{SAVING} --ckpt-step 2 --exit-interval 4")
    again = f"{SAVING} --ckpt-step 2 --no-load-optim --exit-interval 4"
    assert [min(start(folder, again).steps) for _ in range(2)] == [3, 5]


def test_a_requeued_branch_keeps_the_lines_of_a_parent_that_shares_its_file(folder):
    branch = f"{RUN} --load run/iter_0000002 --save branch --seed 5"
    start(folder, f"{branch} --exit-interval 3")
    assert "goes from iteration 3 to 7" in start(folder, RUN).output
    parents = metrics(folder)
    start(folder, branch)
    assert parents in [metrics(folder, kept.name) for kept in folder.glob("metrics.jsonl.*")]


def test_the_notice_of_a_forgotten_load_gets_the_run_and_its_metrics_back(folder, original):
    output = start(folder, f"{RUN.replace('--load run', '')} --seed 7 --exit-interval 1").output
    advice = output.partition("start it with ")[2].partition(";")[0]
    assert min(start(folder, f"{RUN} {advice}").steps) == 7
    assert metrics(folder, advice.split()[-1])[:6] == metrics(original)


def test_a_mistyped_load_beside_a_base_model_is_refused_if_asked(folder):
    flags = f"{TUNE} --exit-interval 1 --exit-on-missing-checkpoint"
    assert [min(start(folder, flags).steps) for _ in range(2)] == [1, 2]
    before = snapshot(folder)
    assert "holds no checkpoint" in start(folder, f"{flags} --load tunde", status=2).output
    assert snapshot(folder) == before


def test_a_finished_fine_tune_is_done_again_with_another_batch(folder):
    flags = f"{RUN} --finetune --save tuned --metrics-file tuned.jsonl --train-iters 2"
    start(folder, flags)
    assert not start(folder, flags).steps
    assert list(start(folder, f"{flags} --global-batch-size 8").steps) == [1, 2]
