"""Trains on from a checkpoint, and compares each step's fingerprint with a metrics file's."""

import json
import math
from pathlib import Path
from typing import Any

from megazero.checkpoint.errors import on_first_rank
from megazero.config import hub
from megazero.distributed.agreement import require_agreement
from megazero.distributed.rendezvous import leave
from megazero.errors import RunError, UsageError
from megazero.log import prefixed
from megazero.training.job import Job
from megazero.training.resuming import start_run
from megazero.training.trainer import StepReport, join_job

Line = dict[str, Any]


def recorded_steps(path: Path, after: int) -> dict[int, Line]:
    """By iteration: those with a fingerprint, and those that --iterations-to-skip passed over."""
    steps: dict[int, Line] = {}
    last = 0
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if line := _parsed(text, f"--against {path}, line {number},"):
                    last = line["iteration"] if "fingerprint" in line else last
                    steps |= {line["iteration"]: line} if line["iteration"] > after else {}
    except OSError as error:
        raise UsageError(f"cannot read --against {path}: {error.strerror}") from None
    if not last:
        raise UsageError(f"--against {path} has no fingerprint; only a --bit-exact run writes them")
    if last <= after:
        raise UsageError(
            f"--against {path} has no fingerprint after iteration {last}, and the checkpoint is "
            f"at {after}; choose an earlier one with --ckpt-step"
        )
    return steps


def _parsed(text: bytes, where: str) -> Line | None:
    """None for a line of another kind, and for one that a live run has not finished."""
    try:
        match json.loads(text):
            case {"iteration": int(), "fingerprint": str(), "layer_fingerprints": {}} as line:
                return line
            case {"iteration": int(), "skipped": True, "tokens_per_second": None} as line:
                return line
            case {"iteration": int()} as line if "fingerprint" not in line:
                return None
    except ValueError:
        if not (text.endswith(b"\n") and text.strip()):
            return None
    raise UsageError(f"{where} is not a line of a --metrics-file")


def replay(job: Job, against: Path) -> None:
    """Each rank runs this. It raises at the first step that differs."""
    hub.pins |= job.pins
    topology = join_job(job.config)
    require_agreement(topology, job.common_settings())
    run = start_run(job, topology)

    def show(text: str) -> None:
        if topology.world.rank == 0:
            print(text, flush=True)

    for notice in (*job.notices, *run.trainer.kernel_choice.notices, *run.notices):
        show(prefixed(notice))
    trainer, lines = run.trainer, dict[int, Line]()  # Only the first rank holds them.
    first, count = trainer.progress.iteration + 1, 0

    def read() -> int:
        lines.update(recorded_steps(against, first - 1))
        return max(lines)

    last = on_first_rank(topology, f"reading {against}", read)
    if interval := job.config.checkpoint.exit_interval:
        last = min(last, -(-first // interval) * interval)
    with run.loaders.training(trainer.progress) as steps:
        for iteration, batches in zip(range(first, last + 1), steps, strict=False):
            topology.watchdog.step = iteration
            line = topology.world.broadcast_object(lines.pop(iteration, None))
            skips = job.config.training.skips(iteration) or (line and "fingerprint" not in line)
            report = trainer.skip_iteration() if skips else trainer.step(batches)
            if line and "fingerprint" in line:
                if difference := _difference(report, line):
                    raise RunError(f"iteration {iteration} differs from {against}: {difference}")
                show(f"iteration {iteration}: the same, {line['fingerprint']}")
                count += 1
    if (end := trainer.progress.iteration) < last:
        raise UsageError(
            f"{against} goes on to iteration {last}, but the checkpoint's run ends at {end}; "
            "give the length that it got later, such as --train-iters"
        )
    if not count:
        raise UsageError(f"{against} has no fingerprint from iteration {first} to {last}")
    unrecorded = last - first + 1 - count
    others = f", but for {unrecorded} that have no fingerprint there" if unrecorded else ""
    show(f"Iterations {first} to {last} gave the same bits as in {against}{others}.")
    trainer.engine.state.synchronize()
    topology.world.barrier()
    leave()


def _difference(report: StepReport, line: Line) -> str | None:
    def contrast(key: str) -> str | None:
        value = getattr(report, key)
        ours = value if math.isfinite(value) else None
        return None if ours == line.get(key) else f"{key} is {ours} here and {line.get(key)} there"

    if report.fingerprint is None:
        return "the run trained on it, and --iterations-to-skip has it"
    if setting := contrast("consumed_samples") or contrast("learning_rate"):
        return f"{setting}, so the run had other settings by then; start from a later checkpoint"
    if loss := contrast("loss"):
        return f"{loss}, so the fault lies in forward, or in the weights or the data that it read"
    if report.fingerprint.whole == line["fingerprint"]:
        return contrast("grad_norm")
    theirs = line["layer_fingerprints"]
    layers = [name for name, ours in report.fingerprint.layers.items() if ours != theirs.get(name)]
    # Backward goes from the last layer to the first, and takes a fault along.
    *earlier, origin = layers or ["the model"]
    spread = f", and so do those of {len(earlier)} layers before it" if earlier else ""
    return f"the loss is the same, but the gradient of {origin} differs{spread}"
