"""One layer of declared parameters under ZeRO, and the same in plain PyTorch."""

import torch
from torch import nn

from megazero.checkpoint.reader import load_state, open_checkpoint
from megazero.checkpoint.writer import Contents, save_checkpoint
from megazero.kernels.selection.backends import torch_kernels
from megazero.optim.optimizer import ShardedOptimizer
from megazero.optim.rules import AdamW
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.initialization import initialize
from megazero.sharding.parameter import ShardedParam, add_gradients, take_gradients
from megazero.zero.param_group import Placement
from megazero.zero.prefetch import ParamAccess, StaticPrefetcher
from megazero.zero.state import ShardedState
from megazero.zero.units import make_units
from tests.engine.support import ADAMW, CLIP, assert_close

SEED = 5


def declare(spec, dtype=torch.float32, trainable=True):
    sharded = ShardedParam.declare(spec, 1, dtype, torch.device("cpu"))
    sharded.param.requires_grad_(trainable)
    return sharded


class ShardedLayer:
    """`loss_of(params, step, rank)` takes the parameters by name, and a rank of `topology.loss`."""

    def __init__(self, sharded_params, loss_of, zero, topology, group_rules=None):
        self.sharded_params, self.topology, self._loss_of = sharded_params, topology, loss_of
        placement, kernels = Placement.of(zero, topology), torch_kernels()
        self.units = make_units({"layer": sharded_params}, placement)["layer"]
        self.state = ShardedState(self.units, placement)
        self.optimizer = ShardedOptimizer(
            self.state, AdamW(kernels), kernels, CLIP, group_rules=group_rules
        )
        self.state.fill(lambda chunk: initialize(chunk, SEED))

    def step(self, step):
        """Returns the gradient norm."""
        trained = tuple(unit for unit in self.units if unit.trainable)
        access = ParamAccess(self.units, trained, trained)
        with StaticPrefetcher(self.state, [access]).next_access():
            params = {sharded.spec.name: sharded.param for sharded in self.sharded_params}
            self._loss_of(params, step, self.topology.loss.rank).backward()
            add_gradients(take_gradients(self.sharded_params))
        self.state.finish_gradients()
        return self.optimizer.step(lambda sharded: ADAMW).grad_norm

    def weights(self):
        self.state.synchronize()
        return self.state.assemble(lambda unit: unit.weights)

    def save(self, folder):
        save_checkpoint(Contents(self.state), folder)

    def load(self, folder):
        load_state(open_checkpoint(folder, self.topology), self.state, self.optimizer.state_of)


class PlainLayer:
    """One process with every rank's batch. It keeps fp32 masters, and casts them for forward."""

    def __init__(self, sharded_params, loss_of, ranks):
        self._loss_of, self._ranks = loss_of, ranks
        self._dtypes = {sharded.spec.name: sharded.param.dtype for sharded in sharded_params}
        self.masters = {}
        for sharded in sharded_params:
            spec, trainable = sharded.spec, sharded.param.requires_grad
            values = torch.empty(spec.shape, dtype=None if trainable else sharded.param.dtype)
            initialize(LocalChunk(spec, Box.whole(spec.shape), values, True), SEED)
            self.masters[spec.name] = nn.Parameter(values.float(), trainable)

    def step(self, step, optimizers):
        for rank in range(self._ranks):
            params = {name: self.masters[name].to(dtype) for name, dtype in self._dtypes.items()}
            self._loss_of(params, step, rank).backward()
        norm = nn.utils.clip_grad_norm_(self.masters.values(), CLIP)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return norm.item()


def train_both(layer, plain, optimizers, steps):
    for step in steps:
        norm = plain.step(step, optimizers)
        torch.testing.assert_close(layer.step(step), norm, rtol=1e-5, atol=0)
    assert_close(layer.weights(), {name: p.detach() for name, p in plain.masters.items()})
