"""Within one layout, what changes only time or memory changes no bit."""

import os
import subprocess
import sys

import pytest
import torch

from megazero.nn import MLP
from tests.ranks import free_port, run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    assert_agree,
    assert_identical,
    layout,
    make_trainer,
    observed_step,
    own_batches,
    train,
    train_each,
)
from tests.transports import use_late_transport, use_native_collectives


def plainly_then_late(runs):
    use_native_collectives()
    plain = train_each(*(f"{flags} --no-overlap" for flags in runs))
    use_late_transport()
    return plain, train_each(*runs)


@pytest.mark.parametrize("parallel", [layout(tp=2, sp=True), layout(pp=2), "--zero-shard-size 2"])
def test_overlap_on_the_slowest_network_changes_no_bit(parallel):
    flags = f"{GPT} --num-layers 2 --global-batch-size 8 {parallel}"
    stages = range("shard" in parallel, 4)
    plain, late = run_ranks(4, plainly_then_late, [f"{flags} --zero-stage {z}" for z in stages])[0]
    for without_overlap, overlapped in zip(plain, late, strict=True):
        assert_identical(overlapped, without_overlap)
        assert_agree(overlapped, plain[0])


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_offload_changes_no_bit_under_tensor_and_pipeline_parallelism(precision):
    flags = f"{LLAMA} --num-layers 2 --micro-batch-size 3 {layout(2, 2, 3)} {precision}"
    offloads = ["", "--offload-optimizer", "--offload-optimizer --offload-param"]
    on_device, *offloaded = run_ranks(8, train_each, *(f"{flags} {o}" for o in offloads))[0]
    for steps in offloaded:
        assert_identical(steps, on_device)


def train_counting_calls(runs):
    results = []
    for flags in runs:
        trainer, calls = make_trainer(flags), []
        layers = trainer.engine.layers
        for module in torch.nn.ModuleList(layer.module for layer in layers).modules():
            if isinstance(module, MLP):
                module.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        steps = [observed_step(trainer, own_batches(trainer, 0))]
        results.append((steps, len(calls), sum(layer.kind == "block" for layer in layers)))
    return results


def test_recomputation_repeats_the_forward_and_changes_no_bit():
    flags = f"{GPT} --num-layers 6 {layout(pp=2)} --micro-batch-size 6"
    flags += " --hidden-dropout 0.5 --attention-dropout 0.5"
    full = "--recompute-granularity full --recompute-method"
    runs = {
        "": 0,
        "--recompute-granularity selective": 0,
        "--recompute-granularity full": 3,
        f"{full} uniform --recompute-num-layers 2": 3,
        f"{full} block --recompute-num-layers 2": 2,
    }
    results = run_ranks(2, train_counting_calls, [f"{flags} {run}" for run in runs])[0]
    for (steps, calls, blocks), recomputed in zip(results, runs.values(), strict=True):
        assert_identical(steps, results[0][0])
        assert (blocks, calls) == (3, 2 * (3 + recomputed))


def train_with_and_without_stray_draws(flags):
    trainer, disturbed = make_trainer(flags), []
    for step in range(2):
        torch.rand(7 * trainer.topology.tensor.rank)
        disturbed.append(observed_step(trainer, own_batches(trainer, step)))
    return disturbed, train(flags)


def test_a_draw_on_one_tensor_rank_does_not_move_dropout():
    flags = f"{GPT} {layout(tp=2)} --micro-batch-size 6"
    assert_identical(*run_ranks(2, train_with_and_without_stray_draws, flags)[0])


def compiled_runs(flags):
    from torch._dynamo.utils import counters

    plain = train(f"{flags} --compile")
    with torch.compiler.set_stance("fail_on_recompile"):
        varied = "--recompute-granularity full --pipeline-schedule zero-bubble --zero-stage 3"
        runs = train_each(
            f"{flags} --compile --recompute-granularity full", f"{flags} --compile {varied}"
        )
    return train(flags), plain, *runs, counters["stats"]["unique_graphs"]


def test_all_blocks_share_one_compiled_graph_that_agrees_with_eager_mode():
    flags = f"{GPT} {layout(tp=2, pp=2, sp=True)} --num-layers 4 --micro-batch-size 4"
    for eager, compiled, recomputed, split, graphs in run_ranks(
        4, compiled_runs, f"{flags} --hidden-dropout 0.5", timeout=280
    ):
        assert graphs == 1
        assert_agree(compiled, eager)
        assert_identical(recomputed, compiled)
        assert_agree(split, eager)


PRINT_OPERATIONS = f"""
from tests.training.harness import make_trainer, own_batches
trainer = make_trainer("{GPT} --zero-stage 3 --micro-batch-size 3")
trainer.step(own_batches(trainer, 0))
print([(entry.kind, entry.elements) for entry in trainer.topology.comm_stats.recent])
trainer.engine.state.synchronize()
trainer.topology.world.barrier()
"""


def test_the_order_of_collectives_does_not_depend_on_pythons_hash_seed():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    job |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PRINT_OPERATIONS],
            env={**os.environ, **job, "RANK": rank, "PYTHONHASHSEED": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert "reduce_scatter" in first
    assert first == second
