"""Muon takes logical matrices, whatever cuts the layout makes."""

import math
from collections import Counter

import pytest
import torch

from megazero.diagnostics.verify import observed_step
from megazero.optim import muon, whole_matrices
from megazero.optim.whole_matrices import share_out
from tests.engine.support import assert_close
from tests.models.commands import lines_of, run
from tests.optim.plain_muon import PlainMuon, matrices
from tests.ranks import run_ranks
from tests.training.harness import (
    LLAMA,
    NO_DROPOUT,
    RUN,
    assert_agree,
    assert_same_tensors,
    layout,
    make_trainer,
    own_batches,
    weights,
)
from tests.training.oracle import in_our_names, tiny_model, train_plainly
from tests.training.test_precision import spoil

MUON = "--optimizer muon --muon-fp32"
OFFLOAD = "--offload-optimizer --offload-param"
# The style, its key/value heads, the ranks and the layout.
LAYOUTS = [
    ("gpt2", 12, 3, f"{layout(zero=0)} --micro-batch-size 2"),
    ("gpt2", 12, 6, f"{layout(tp=2, zero=1, sp=True)} --offload-optimizer"),
    ("llama", 6, 6, f"{layout(pp=2, zero=2)} --pipeline-schedule zero-bubble"),
    ("llama", 1, 6, f"{layout(tp=3, zero=3)} {OFFLOAD} --micro-batch-size 6"),
    ("llama", 6, 4, f"{layout(zero=3)} --cp 2 --zero-shard-size 2 --micro-batch-size 3"),
    ("mixtral", 6, 8, f"{layout(tp=2, zero=1)} --ep 2 --order tp-dp-ep-pp --micro-batch-size 3"),
    (
        "deepseek_v3",
        12,
        6,
        f"{layout(tp=2, zero=0, sp=True)} --ep 3 --expert-tensor-parallel-size 1 "
        "--moe-router-bias-update-rate 0 --micro-batch-size 4",
    ),
]


def train(flags, steps=2):
    whole_matrices.ROUND_ELEMENTS = 3000  # So that there are several rounds.
    trainer = make_trainer(flags)
    taken = [observed_step(trainer, own_batches(trainer, step)) for step in range(steps)]
    return taken, weights(trainer)


def train_each(*runs):
    return [train(flags) for flags in runs]


def assert_as_plain(result, model, **settings):
    assert_agree(result[0], train_plainly(model, PlainMuon(model, **settings)))
    assert_close(result[1], in_our_names(model, lambda parameter: parameter.detach()))


@pytest.mark.parametrize(("style", "kv_heads", "ranks", "flags"), LAYOUTS)
def test_a_layout_equals_a_plain_implementation(style, kv_heads, ranks, flags, tmp_path):
    model = tiny_model(style, layers=2, kv_heads=kv_heads)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} {NO_DROPOUT} {MUON} {flags} --replica-check-interval 1"
    assert_as_plain(run_ranks(ranks, train, flags)[-1], model)


def by_head(name, tensor):
    projects = name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    return tensor.split(8) if projects else matrices(name, tensor)


def whole_qkv(name, tensor):
    return [tensor.T] if "c_attn" in name else matrices(name, tensor)


@pytest.mark.parametrize(
    ("style", "flags", "settings"),
    [
        (
            "llama",
            "--muon-nesterov --muon-coefficient-type simple --muon-num-ns-steps 3 "
            "--muon-scale-mode shape_scaling --muon-split-qkv-per-head",
            {"nesterov": True, "coefficients": [(3.4445, -4.775, 2.0315)] * 3, "cut": by_head}
            | {"scale": lambda rows, columns: max(1, rows / columns) ** 0.5},
        ),
        (
            "gpt2",
            "--muon-scale-mode unit_rms_norm --muon-extra-scale-factor 3 --muon-no-split-qkv",
            {"scale": lambda rows, columns: 3 * (rows / columns) ** 0.5, "cut": whole_qkv},
        ),
        ("mixtral", "--moe-router-skip-muon", {"skip": ("mlp.gate.weight",)}),
    ],
    ids=["by head", "whole qkv", "routers"],
)
def test_megatrons_flags_have_their_meanings(style, flags, settings, tmp_path):
    model = tiny_model(style, layers=1)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} {NO_DROPOUT} {MUON} {flags} --tp 2 --micro-batch-size 6"
    assert_as_plain(run_ranks(2, train, flags)[0], model, **settings)


def iterated_shapes(flags):
    shapes, iterate = [], muon.NewtonSchulz.__call__

    def counting(self, stack):
        shapes.append(tuple(stack.shape))
        return iterate(self, stack)

    muon.NewtonSchulz.__call__ = counting
    trainer = make_trainer(flags)
    trainer.step(own_batches(trainer, 0))
    units = trainer.engine.state.units
    return shapes, sum(
        u.state["momentum_buffer"].numel() for u in units if "momentum_buffer" in u.state
    )


def test_each_matrix_is_iterated_once_in_a_batch_and_the_momentum_stays_sharded():
    flags = f"{LLAMA} --num-layers 4 --optimizer muon --tp 2 --zero-stage 1 --zero-shard-size 2"
    results = run_ranks(8, iterated_shapes, flags)
    seen = Counter(shape[1:] for own, _ in results for shape in own for _ in range(shape[0]))
    # q, then k and v, out, gate and up, and down.
    assert seen == {(48, 24): 4, (24, 24): 8, (24, 48): 4, (36, 24): 8, (24, 36): 4}
    elements = sum(math.prod(shape) * count for shape, count in seen.items())
    for own, momentum in results:
        assert own and len({shape[1:] for shape in own}) == len(own)
        assert momentum == pytest.approx(elements / 4, rel=0.15)


@pytest.mark.parametrize("ranks", [8, 32])
def test_llama_3_8bs_matrices_are_shared_out_evenly(ranks):
    shapes = [*[(4096, 4096), (1024, 4096), (14336, 4096)] * 2, (4096, 14336)] * 32
    work = Counter()
    for (rank, _), shape in zip(share_out(shapes, ranks), shapes, strict=True):
        work[rank] += 2 * min(shape) ** 2 * max(shape) + min(shape) ** 3
    assert len(work) == ranks and max(work.values()) < 1.02 * min(work.values())


def around_a_skipped_step(flags):
    trainer, states = make_trainer(flags), []
    for step in range(2):
        if step and trainer.topology.world.rank == 1:
            spoil(trainer, "layers.1.mlp.up.weight", math.inf)
        assert trainer.step(own_batches(trainer, step)).skipped == bool(step)
        momenta = trainer.engine.state.assemble(lambda unit: unit.state.get("momentum_buffer"))
        states.append((weights(trainer), momenta))
    return states


def test_a_skipped_step_changes_no_weight_and_no_momentum():
    flags = f"{LLAMA} --optimizer muon --bf16 --zero-stage 3 {OFFLOAD} --micro-batch-size 6"
    before, after = run_ranks(2, around_a_skipped_step, flags)[0]
    assert len(before[1]) == 12 and all(x.any() for x in before[1].values())
    for got, want in zip(after, before, strict=True):
        assert_same_tensors(got, want)


def test_a_run_resumes_in_other_layouts_and_verify_passes(tmp_path):
    flags = f"{RUN} {LLAMA} {MUON} --train-iters 6"
    run(tmp_path, f"pretrain {flags} --metrics-file whole")
    parts = f"pretrain {flags} --save out --load out --metrics-file parts --exit-interval 2"
    run(tmp_path, f"{parts} --zero-stage 3 --micro-batch-size 4", ranks=3)
    run(tmp_path, f"{parts} --tp 2 --micro-batch-size 3", ranks=2)
    assert "--no-load-optim" in run(tmp_path, f"{parts} --optimizer adam", status=2)
    run(tmp_path, f"{parts} --pp 2 --micro-batch-size 6", ranks=2)
    whole, resumed = ([x["loss"] for x in lines_of(tmp_path / name)] for name in ("whole", "parts"))
    assert resumed == pytest.approx(whole, rel=1e-5)
    checked = run(
        tmp_path, f"verify {LLAMA} --optimizer muon --bf16 --tp 2 --seq-length 12 --save .", ranks=2
    )
    assert "computes what one process does" in checked


@pytest.mark.parametrize("shape", [(48, 80), (80, 48)])
def test_the_iteration_in_bf16_is_pytorchs(shape):
    grad, param = torch.randn(shape), torch.nn.Parameter(torch.zeros(shape))
    param.grad = grad
    torch.optim.Muon([param], lr=1, momentum=0, nesterov=False).step()
    ours = muon.NewtonSchulz(((3.4445, -4.775, 2.0315),) * 5, 1e-7)(grad.bfloat16()[None])[0]
    theirs = -param.detach() / max(1, shape[0] / shape[1]) ** 0.5
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
