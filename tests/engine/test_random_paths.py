"""Random models, on ranks that take random paths, in random layouts, equal one process.

For a long run: python -m tests.engine.test_random_paths 1000
"""

import random
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import megazero
from tests.engine.support import (
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    WIDTH,
    Pair,
    inputs,
    settings,
)
from tests.ranks import run_ranks


class Gated(nn.Module):
    """Has a scalar and an empty parameter, and uses its child's weight without calling it."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.zeros(0, WIDTH))
        self.child = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.gate * (x @ self.child.weight) + (x @ self.empty.T).sum()


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


BRANCHES = (lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.LayerNorm(WIDTH), mlp, Gated)
CALLS = ("plain", "plain", "recomputed", "reentrant", "no_grad", "discarded", "borrowed")


class RandomModel(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.branches = nn.ModuleList(draw.choice(BRANCHES)() for _ in range(draw.randint(1, 5)))
        self.last = nn.Linear(WIDTH, WIDTH)
        linears = [branch for branch in self.branches if isinstance(branch, nn.Linear)]
        if linears and draw.random() < 0.5:
            self.last.weight = linears[0].weight
        for param in self.branches.parameters():
            param.requires_grad = draw.random() < 0.8

    def forward(self, x, route):
        for index, call in route:
            x = x + torch.tanh(self._apply_branch(self.branches[index], call, x))
        return self.last(x).square().mean()

    def _apply_branch(self, branch, call, x):
        if call in ("recomputed", "reentrant"):
            return checkpoint(branch, x, use_reentrant=call == "reentrant")
        if call == "borrowed":
            param = next(branch.parameters())
            return checkpoint(lambda x: (x.mean() * param).sum() * x, x, use_reentrant=False)
        with torch.set_grad_enabled(call != "no_grad" and torch.is_grad_enabled()):
            y = branch(x)
        return x if call == "discarded" else y


def draw_layout(draw):
    stage = draw.choice([0, 1, 2, 2, 3, 3, 3, 3])
    zero = {
        "reduce_bucket_size": draw.choice([1, 100, 200, 500_000]),
        "stage3_param_persistence_threshold": draw.choice([0, 0, 13, 100]),
        "overlap_comm": draw.random() < 0.7,
    }
    if stage >= 1 and draw.random() < 0.25:
        zero |= OFFLOAD_OPTIMIZER
    if stage == 3 and draw.random() < 0.25:
        zero |= OFFLOAD_PARAM
    if stage >= 1 and draw.random() < 0.1:
        zero["mics_shard_size"] = 1
    return settings(stage, draw.randint(1, 3), zero)


def check_draw(seed, topology):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, config = RandomModel(draw), draw_layout(draw)
    # Paths that repeat make plans, and a later departure from them is the hard case.
    departure = draw.choice([0, 0.15, 0.5, 1])

    def loss_of(trained, step, micro, rank):
        own = random.Random(hash((seed, step, micro, rank)))
        paths = own if own.random() < departure else random.Random(seed)

        def forward(number):
            steps = range(paths.randint(0, 6))
            route = [(paths.randrange(len(model.branches)), paths.choice(CALLS)) for _ in steps]
            return trained(inputs(step, micro, rank, number).requires_grad_(), route)

        if paths.random() < 0.2:
            with torch.no_grad():
                forward(-1)
        return sum(forward(number) for number in range(paths.choice([1, 1, 1, 2])))

    try:
        Pair(model, config, topology).train(loss_of)
    except Exception as error:
        raise AssertionError(f"draw {seed} failed, with {config}") from error


def check_draws(seeds):
    topology = megazero.Topology()
    for seed in seeds:
        check_draw(seed, topology)
    return len(seeds)


@pytest.mark.parametrize(("ranks", "seeds"), [(2, range(0, 40, 2)), (3, range(1, 20, 2))])
def test_every_draw_equals_one_process(ranks, seeds):
    assert run_ranks(ranks, check_draws, seeds) == [len(seeds)] * ranks


if __name__ == "__main__":
    from tests.engine import test_random_paths

    for size in (2, 3):
        share = range(size - 2, int(sys.argv[1]), 2)
        counts = run_ranks(size, test_random_paths.check_draws, share, timeout=3600)
        print(f"{counts[0]} draws on {size} ranks equal one process", flush=True)
