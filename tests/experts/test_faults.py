"""What has gone wrong in other frameworks' mixtures."""

import math

import pytest
import torch

from megazero.diagnostics.verify import observed_step
from megazero.kernels import grouped_matmul
from megazero.models import lm_head, router
from megazero.training.replicas import find_drift
from tests.experts.support import (
    BIAS,
    EVERYTHING,
    EXPERTS,
    LOSSES,
    alone,
    assert_same_run,
    mixtures,
    train,
    train_each,
)
from tests.ranks import run_ranks
from tests.training.harness import assert_agree, assert_identical, make_trainer, own_batches
from tests.training.test_counts import HostCopies, Scalars

WHOLE_EXPERTS = "--tp 2 --sequence-parallel --expert-tensor-parallel-size 1"


def test_raw_gradients_are_the_same_at_expert_sizes_1_and_2():
    flags = f"{EXPERTS} --optimizer sgd --micro-batch-size 3"
    one, two = run_ranks(2, train_each, flags, f"{flags} --ep 2")[0]
    assert_agree(two[0], one[0])


def norms_of_ones(*runs):
    found = []
    for flags in runs:
        trainer = make_trainer(flags)
        count, state = trainer.parameter_count(), trainer.engine.state

        def fill(state=state):
            for unit in state.units:
                unit.gradients.shard.zero_()
                for chunk in state.owned(unit, unit.gradients.shard):
                    chunk.view.fill_(1)

        trainer.step(own_batches(trainer, 0))
        drift = find_drift(state)
        norm = trainer.step(own_batches(trainer, 1), before_update=fill).grad_norm
        found.append((norm / math.sqrt(count), drift))
    return found


def test_the_norm_counts_every_parameter_once_and_copies_stay_equal():
    flags = f"{EXPERTS} --micro-batch-size 6 --zero-stage 1 --make-vocab-size-divisible-by 1"
    layouts = [WHOLE_EXPERTS, f"{WHOLE_EXPERTS} --ep 2", "--tp 2 --ep 2", "--ep 2"]
    runs = (f"{flags} --vocab-size 102 --global-batch-size 24 {each}" for each in layouts)
    for found in run_ranks(4, norms_of_ones, *runs):
        assert found == [(pytest.approx(1), None)] * len(layouts)


def without_the_main_loss(*runs):
    fused = lm_head.fused_linear_cross_entropy

    def nothing(hidden, table, labels, mask, grad_scale, *rest):
        return fused(hidden, table, labels, mask, grad_scale * 0, *rest)

    lm_head.fused_linear_cross_entropy = nothing
    return [train(flags, steps=1)[0] for flags in runs]


def test_the_balancing_losses_gradients_scale_with_no_axis():
    flags = f"{EXPERTS} {LOSSES} --untie-embeddings-and-output-weights --micro-batch-size 3"
    layouts = ["--tp 2", "--tp 2 --sequence-parallel", "--cp 2", "--pp 2", "", "--ep 2"]
    ((wanted,),) = run_ranks(1, without_the_main_loss, flags)
    assert wanted[0].gradients["layers.1.mlp.router.weight"].any()
    assert not wanted[0].gradients["layers.1.mlp.experts.up"].any()
    for steps in run_ranks(2, without_the_main_loss, *(f"{flags} {x}" for x in layouts))[0]:
        assert_agree(steps, wanted)


def test_recomputation_counts_and_logs_nothing_twice():
    assert_same_run(alone(f"{EVERYTHING} --recompute-granularity full"), alone(EVERYTHING))


def zero_the_routers(trainer):
    def fill(chunk):
        trainer.model.initialize(chunk)
        if chunk.spec.name.endswith("router.weight"):
            chunk.view.zero_()

    trainer.engine.state.fill(fill)


def break_ties_at_random(*runs):
    router._best = lambda scores, count: (scores + torch.rand_like(scores)).topk(count).indices
    found = []
    for flags in runs:
        found.append(train(flags, 1, lambda t: (zero_the_routers(t), torch.manual_seed(0)))[0])
    return found


def test_a_recomputed_layer_routes_as_it_did_the_first_time():
    flags = f"{EXPERTS} --ep 2 --micro-batch-size 3"
    runs = flags, f"{flags} --recompute-granularity full"
    assert_identical(*run_ranks(2, break_ties_at_random, *runs)[0])


def fill_new_tensors_with_nan():
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True


def all_to_the_first_expert(flags, fused=False):
    def prepare(trainer):
        zero_the_routers(trainer)
        fill_new_tensors_with_nan()

    if fused:
        take_the_fused_path()
    return train(f"{flags} --moe-router-topk 1 --lr 0", prepare=prepare)


@pytest.mark.parametrize("fused", [False, True], ids=["loop", "grouped"])
def test_all_tokens_may_go_to_one_expert_and_idle_ones_get_zeros(fused):
    flags = f"{EXPERTS} --moe-router-pre-softmax --micro-batch-size 2"
    (wanted,) = run_ranks(1, all_to_the_first_expert, flags)
    for got in run_ranks(3, all_to_the_first_expert, f"{flags} --ep 3 --zero-stage 3", fused):
        assert_same_run(got, wanted)
        assert got[0][1].metrics["load_imbalance"] == 12
        for name in ("layers.0.mlp.experts.up", "layers.1.mlp.experts.down"):
            gradient = got[0][1].gradients[name]
            assert gradient[0].any() and not gradient[1:].any()


def take_the_fused_path():
    """PyTorch has the grouped matmul on the CPU too."""
    grouped_matmul.is_fused = lambda *_: True


def fused_with_nans(*runs):
    take_the_fused_path()
    return [train(flags, prepare=lambda _: fill_new_tensors_with_nan()) for flags in runs]


def test_the_grouped_matmul_equals_the_loop_and_reads_no_unwritten_memory():
    runs = (f"{EVERYTHING} --micro-batch-size 2 --ep {size}" for size in (1, 2))
    for got in run_ranks(2, fused_with_nans, *runs)[0]:
        assert_same_run(got, alone(EVERYTHING))


def bias_after_a_step(flags):
    trainer = make_trainer(flags)
    bias = mixtures(trainer)[0].router.expert_bias.fill_(1)
    observed_step(trainer, own_batches(trainer, 0))
    return bias


def test_in_bf16_a_bias_near_1_moves_by_its_rate():
    (bias,) = run_ranks(1, bias_after_a_step, f"{EXPERTS} {BIAS} --bf16 --micro-batch-size 12")
    assert (bias - 1).abs().max().item() == pytest.approx(1e-3, rel=1e-3)


def buffers_around_an_overflow(flags):
    trainer = make_trainer(flags)
    before = {name: x.clone() for name, x in trainer.engine.buffers().items()}
    assert trainer.step(own_batches(trainer, 0)).skipped
    return before, dict(trainer.engine.buffers()), mixtures(trainer)[0].balancing.counts


def test_a_skipped_step_moves_neither_the_bias_nor_the_load():
    flags = f"{EVERYTHING} --fp16 --initial-loss-scale 1e12 --micro-batch-size 12"
    ((before, after, counts),) = run_ranks(1, buffers_around_an_overflow, flags)
    assert len(before) == 4 and not counts.any()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def reads_in_a_step(*runs):
    take_the_fused_path()
    found = []
    for flags in runs:
        trainer, reads = make_trainer(flags), []
        batches = own_batches(trainer, 0)
        with HostCopies(reads), Scalars(reads):
            trainer.step(batches)
        found.append(reads)
    return found


def test_the_host_reads_once_a_layer_in_forward_and_only_if_tokens_travel():
    flags = f"{EVERYTHING} --micro-batch-size 2 --recompute-granularity full"
    staying, travelling = run_ranks(2, reads_in_a_step, flags, f"{flags} --ep 2")[0]
    layers, micro_batches = 2, 3
    assert (staying, travelling) == (["tolist"], ["tolist"] * (1 + layers * micro_batches))
