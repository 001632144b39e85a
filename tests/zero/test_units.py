"""A layer of several kinds of parameter becomes several units, and trains as in plain PyTorch."""

import pytest
import torch

from megazero.checkpoint.reader import Checkpoint
from megazero.config.layout import ZeroConfig
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.sharding.spec import Normal, ParamSpec
from megazero.training.replicas import find_drift
from megazero.zero.checksum import checksum
from megazero.zero.param_group import FlatParamGroup, Placement
from megazero.zero.units import make_units
from tests.engine.support import ADAMW, WIDTH, Pair, Routed, assert_same, inputs, settings
from tests.ranks import run_ranks
from tests.zero.support import PlainLayer, ShardedLayer, declare, train_both

INIT = Normal(0.3)


def mixed_layer():
    return [
        declare(ParamSpec("up", (20, WIDTH), INIT), torch.bfloat16),
        declare(ParamSpec("gain", (20,), INIT)),
        declare(ParamSpec("frozen", (20, 20), INIT), torch.bfloat16, trainable=False),
        declare(ParamSpec("down", (7, 20), INIT), torch.bfloat16),
        declare(ParamSpec("temperature", (), INIT)),
    ]


def mixed_loss(params, step, rank):
    hidden = (inputs(step, rank).bfloat16() @ params["up"].T) * params["gain"]
    output = hidden.bfloat16() @ params["frozen"] @ params["down"].T
    return (output.float() * params["temperature"].exp()).square().mean()


def test_one_kind_keeps_the_layers_name_and_layout_and_several_are_numbered():
    placement = Placement.of(ZeroConfig(), Topology())
    plain = [declare(ParamSpec(name, (size,))) for name, size in (("a", 70), ("b", 3))]
    units = make_units({"plain": plain, "mixed": mixed_layer(), "empty": []}, placement)
    (only,), by_hand = units["plain"], FlatParamGroup("plain", plain, placement, torch.float32)
    assert only.name == "plain" and vars(only.layout) == vars(by_hand.layout)
    assert {unit.name: [spec.name for spec in unit.specs] for unit in units["mixed"]} == {
        "mixed/0": ["up", "down"],
        "mixed/1": ["gain", "temperature"],
        "mixed/2": ["frozen"],
    }
    assert units["empty"] == ()


def train_mixed_and_resume(folder):
    topology = Topology()
    plain = PlainLayer(mixed_layer(), mixed_loss, topology.loss.size)
    optimizer = torch.optim.AdamW(plain.masters.values(), **ADAMW)
    offloaded = ZeroConfig(3, offload_optimizer=True, offload_param=True)
    previous = None
    for number, zero in enumerate([ZeroConfig(3), ZeroConfig(0), offloaded, ZeroConfig(2)]):
        layer = ShardedLayer(mixed_layer(), mixed_loss, zero, topology)
        if previous:
            layer.load(folder / str(number - 1))
            assert_same(layer.weights(), previous.weights())
        train_both(layer, plain, [optimizer], range(2 * number, 2 * number + 2))
        layer.save(folder / str(number))
        half, single, frozen = layer.units
        assert set(half.state) == {"master", *single.state} == {"master", "exp_avg", "exp_avg_sq"}
        assert "master" not in single.state
        assert not frozen.state and "gradients" not in vars(frozen)
        assert find_drift(layer.state) is None
        previous = layer


def test_a_bf16_layer_with_fp32_scalar_and_frozen_parameters_equals_pytorch(tmp_path):
    run_ranks(3, train_mixed_and_resume, tmp_path)
    stored = Checkpoint(tmp_path / "3").tensors
    assert (stored["frozen"].dtype, stored["frozen"].state) == (torch.bfloat16, ())
    assert (stored["temperature"].shape, stored["temperature"].steps) == ((), 8)


def layer_with_experts(own):
    experts = ParamSpec("experts", (2, 15, WIDTH), INIT, own_experts=own)
    return [declare(ParamSpec("shared", (WIDTH, WIDTH), INIT)), declare(experts)]


def expert_loss(params, step, rank):
    """In the default order, a rank's expert is its parity."""
    hidden, experts = torch.tanh(inputs(step, rank) @ params["shared"]), params["experts"]
    return (hidden @ experts[rank % len(experts)].T).square().mean()


def train_with_experts(folder):
    topology = Topology(context=2, expert=2)
    own = range(topology.expert.rank, topology.expert.rank + 1)
    plain = PlainLayer(layer_with_experts(range(2)), expert_loss, 4)
    optimizer = torch.optim.AdamW(plain.masters.values(), **ADAMW)
    shard_sizes = []
    for number, zero in enumerate([ZeroConfig(3), ZeroConfig(2, shard_size=2), ZeroConfig(0)]):
        layer = ShardedLayer(layer_with_experts(own), expert_loss, zero, topology)
        if number:
            layer.load(folder / str(number - 1))
        train_both(layer, plain, [optimizer], range(2 * number, 2 * number + 2))
        layer.save(folder / str(number))
        assert find_drift(layer.state) is None
        shard_sizes.append([unit.placement.shards.size for unit in layer.units])
    assert shard_sizes == [[4, 2], [2, 2], [1, 1]]
    if topology.world.rank == 3:
        layer.units[1].weights[0] += 1
    assert find_drift(layer.state).startswith("experts differs")

    # Only the last stage has experts, but the first must help to make their groups.
    staged = Topology(pipeline=2, expert=2)
    shared, experts = layer_with_experts(range(staged.expert.rank, staged.expert.rank + 1))
    layer = ShardedLayer([experts if staged.pipeline.rank else shared], None, ZeroConfig(3), staged)
    assert_same(layer.weights(), PlainLayer(layer_with_experts(range(2)), None, 0).masters)

    for other, words in ((topology, "a model's attention"), (Topology(expert=2), "expert")):
        with pytest.raises(UsageError, match=words):
            Pair(Routed(), settings(3), other)


def test_each_unit_is_summed_and_sharded_over_its_own_axes(tmp_path):
    run_ranks(4, train_with_experts, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_the_checksum_sees_values_and_places_and_not_strides(dtype):
    values = torch.tensor([[0, 1, 1], [1, 0, 0]]).to(dtype)
    assert checksum(values.T) == checksum(values.T.contiguous()) != checksum(values)
    assert checksum(values[0, 1]) == checksum(values[0, 1].expand(1)) != checksum(values[0, 0])
    assert checksum(values[:0]) == 0
