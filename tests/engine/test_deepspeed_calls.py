"""The calls that libraries and scripts make beyond forward, backward and step."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

import megazero
from megazero.compat import fragments
from megazero.errors import UsageError
from tests.engine.support import (
    ADAMW,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGES,
    Pair,
    Routed,
    assert_close,
    assert_same,
    inputs,
    on_ranks,
    own_route,
    same_route,
    settings,
    start,
    train,
)


@on_ranks(2)
def test_discard_gradients_drops_an_outlier(topology):
    for stage in STAGES:
        pair = Pair(Routed(), settings(stage), topology)
        for micro_batches in (1, 2):  # The second backward is the step's last.
            for micro in range(micro_batches):
                if micro:
                    pair.engine.step()
                pair.engine.backward(1e6 * own_route(pair.engine, 9, micro, topology.data.rank))
            pair.engine.discard_gradients()
            pair.train(steps=1)


@pytest.mark.parametrize("caller", ["engine", "module", "optimizer"])
def test_zero_grad_keeps_an_outlier_and_says_so_once(caller, capsys):
    topology = megazero.Topology()
    engine, kept = (start(Routed(), settings(2, 1), topology) for _ in range(2))
    zero_grad = getattr(engine, caller, engine).zero_grad
    zero_grad()
    train(engine, steps=1)
    zero_grad()  # Before a backward or after a step, it is what every script does.
    assert "zero_grad" not in capsys.readouterr().err
    train(kept, steps=1)
    for _ in range(2):
        for each in (engine, kept):
            each.backward(1e6 * each(inputs(9)))
        zero_grad()
        assert_same(train(engine, steps=1), train(kept, steps=1))
    assert capsys.readouterr().err.count("engine.discard_gradients()") == 1


@on_ranks(2)
def test_no_sync_accumulates_as_under_ddp(topology):
    for stage in STAGES:
        counted, by_hand = (start(Routed(), settings(stage, n), topology) for n in (3, 1))
        for step in range(2):
            for micro in range(3):
                with by_hand.no_sync() if micro < 2 else nullcontext():
                    by_hand.backward(same_route(by_hand, step, micro, topology.data.rank) / 3)
            by_hand.step()
        assert_close(by_hand.full_state_dict(), train(counted, steps=2))
    with by_hand.no_sync(), pytest.raises(UsageError, match="inside no_sync"):
        by_hand.step()


@on_ranks(2)
def test_the_batch_may_grow_between_steps(topology):
    pair = Pair(Routed(), settings(2, 1), topology)
    engine = pair.train(steps=1)
    engine.set_train_batch_size(24)
    pair.train(steps=1)
    assert (engine.gradient_accumulation_steps(), engine.global_samples) == (3, 8 + 24)
    with pytest.raises(UsageError, match="use 16"):
        engine.set_train_batch_size(12)
    with pytest.raises(UsageError, match=r"\(8\), and another set_train_batch_size\(16\)"):
        engine.set_train_batch_size(8 + 8 * topology.data.rank)


@on_ranks(2)
def test_the_optimizer_tells_every_rank_of_an_overflow(topology):
    engine = start(Routed(), settings(2, 1, fp16={"enabled": True, "loss_scale": 8}), topology)
    for factor in (1, torch.inf, 1):
        engine.backward(engine(inputs(0)) * (factor if topology.data.rank else 1))
        engine.step()
        assert engine.optimizer.overflow is (factor != 1) is not engine.was_step_applied()


@on_ranks(2)
def test_a_destroyed_engines_model_goes_on_in_another(topology):
    for first, second in ((3, 3), (3, 1), (2, 3), (0, 2)):
        pair = Pair(Routed(), settings(first), topology)
        old = pair.train(steps=1)
        with pytest.raises(UsageError, match=r"destroy\(\) first"):
            start(old.module, settings(second), topology)
        old.destroy()
        torch.testing.assert_close(old(inputs(0)), pair.reference(inputs(0)))
        with pytest.raises(UsageError, match=r"destroy\(\) has freed"):
            old.backward(old(inputs(0)))
        pair.engine = start(old.module, settings(second), topology)
        pair.optimizer = torch.optim.AdamW(pair.reference.parameters(), **ADAMW)
        pair.train(own_route, steps=2)
        with pytest.raises(UsageError, match="another has its model"):
            old(inputs(0))
        buffers = weakref.ref(old._shards.state)
        del old
        gc.collect()
        assert buffers() is None


@on_ranks(2)
def test_an_engine_without_an_optimizer_follows_its_model_into_training(topology):
    for first, second in ((0, 2), (3, 3)):
        model = Routed()
        evaluating = start(model, settings(first, optimizer=None), topology)
        pair = Pair(model, settings(second), topology, Routed())
        pair.train(steps=1)
        torch.testing.assert_close(evaluating(inputs(0)), pair.reference(inputs(0)))
        evaluating.destroy()
        pair.train(steps=1)


@on_ranks(2)
def test_compile_takes_deepspeeds_arguments(topology):
    graphs = []
    pair = Pair(Routed(), settings(3, 1), topology)
    pair.engine.compile(
        lambda graph, _: graphs.append(graph) or graph, compile_kwargs={"dynamic": False}
    )
    assert pair.train(steps=2).is_compiled and graphs


@on_ranks(1)
def test_torch_autocast_computes_in_bf16_and_keeps_fp32_weights(topology):
    model = Routed()
    with torch.autocast("cpu", torch.bfloat16):
        want = model(inputs(0))
    assert want != model(inputs(0))
    autocast = {"enabled": True, "dtype": "bfloat16"}
    engine = start(model, settings(3, torch_autocast=autocast), topology)
    assert engine(inputs(0)) == want and model.first.weight.dtype == torch.float32


@on_ranks(1)
def test_the_loader_drops_a_short_batch_and_each_group_has_its_rate(topology):
    model = Routed()
    groups = [{"params": part.parameters()} for part in (model.first, model.last)]
    warmup = {"warmup_max_lr": [0.1, 0.3], "warmup_num_steps": 2}
    scheduler = {"type": "WarmupLR", "params": warmup}
    engine, _, loader, _ = megazero.initialize(
        model=model,
        model_parameters=groups,
        config=settings(1, dataloader_drop_last=True, scheduler=scheduler),
        training_data=range(11),
    )
    assert [len(batch) for batch in loader] == [4, 4]
    train(engine)
    assert engine.get_lr() == pytest.approx([0.1, 0.3])


def _backward_of_both(pair, micro):
    data = pair.engine.topology.data
    for rank in range(data.size):
        (own_route(pair.reference, 1, micro, rank) / (2 * data.size)).backward()
    pair.engine.backward(own_route(pair.engine, 1, micro, data.rank))


@pytest.mark.parametrize(
    ("stage", "zero"), [(0, {}), (1, {}), (2, {}), (3, OFFLOAD_OPTIMIZER | OFFLOAD_PARAM)]
)
@on_ranks(2)
def test_one_parameters_weights_gradient_and_state_are_read_and_set(topology, stage, zero):
    pair = Pair(Routed(), settings(stage, 2, zero, gradient_clipping=0), topology)
    engine = pair.train(steps=1)
    both = list(zip(engine.module.parameters(), pair.reference.parameters(), strict=True))
    with pytest.raises(UsageError, match="between backward"):
        fragments.safe_get_full_grad(both[0][0])
    for micro in range(2):
        if micro:
            engine.step()
        _backward_of_both(pair, micro)
        for ours, theirs in both:
            torch.testing.assert_close(fragments.safe_get_full_grad(ours), theirs.grad)
    for ours, theirs in both:
        mean, square = (pair.optimizer.state[theirs][key] for key in ("exp_avg", "exp_avg_sq"))
        torch.testing.assert_close(fragments.safe_get_full_fp32_param(ours), theirs.detach())
        torch.testing.assert_close(fragments.safe_get_full_optimizer_state(ours, "exp_avg"), mean)
        fragments.safe_set_full_grad(ours, theirs.grad.add_(0.1))
        fragments.safe_set_full_optimizer_state(ours, square.add_(0.2), "exp_avg_sq")
        fragments.safe_set_local_fp32_param(ours, fragments.safe_get_local_fp32_param(ours) / 2)
        theirs.data /= 2
    with pytest.raises(UsageError, match=r"first\.weight needs a value of shape \(12, 12\)"):
        fragments.safe_set_full_fp32_param(both[0][0], torch.zeros(3))
    for act in (engine.step, pair.optimizer.step, pair.optimizer.zero_grad):
        act()
    pair.train(steps=1)


@on_ranks(2)
def test_in_fp16_a_gradient_is_read_unscaled_and_a_master_keeps_its_digits(topology):
    model = Routed()
    reference = copy.deepcopy(model).half()
    engine = start(model, settings(3, 1, fp16={"enabled": True, "loss_scale": 64}), topology)
    engine.backward(engine(inputs(0)))
    (64 * reference(inputs(0))).backward()
    want = reference.last.weight.grad.float() / 64
    assert torch.equal(fragments.safe_get_full_grad(model.last.weight), want)
    fragments.safe_set_full_fp32_param(model.last.bias, value := torch.tensor([1 + 2**-20]))
    assert torch.equal(engine.full_state_dict()["last.bias"], value)
    with pytest.raises(UsageError, match=r"and another .*\(branches\.1\.bias\)"):
        fragments.safe_get_full_fp32_param(model.branches[topology.data.rank].bias)
    with pytest.raises(UsageError, match="before its first update"):
        fragments.safe_set_full_optimizer_state(model.last.bias, value, "exp_avg")
    with pytest.raises(UsageError, match="no engine's parameter"):
        fragments.safe_get_full_grad(reference.last.weight)
