"""A user's layers, losses, buffers and data give plain PyTorch's result in every layout."""

import functools
import os
from types import SimpleNamespace

import pytest
import torch

from megazero.checkpoint.reader import Checkpoint
from megazero.diagnostics.verify import Step, observed_step
from megazero.training.job import prepare_job
from megazero.training.resuming import start_run
from megazero.training.trainer import join_job
from tests.models import workshop
from tests.models.commands import lines_of, run
from tests.ranks import run_ranks
from tests.training.harness import assert_agree, assert_identical, layout, weights

RUN = (
    f"{workshop.FLAGS} --seq-length 12 --micro-batch-size 1 --global-batch-size 6 --train-iters 8 "
    "--optimizer sgd --sgd-momentum 0 --weight-decay 0 --clip-grad 0 --lr 0.05 "
    "--lr-decay-style constant --make-vocab-size-divisible-by 8 --eval-iters 2"
)
DROPOUT = "--model-options dropout=0.3"
FULL = "--recompute-granularity full"


def train(flags, steps=2):
    job = prepare_job(f"{RUN} {flags}".split(), int(os.environ["WORLD_SIZE"]))
    started = start_run(job, join_job(job.config))
    initial = weights(started.trainer)
    with started.loaders.training(started.trainer.progress) as batches:
        observed = [observed_step(started.trainer, next(batches)) for _ in range(steps)]
    return initial, [started.loaders.train.locate(n) for n in range(6 * steps)], observed


def train_each(*runs):
    return [train(flags) for flags in runs]


@functools.cache
def one_process(flags):
    return run_ranks(1, train, flags)[0]


def train_plainly(initial, order):
    items = workshop.dataset(SimpleNamespace(split="train", seq_length=12, vocab_size=101))
    own = {name: x.clone().requires_grad_("frozen" not in name) for name, x in initial.items()}
    trained, offsets, steps = {n: x for n, x in own.items() if x.requires_grad}, [0.0] * 3, []
    for first in range(0, len(order), 6):
        total, means = workshop.plain_step(own, offsets, [items[n] for n in order[first:][:6]])
        grads = dict(zip(trained, torch.autograd.grad(total, trained.values()), strict=True))
        norm = torch.nn.utils.get_total_norm(grads.values()).item()
        steps.append(Step(means.pop("loss"), norm, grads, means))
        for name, grad in grads.items():
            own[name].data -= 0.05 * grad
    return steps


def assert_agree_with_metrics(steps, reference):
    assert_agree(steps, reference)
    for got, want in zip(steps, reference, strict=True):
        assert got.metrics == pytest.approx(want.metrics, rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--micro-batch-size 6"),
        (3, f"{layout(tp=3)} --micro-batch-size 2 --recompute-granularity selective"),
        (4, f"{layout(2, 2, sp=True)} --pipeline-schedule zero-bubble {FULL}"),
        (6, f"{layout(2, 1, 2)} --offload-optimizer {FULL} --recompute-num-layers 2"),
        (8, f"{layout(2, 2, 3)} --pipeline-schedule zero-bubble"),
        (4, f"{layout(2, 1, 3, sp=True)} --cp 2 --micro-batch-size 3"),
    ],
)
def test_a_layout_equals_plain_pytorch_and_with_dropout_equals_one_process(ranks, flags):
    plain, dropping = run_ranks(ranks, train_each, flags, f"{flags} {DROPOUT}")[0]
    alone = one_process(DROPOUT)
    for name, values in alone[0].items():  # Plain parameters too start alike everywhere.
        assert torch.equal(plain[0][name], values), name
    assert_agree_with_metrics(plain[2], train_plainly(*plain[:2]))
    assert_agree_with_metrics(dropping[2], alone[2])
    assert dropping[2][0].loss != pytest.approx(plain[2][0].loss, rel=1e-4)


def test_recomputation_changes_no_bit_and_counts_nothing_twice():
    steps, recomputed = one_process(DROPOUT)[2], one_process(f"{DROPOUT} {FULL}")[2]
    assert_identical(recomputed, steps)
    assert [step.metrics for step in recomputed] == [step.metrics for step in steps]


def traced(flags):
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    return train(f"{flags} --compile")


def test_a_compiled_block_agrees():
    _, _, steps = run_ranks(2, traced, f"{layout(tp=2)} --micro-batch-size 6 {DROPOUT}")[0]
    assert_agree_with_metrics(steps, one_process(DROPOUT)[2])


def test_verify_passes_it_in_16_bits(tmp_path):
    output = run(tmp_path, f"verify {RUN} --bf16 --tp 2 --pp 2 --sequence-parallel", ranks=4)
    assert "This layout computes what one process does" in output


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(folder, f"pretrain {RUN} {DROPOUT} --save whole --metrics-file whole.jsonl")
    return folder


def test_it_resumes_in_other_layouts_with_its_buffers_and_its_place_in_the_data(trained):
    flags = f"pretrain {RUN} {DROPOUT} --save run --load run --metrics-file run.jsonl"
    run(trained, f"{flags} {layout(pp=2, zero=3)} --exit-interval 3", ranks=4)
    run(trained, f"{flags} {layout(tp=2, sp=True)} --async-save --save-interval 2", ranks=2)
    whole, resumed = (lines_of(trained / f"{name}.jsonl") for name in ("whole", "run"))
    for ours, theirs in zip(resumed, whole, strict=True):  # 48 samples are more than an epoch.
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
    assert set(whole[0]["metrics"]) == {"decay", "energy", "routed", "z"}
    ends = [Checkpoint(trained / name / "iter_0000008") for name in ("run", "whole")]
    offsets = [end.read("layers.2.offset").item() for end in ends]
    assert offsets[0] == pytest.approx(offsets[1], rel=1e-5) and offsets[0] < 0
    assert "layers.2.seen" not in ends[0].tensors and not ends[0].tensors["layers.0.frozen"].state


def test_evaluate_takes_the_model_and_the_dataset_by_name(trained):
    code = "--model tests.models.workshop:spec --dataset tests.models.workshop:dataset"
    run(trained, f"evaluate --load whole {code} --metrics-file alone.jsonl --pp 3", ranks=3)
    (line,) = lines_of(trained / "alone.jsonl")
    wanted = lines_of(trained / "whole.jsonl")[-1]["final_validation_loss"]
    assert line["validation_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("generate --load whole", "of the type workshop; give its ModelSpec with --model"),
        ("export --load whole --to out", "of the type workshop; give its ModelSpec with --model"),
        ("evaluate --load whole --mock-data", "Give the run's own ModelSpec with --model"),
        ("evaluate --load whole", "was trained on a --dataset; give one"),
        ("export --load whole --to out --model tests.models.workshop:spec", "has no to_hf"),
        (f"pretrain {RUN} --tp 6", "takes no 6 tensor-parallel ranks\nA layout that works"),
        (f"pretrain {RUN} --model-options drop=1", "has no option drop; it has dropout"),
        (f"pretrain {RUN} --model-options dropout=much", "dropout must be a number"),
        (f"pretrain {RUN} --model tests.models.workshop:sepc", "did you mean spec?"),
        (f"pretrain {RUN} --model tests.models.workshop:Block", "must be a megazero.ModelSpec"),
        (f"pretrain {RUN} --model absent.py:spec", "there is no file absent.py"),
        (f"pretrain {RUN} --dataset tests.models.workshop", "must have the form FILE.py:NAME"),
    ],
    ids=range(12),
)
def test_a_checkpoint_imports_no_code_and_wrong_names_are_refused(trained, command, problem):
    assert problem in run(trained, command, status=2)
