"""A small mixture with everything on, and what a run of it leaves behind."""

import functools

from megazero.diagnostics.verify import observed_step
from tests.ranks import run_ranks
from tests.training import harness
from tests.training.harness import LLAMA, assert_agree, make_trainer, own_batches

EXPERTS = f"{LLAMA} --num-layers 2 --num-experts 12 --moe-ffn-hidden-size 12 --moe-router-topk 4"
LOSSES = (
    "--moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.3 0.2 "
    "--moe-z-loss-coeff 0.05"
)
BIAS = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
# With Megatron's default dropout, which is on.
EVERYTHING = (
    f"{EXPERTS} {LOSSES} {BIAS} --moe-router-bias-update-rate 0.02 --moe-router-num-groups 3 "
    "--moe-router-group-topk 2 --moe-shared-expert-intermediate-size 12 --moe-shared-expert-gate "
    "--moe-per-layer-logging"
)


def train(flags, steps=2, prepare=None):
    """The steps, and this rank's saved buffers after them."""
    trainer = make_trainer(flags)
    if prepare:
        prepare(trainer)
    taken = [observed_step(trainer, own_batches(trainer, step)) for step in range(steps)]
    return taken, dict(trainer.engine.buffers())


def train_each(*runs):
    return [train(flags) for flags in runs]


@functools.cache
def alone(flags):
    return run_ranks(1, train, f"{flags} --micro-batch-size {harness.BATCH}")[0]


def assert_same_run(got, want):
    (steps, buffers), (wanted, wanted_buffers) = got, want
    assert_agree(steps, wanted)
    for step, reference in zip(steps, wanted, strict=True):
        assert step.metrics.keys() == reference.metrics.keys()
        for name, value in reference.metrics.items():
            assert abs(step.metrics[name] - value) <= 1e-5 * abs(value), name
    # They come from whole counts, so no bit differs.
    harness.assert_same_tensors(buffers, {name: wanted_buffers[name] for name in buffers})


def mixtures(trainer):
    modules = (module for layer in trainer.engine.layers for module in layer.module.modules())
    return [module for module in modules if hasattr(module, "router")]
