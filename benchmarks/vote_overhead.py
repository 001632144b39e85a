"""What the vote costs ranks that all take the same path.

    torchrun --nproc-per-node 2 benchmarks/vote_overhead.py

One engine trains a transformer. In every other step each rank counts only its own ballot, which
is what a model with a declared order would do, and is right here because the ballots are equal.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import megazero
from megazero.distributed.group import Group
from megazero.distributed.topology import Topology

WARM_UP = 3  # Pairs of steps.


def measure(args: argparse.Namespace, stage: int, topology: Topology) -> str:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(args.width, 4, 4 * args.width, 0.0, batch_first=True)
    engine, *_ = megazero.initialize(
        model=nn.TransformerEncoder(layer, args.layers),
        topology=topology,
        config={
            "train_micro_batch_size_per_gpu": args.batch,
            "gradient_accumulation_steps": args.accumulation,
            "bf16": {"enabled": topology.device.type == "cuda"},
            "optimizer": {"type": "AdamW"},
            "zero_optimization": {"stage": stage},
        },
    )
    batch = torch.randn(args.batch, args.length, args.width).to(next(engine.parameters()))
    vote = engine._model._order._vote
    groups = {True: vote._group, False: Group.alone()}

    def step(voting: bool) -> float:
        vote._group = groups[voting]
        topology.world.barrier()
        started = time.perf_counter()
        for _ in range(args.accumulation):
            engine.backward(engine(batch).square().mean())
            engine.step()
        topology.world.barrier()
        return time.perf_counter() - started

    # Each kind goes first in turn, so that neither inherits the other's caches.
    orders = [(True, False), (False, True)]
    pairs = [{kind: step(kind) for kind in orders[n % 2]} for n in range(WARM_UP + args.pairs)]
    pairs = pairs[WARM_UP:]
    low, median, high = statistics.quantiles(pair[True] / pair[False] - 1 for pair in pairs)
    plain = statistics.median(pair[False] for pair in pairs)
    return (
        f"stage {stage}: {plain * 1e3:.0f} ms a step without votes; with them {median:+.1%} "
        f"(quartiles {low:+.1%} and {high:+.1%}, {len(pairs)} pairs)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"width": 256, "layers": 4, "batch": 4, "length": 128, "accumulation": 2, "pairs": 30}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2, 3])
    args = parser.parse_args()
    topology = megazero.Topology()
    if topology.data.size == 1:
        parser.error("one rank has nobody to vote with; start it with torchrun")
    for stage in args.stages:
        result = measure(args, stage, topology)
        if topology.world.rank == 0:
            print(result, flush=True)


if __name__ == "__main__":
    main()
