"""`megazero plan`: the best layouts for a model, a batch and a cluster."""

import argparse
import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megazero import cli
from megazero.config.command_line import CommandParser, destination, typed
from megazero.config.flag import dashed
from megazero.config.gpus import GPUS, find_gpu
from megazero.config.limits import MAX_RANKS, RANKS
from megazero.config.values import NON_NEGATIVE, Kind, at_most, integer, listing, number
from megazero.errors import UsageError
from megazero.log import logger
from megazero.planning.cluster import Cluster
from megazero.planning.request import read_request

_FIGURE = number("a number from 1e-30 to 1e30", lambda value: 1e-30 <= value <= 1e30)
_MICROSECONDS = at_most(1e30, NON_NEGATIVE)
_FIGURES = {
    "gpus_per_node": (RANKS, f"default: {Cluster.gpus_per_node}"),
    "memory_gib": (_FIGURE, "a GPU's memory"),
    "teraflops": (_FIGURE, "sustained by large matmuls, in the run's precision, not counting FP8"),
    "memory_speed": (_FIGURE, "GB/s, reads and writes together"),
    "peer_speed": (_FIGURE, "GB/s that a GPU sends to the others of its node"),
    "network_speed": (_FIGURE, "GB/s that a GPU sends to other nodes"),
    "host_speed": (_FIGURE, "GB/s between a GPU and host memory, each way"),
    "latency_us": (_MICROSECONDS, f"of one message (default: {Cluster.latency_us:g})"),
    "overhead_us": (_MICROSECONDS, f"of calling one operator (default: {Cluster.overhead_us:g})"),
}
_PCIE_SPEED = 25.0


def main(argv: Sequence[str]) -> int:
    flags, rest = _parser().parse_known_args(argv)
    request = read_request(rest, flags.gpus)
    dtype, notices = request.config.precision.dtype, request.notices
    cluster = _cluster(flags, dtype)
    gpu, fp8 = find_gpu(flags.gpu or ""), request.config.precision.fp8
    if gpu and fp8 and gpu.fp8_recipe != fp8.recipe:
        remedy = f"use --fp8-recipe {gpu.fp8_recipe}" if gpu.fp8_recipe else "leave FP8 out"
        raise UsageError(f"--gpu {gpu.name} cannot run --fp8-recipe {fp8.recipe}; {remedy}")
    if dtype == "float32" and not cluster.cpu:
        notices += ("without --bf16 or --fp16 this is a plan for fp32, which is far slower",)
    for notice in notices:
        logger.warning(notice)

    # Not sooner: they load torch, and help and refusals are instant.
    from megazero.planning.advice import explain_failure
    from megazero.planning.drawing import draw_schedule
    from megazero.planning.report import describe, topology_file
    from megazero.planning.search import Planner

    gc.freeze()  # Or the collector walks all of torch's objects again and again.
    planner = Planner(request, cluster)
    estimates = planner.best(flags.top)
    if not estimates:
        raise UsageError(explain_failure(planner))
    print(describe(planner, estimates))
    best = estimates[0]
    if flags.output:
        _write(flags.output, topology_file(best.layout, flags.output.suffix))
    if flags.svg:
        _write(flags.svg, draw_schedule(best, planner.shares(best.layout).micro_batches))
    return 0


def _parser() -> CommandParser:
    parser = CommandParser(
        "megazero plan",
        "Estimate the best layouts. Takes the flags of `megazero pretrain` too, of which the "
        "model, --seq-length and --global-batch-size are required. Layout flags stay as given.",
    )
    add = parser.add_argument

    def numeric(flag: str, kind: Kind, **options: Any) -> None:
        add(flag, type=typed(kind), metavar=kind.metavar, **options)

    numeric("--gpus", integer(1, MAX_RANKS), required=True, help="how many the run has")
    add("--gpu", metavar="NAME", help=f"{_names()}; the figures below replace its own")
    add("--cpu", action="store_true", help="the ranks are CPU processes, with the figures below")
    for name, (kind, meaning) in _FIGURES.items():
        numeric(dashed(name), kind, help=meaning)
    numeric("--top", integer(1, 20), default=5, help="how many layouts to show (default: 5)")
    add("--output", type=destination, metavar="FILE", help="write the best as a --topology file")
    add("--svg", type=destination, metavar="FILE", help="draw its pipeline schedule")
    return parser


def _cluster(flags: argparse.Namespace, dtype: str) -> Cluster:
    given = {name: vars(flags)[name] for name in _FIGURES if vars(flags)[name] is not None}
    if flags.gpu is not None:
        if flags.cpu:
            raise UsageError("--gpu and --cpu exclude each other; keep one")
        if (gpu := find_gpu(flags.gpu)) is None:
            raise UsageError(f"unknown --gpu {flags.gpu!r}; use {_names()}, or give its figures")
        return replace(Cluster.of(gpu, flags.gpus, dtype), **given)
    required = ["memory_gib", "teraflops", "memory_speed", "peer_speed"]
    required += ["network_speed"] * (flags.gpus > given.get("gpus_per_node", Cluster.gpus_per_node))
    if missing := [dashed(name) for name in required if name not in given]:
        named = "" if flags.cpu else f", or name a --gpu: {_names()}"
        raise UsageError(f"give {listing(missing, 'and')}{named}")
    host_speed = given["memory_speed"] if flags.cpu else _PCIE_SPEED
    defaults = {"network_speed": given["peer_speed"], "host_speed": host_speed}
    return Cluster(flags.gpus, **(defaults | given), cpu=flags.cpu)


def _names() -> str:
    return listing((gpu.name for gpu in GPUS), "or")


def _write(file: Path, content: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
    print(f"wrote {file}")


if __name__ == "__main__":
    sys.exit(cli.main(["plan", *sys.argv[1:]]))
