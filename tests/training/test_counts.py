"""Counts that are the same on any device: bytes sent, reads by the host, and memory held."""

import gc
import math
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from megazero.distributed.watchdog import observer
from tests.ranks import run_ranks
from tests.training.harness import GPT, NO_DROPOUT, layout, make_trainer, own_batches

LAYERS, WIDTH, VOCABULARY, LENGTH, MICRO_BATCHES = 4, 128, 256, 16, 2
MODEL = (
    f"{GPT} {NO_DROPOUT} --num-layers {LAYERS} --hidden-size {WIDTH} --num-attention-heads 4 "
    f"--vocab-size {VOCABULARY} --seq-length {LENGTH} --max-position-embeddings {LENGTH}"
)
BLOCK, TABLE = 12 * WIDTH**2 + 13 * WIDTH, VOCABULARY * WIDTH
PARAMETERS = LAYERS * BLOCK + TABLE + (LENGTH + 2) * WIDTH


def bytes_in_a_step(*runs):
    sent = []
    for flags in runs:
        trainer = make_trainer(flags)
        trainer.topology.comm_stats.bytes_sent.clear()
        trainer.step(own_batches(trainer, 0))
        sent.append(trainer.topology.comm_stats.bytes_sent.total())
    return sent


def test_data_parallel_bytes_follow_the_zero_formulas():
    ranks, m = 3, MICRO_BATCHES
    share = (ranks - 1) / ranks
    reduce, gather = 4 * PARAMETERS * share, 2 * PARAMETERS * share  # fp32 and bf16.
    # Stage 3 gathers for forward and again for backward, except where the two meet: the last block
    # stays for its backward, and the first for the next forward. The positions and the final norm
    # are needed only once.
    kept = (2 * m - 1) * BLOCK + m * (LENGTH + 2) * WIDTH
    formulas = [
        2 * reduce,
        reduce + gather,
        m * reduce + gather,
        m * reduce + 2 * m * gather - 2 * kept * share,
    ]
    flags = f"{MODEL} --bf16 --global-batch-size {ranks * m}"
    sent = run_ranks(ranks, bytes_in_a_step, *(f"{flags} --zero-stage {z}" for z in range(4)))[0]
    assert sent == pytest.approx(formulas, rel=0.02)


def test_tensor_and_pipeline_bytes_follow_their_formulas():
    m, rows = MICRO_BATCHES, 8
    activation = 4 * rows * LENGTH * WIDTH
    # On two ranks an all-reduce sends the tensor once. There are four for each block, and one at
    # each end. Sequence parallelism splits each in two halves, gathers two inputs of each block
    # again in backward, and adds a half at each end.
    copies = 4 * (6 * LAYERS + LENGTH + 2) * WIDTH
    formulas = {
        layout(tp=2): m * activation * (4 * LAYERS + 2) + copies,
        layout(tp=2, sp=True): m * activation * (5 * LAYERS + 2) + copies,
        layout(pp=2): m * activation + 4 * TABLE,
        f"{layout(pp=2)} --pipeline-schedule zero-bubble": m * activation + 4 * TABLE,
        f"{layout(pp=2)} --pipeline-schedule interleaved": 3 * m * activation + 4 * TABLE,
    }
    flags = f"{MODEL} --micro-batch-size {rows} --global-batch-size {rows * m}"
    for sent in run_ranks(2, bytes_in_a_step, *(f"{flags} {each}" for each in formulas)):
        assert sent == pytest.approx(list(formulas.values()), rel=0.02)


class HostCopies(TorchFunctionMode):
    """Counts copies to the host, and makes code take the branch that it takes on a GPU."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        if function.__name__ in ("tolist", "numpy", "cpu"):
            self.reads.append(function.__name__)
        return function(*args, **kwargs or {})


class Scalars(TorchDispatchMode):
    """Counts the operators whose result the host must wait for, in backward too."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
            indexing = operator == torch.ops.aten.index.Tensor  # It waits only for a mask.
            if not indexing or any(i is not None and i.dtype == torch.bool for i in args[1]):
                self.reads.append(str(operator))
        return operator(*args, **kwargs or {})


def reads_in_a_step(flags):
    trainer, reads = make_trainer(flags), []
    batches = own_batches(trainer, 0)
    with HostCopies(reads), Scalars(reads):
        trainer.step(batches)
    return reads


def test_the_host_reads_the_device_once_a_step():
    flags = f"{GPT} {layout(2, 2, 3, sp=True)} --fp16 --loss-scale 8 --micro-batch-size 3"
    assert run_ranks(8, reads_in_a_step, flags) == [["tolist"]] * 8


def live_bytes():
    gc.collect()
    tensors = (thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor))
    storages = {s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in tensors)}
    return sum(storages.values())


def bytes_held(flags):
    """Between steps, and at the most while backward is under way."""
    gc.freeze()  # What the fork server made is then out of sight, and not searched.
    trainer = make_trainer(flags)
    trainer.step(own_batches(trainer, 0))
    between, during, start = live_bytes(), [], trainer.engine.state.reductions.start

    def measure_and_start(units):
        during.append(live_bytes())
        start(units)

    trainer.engine.state.reductions.start = measure_and_start
    trainer.step(own_batches(trainer, 1))
    return between, max(during)


@pytest.mark.parametrize(
    ("stage", "per_parameter"), [(0, 18), (1, 6 + 12 / 2), (2, 2 + 16 / 2), (3, 18 / 2)]
)
def test_model_state_follows_the_zero_formulas(stage, per_parameter):
    layers = 12
    flags = f"{MODEL} --num-layers {layers} --bf16 --zero-stage {stage} --global-batch-size 2"
    between, during = run_ranks(2, bytes_held, flags)[0]
    state = per_parameter * (PARAMETERS + (layers - LAYERS) * BLOCK)
    assert between == pytest.approx(state, rel=0.05)
    # Two blocks' gradients with the half that arrives for one, and three blocks' weights.
    # At stage 1 there are only the halves that gloo receives, for up to four reductions.
    in_flight = (stage == 1) * 4 * 4 * BLOCK / 2
    in_flight += (stage >= 2) * 4 * (2.5 * BLOCK + TABLE) + (stage == 3) * 2 * 3 * BLOCK
    assert during <= 1.05 * state + in_flight


def test_the_watchdog_keeps_no_tensor_of_a_frame_that_it_has_looked_at():
    def work():
        tensor = torch.zeros(1)
        with ThreadPoolExecutor(1) as watchdog:
            watchdog.submit(observer._undeclared_work).result()
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert work()() is None
    finally:
        gc.enable()


def memory_over_a_long_run(flags):
    gc.freeze()
    trainer, samples = make_trainer(flags), []
    batches = own_batches(trainer, 0)
    for step in range(1, 501):
        report = trainer.step(batches)
        if step in (50, 500):
            held, objects = live_bytes(), gc.get_objects()
            # The histories of recent operations are bounded, but are still filling.
            recent = sum(len(thing) for thing in objects if type(thing) is deque and thing.maxlen)
            samples.append((held, len(objects) - recent))
            del objects
    assert math.isfinite(report.loss)
    return samples


def test_memory_does_not_grow_over_500_steps():
    flags = f"{GPT} {NO_DROPOUT} --num-layers 1 --zero-stage 3 --global-batch-size 2"
    (early_bytes, early_objects), (late_bytes, late_objects) = run_ranks(
        2, memory_over_a_long_run, flags
    )[0]
    # Less than one of each a step. Not none: gloo's thread may still hold the step's last sum.
    assert late_bytes - early_bytes < 450
    assert late_objects - early_objects < 450
