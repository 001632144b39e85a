"""16-bit training, and gradients that are not finite."""

import functools
import math

import pytest
import torch

from megazero.errors import RunError
from megazero.training.health import Health
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    NO_DROPOUT,
    assert_same_tensors,
    gradient_error,
    layout,
    make_trainer,
    own_batches,
    sharded_params,
    train,
    train_each,
    weights,
)

SMALL = f"{GPT} --micro-batch-size 3"


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --initial-loss-scale 1024"])
def test_16_bit_layouts_err_at_most_twice_as_much_as_one_process(precision):
    flags = f"{SMALL} --optimizer sgd"
    exact, alone = run_ranks(1, train_each, flags, f"{flags} {precision}")[0]
    layouts = [*(layout(zero=stage) for stage in range(4)), layout(tp=2, sp=True), layout(pp=2)]
    assert 0 < gradient_error(alone, exact) < 0.03 * exact[-1].norm
    for steps in run_ranks(2, train_each, *(f"{flags} {precision} {each}" for each in layouts))[0]:
        assert gradient_error(steps, exact) <= 2 * gradient_error(alone, exact)


def vectors_gradients(flags):
    """Of one micro-batch, so that no sum in the fp32 buffer hides an earlier rounding."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    batch = "--micro-batch-size 6 --global-batch-size 6"
    (step,) = train(f"{flags} --bf16 --num-layers 1 {batch}", steps=1)
    return {name: grad for name, grad in step.gradients.items() if grad.dim() == 1}


@pytest.mark.parametrize(
    "flags",
    [
        GPT,
        f"{GPT} {NO_DROPOUT} --compile",
        f"{GPT} {NO_DROPOUT} --num-attention-heads 2 --kernel-backend triton",
        f"{LLAMA} {NO_DROPOUT} --qk-layernorm --add-qkv-bias --apply-layernorm-1p",
    ],
    ids=["dropout", "compiled", "triton", "llama"],
)
def test_norm_and_bias_gradients_reach_the_buffer_unrounded(flags):
    grads = run_ranks(1, vectors_gradients, flags)[0]
    assert len(grads) >= 6
    for name, grad in grads.items():
        assert not torch.equal(grad, grad.bfloat16().float()), name


def spoil(trainer, name, value):
    """From now on, one element of this rank's gradient of that parameter is `value`."""
    sharded = sharded_params(trainer)[name]
    (unit,) = (unit for unit in trainer.engine.state.units if sharded in unit.sharded_params)
    reduce = unit.gradients.start_reduce

    def spoil_and_reduce():
        sharded.main_grad.view(-1)[0] = value
        return reduce()

    unit.gradients.start_reduce = spoil_and_reduce
    return lambda: setattr(unit.gradients, "start_reduce", reduce)


def everything(trainer):
    state, found = trainer.engine.state, weights(trainer)
    for kind in ("exp_avg", "exp_avg_sq"):
        found |= {f"{kind} {k}": v for k, v in state.assemble(lambda u, k=kind: u.state[k]).items()}
    found |= {f"16-bit {unit}": unit.parameters.shard.clone() for unit in state.units}
    return found | {f"steps {unit}": unit.steps.clone() for unit in state.units}


def overflow_on_rank_zero(flags):
    trainer = make_trainer(flags)
    trainer.step(own_batches(trainer, 0))
    before = everything(trainer)
    mend = (
        spoil(trainer, "layers.0.mlp.up.weight", math.inf)
        if not trainer.topology.world.rank
        else None
    )
    bad = trainer.step(own_batches(trainer, 1))
    assert_same_tensors(everything(trainer), before)
    if mend:
        mend()
    return bad, trainer.step(own_batches(trainer, 2))


@pytest.mark.parametrize(
    ("flags", "next_scale"),
    [
        (f"--fp16 --initial-loss-scale 64 --hysteresis 1 {layout(pp=2)}", 32),
        (f"--bf16 {layout(zero=2)}", 1),
    ],
)
def test_an_overflow_on_one_rank_makes_all_skip_and_changes_nothing(flags, next_scale):
    flags = f"{SMALL} {flags} --lr-decay-style linear"
    for bad, good in run_ranks(2, overflow_on_rank_zero, flags):
        assert bad.skipped
        assert not good.skipped
        assert good.loss_scale == next_scale
        assert good.learning_rate == bad.learning_rate
        assert good.consumed_samples == 36


def run_until_stopped(trainer):
    health, notices = Health(trainer), []
    with pytest.raises(RunError) as stop:
        for step in range(50):
            batches = own_batches(trainer, step)
            notices.append(health.check(trainer.step(batches), batches))
    return notices, str(stop.value)


def always_nan(flags):
    trainer = make_trainer(flags)
    if "layers.2.mlp_norm.weight" in sharded_params(trainer):
        spoil(trainer, "layers.2.mlp_norm.weight", math.nan)
    return run_until_stopped(trainer)


def test_endless_bad_gradients_are_each_reported_and_then_stop_the_run_by_name():
    for notices, stop in run_ranks(2, always_nan, f"{SMALL} {layout(pp=2)} --max-skipped-steps 3"):
        assert notices == [f"iteration {n} was skipped: its gradient is not finite" for n in (1, 2)]
        assert "the gradient of layers.2.mlp_norm.weight is not finite" in stop


def huge_activation(flags):
    trainer = make_trainer(flags)
    with torch.no_grad():
        for name, sharded in sharded_params(trainer).items():
            if name in ("layers.1.mlp.down.bias", "layers.1.attention.out.bias"):
                sharded.param[0] = 60000
    return *run_until_stopped(trainer), trainer.scaler.scale


def test_a_forward_that_overflows_fp16_is_named_after_a_few_tries():
    flags = f"{SMALL} {layout(pp=2)} --fp16 --max-skipped-steps 3"
    for notices, stop, scale in run_ranks(2, huge_activation, flags):
        assert len(notices) == 2
        assert "the forward pass overflowed in layers.1;" in stop
        assert scale == 2**32
