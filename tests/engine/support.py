"""Small models, and an engine trained beside the same model in plain PyTorch."""

import copy
import functools
import importlib
import inspect

import torch
from torch import nn

import megazero
from tests.ranks import run_ranks

WIDTH = 12
ADAMW = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
CLIP = 0.05  # Low, so that clipping is active on every step.
STAGES = (0, 1, 2, 3)
OFFLOAD_OPTIMIZER = {"offload_optimizer": {"device": "cpu"}}
OFFLOAD_PARAM = {"offload_param": {"device": "cpu"}}


def on_ranks(count, tensor=1):
    """Run a test on real ranks. Its first argument is their topology."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            place = test.__module__, test.__name__
            run_ranks(count, _run_test, *place, tensor, arguments, timeout=280)

        launch.__signature__ = inspect.signature(functools.partial(test, None))
        return launch

    return decorate


def _run_test(module, name, tensor, arguments):
    test = getattr(importlib.import_module(module), name).__wrapped__
    test(megazero.Topology(tensor=tensor), **arguments)


def settings(stage, accumulation=2, zero=None, **rest):
    """Tiny buckets, so that there are many."""
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 200,
            "stage3_param_persistence_threshold": 0,
            **(zero or {}),
        },
        **rest,
    }


class Routed(nn.Module):
    """Applies its branches in the order, and as often, as the batch says."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.last = nn.Linear(WIDTH, 1)

    def forward(self, x, route=(0, 1, 2)):
        x = self.first(x.to(self.first.weight))
        for branch in route:
            x = x + torch.tanh(self.branches[branch](x))
        return self.last(x).float().square().mean()


def inputs(*coordinates):
    generator = torch.Generator().manual_seed(hash(coordinates) % 2**31)
    return torch.randn(4, WIDTH, generator=generator)


def same_route(model, step, micro, rank):
    return model(inputs(step, micro, rank))


def own_route(model, step, micro, rank):
    routes = [[0, 1, 2], [2, 2, 0, 2, 1], [1], [2, 1, 0]]
    return model(inputs(step, micro, rank), routes[(step + micro + rank) % 4])


def start(model, config, topology, **rest):
    return megazero.initialize(model=model, config=config, topology=topology, **rest)[0]


def train(engine, loss_of=same_route, steps=3):
    """Go on from the engine's own step. Returns the weights."""
    for step in range(engine.global_steps, engine.global_steps + steps):
        for micro in range(engine.gradient_accumulation_steps()):
            engine.backward(loss_of(engine, step, micro, engine.topology.data.rank))
            engine.step()
    return engine.full_state_dict()


def assert_close(got, want, tolerance=1e-5):
    """Each tensor, in the L2 norm, with a floor for those whose true value is zero."""
    assert got.keys() == want.keys()
    norms = {name: tensor.double().norm() for name, tensor in want.items()}
    floor = 1e-7 * sum(norm**2 for norm in norms.values()) ** 0.5
    for name, tensor in want.items():
        assert got[name].shape == tensor.shape, name
        error = (got[name].double() - tensor.double()).norm()
        assert error <= tolerance * norms[name] + floor, f"{name} is off by {error:.3g}"


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert torch.equal(got[name], tensor), name


class Pair:
    """An engine, and one process that is given every rank's batches."""

    def __init__(self, model, config, topology, reference=None, make_optimizer=None):
        self.reference = copy.deepcopy(model) if reference is None else reference
        if make_optimizer:
            self.optimizer = make_optimizer(self.reference)
            self.engine = start(model, config, topology, optimizer=make_optimizer(model))
        else:
            self.optimizer = torch.optim.AdamW(self.reference.parameters(), **ADAMW)
            self.engine = start(model, config, topology)
        self._clip = config["gradient_clipping"] or torch.inf

    def train(self, loss_of=same_route, steps=3):
        """Compare every loss, raw gradient and norm, and in the end the weights."""
        for step in range(self.engine.global_steps, self.engine.global_steps + steps):
            self._step(loss_of, step)
        weights = self.engine.full_state_dict()
        want = dict(self.reference.named_parameters(remove_duplicate=False))
        assert_close({name: weights[name] for name in want}, want)
        return self.engine

    def _step(self, loss_of, step):
        engine, reference, data = self.engine, self.reference, self.engine.topology.data
        accumulation = engine.gradient_accumulation_steps()
        for micro in range(accumulation):
            wanted = [loss_of(reference, step, micro, rank) for rank in range(data.size)]
            for loss in wanted:
                if loss.requires_grad:
                    (loss / (accumulation * data.size)).backward()
            loss = loss_of(engine, step, micro, data.rank)
            torch.testing.assert_close(loss, wanted[data.rank], rtol=1e-5, atol=1e-7)
            engine.backward(loss)
            # Not on every step, as reading them finishes the reductions in another way.
            if engine.is_gradient_accumulation_boundary() and step != 1:
                grads = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
                assert_close(engine.full_gradients(), grads)
            engine.step()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), self._clip)
        torch.testing.assert_close(engine.get_global_grad_norm(), float(norm), rtol=1e-5, atol=0)
        self.optimizer.step()
        self.optimizer.zero_grad()
