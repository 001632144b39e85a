"""Optimizer groups with update rules of their own."""

import pytest
import torch

from megazero.checkpoint.reader import Checkpoint
from megazero.config.layout import ZeroConfig
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.optim.rules import MomentumSgd
from megazero.sharding.spec import Normal, ParamSpec
from tests.engine.support import ADAMW, WIDTH, inputs
from tests.ranks import run_ranks
from tests.zero.support import PlainLayer, ShardedLayer, declare, train_both

MOMENTUM = 0.9
MATRICES = {"up": (20, WIDTH), "down": (7, 20)}


class ShapeScaledSgd(MomentumSgd):
    """As in Muon, a matrix's rate depends on its logical shape, which no shard has."""

    def apply(self, update):
        for index, spec in enumerate(update.specs):
            update.settings[index] = {**update.settings[index], "lr": rate_for(spec.shape)}
        super().apply(update)


def rate_for(shape):
    return shape[0] / shape[1]


def parameters():
    matrices = (
        ParamSpec(*entry, Normal(0.3), optimizer_group="matrix") for entry in MATRICES.items()
    )
    return [*map(declare, matrices), declare(ParamSpec("bias", (20,), Normal(0.3)))]


def loss_of(params, step, rank):
    hidden = torch.tanh(inputs(step, rank) @ params["up"].T + params["bias"])
    return (hidden @ params["down"].T).square().mean()


def train_with_two_rules(folder):
    topology, rules = Topology(), {"matrix": ShapeScaledSgd(MOMENTUM)}
    plain = PlainLayer(parameters(), loss_of, topology.loss.size)
    groups = [{"params": [plain.masters[n]], "lr": rate_for(s)} for n, s in MATRICES.items()]
    optimizers = [
        torch.optim.SGD(groups, momentum=MOMENTUM, weight_decay=ADAMW["weight_decay"]),
        torch.optim.AdamW([plain.masters["bias"]], **ADAMW),
    ]
    layer = ShardedLayer(parameters(), loss_of, ZeroConfig(3), topology, rules)
    train_both(layer, plain, optimizers, range(3))
    layer.save(folder)

    resumed = ShardedLayer(parameters(), loss_of, ZeroConfig(1), topology, rules)
    resumed.load(folder)
    train_both(resumed, plain, optimizers, range(3, 5))

    with pytest.raises(UsageError, match=r"kept \['momentum_buffer'\] for up"):
        ShardedLayer(parameters(), loss_of, ZeroConfig(1), topology).load(folder)


def test_two_rules_in_one_optimizer_equal_two_optimizers_and_resume(tmp_path):
    run_ranks(2, train_with_two_rules, tmp_path / "saved")
    stored = Checkpoint(tmp_path / "saved").tensors
    assert stored["down"].state == ("momentum_buffer",)
    assert stored["bias"].state == ("exp_avg", "exp_avg_sq")
