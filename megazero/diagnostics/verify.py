"""Trains a layout beside one process, through a save and a resume, and compares raw gradients."""

import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor

from megazero.bit_exact.totals import Fingerprint
from megazero.checkpoint.errors import together
from megazero.config.layout import LayoutConfig
from megazero.config.run import RunConfig, RuntimeConfig
from megazero.data.tokenizers import load_tokenizer
from megazero.diagnostics.routes import Routes
from megazero.distributed.devices import use_device
from megazero.distributed.group import Group
from megazero.distributed.rendezvous import leave
from megazero.distributed.topology import Topology
from megazero.distributed.watchdog.watchdog import Watchdog
from megazero.errors import RunError, UsageError
from megazero.pipeline.batch import MicroBatch
from megazero.training import tp_overlap
from megazero.training.buffers import differing_buffer
from megazero.training.job import Job
from megazero.training.machine import set_deterministic_env
from megazero.training.replicas import find_drift
from megazero.training.resuming import Run, start_run
from megazero.training.save_folder import SaveFolder
from megazero.training.saving import Saver
from megazero.training.trainer import Trainer, join_job

_SHOWN = 5


@dataclass(frozen=True)
class Step:
    loss: float
    norm: float
    gradients: dict[str, Tensor]  # Before clipping and Adam, which hide a wrong scale.
    metrics: Mapping[str, float] = field(default_factory=dict)
    fingerprint: Fingerprint | None = None


@dataclass(frozen=True)
class Deviation:
    what: str
    step: int
    error: float
    allowed: float

    @property
    def share(self) -> float:
        return math.inf if math.isnan(self.error) else self.error / self.allowed


class _Alone(Topology):
    """A world of this process only, whatever its launcher says."""

    def _join(self, timeout: timedelta | None) -> tuple[int, int, torch.device, Watchdog]:
        return 0, 1, use_device(), Watchdog()


def verify(config: RunConfig, scratch: Path) -> None:
    """Each rank runs this. It prints the worst deviations, and raises if one is too large."""
    if config.runtime.deterministic:  # Before the runs in one process start cuBLAS.
        set_deterministic_env()
    fp32 = replace(config.precision, dtype="float32", loss_scale=None, fp8=None)
    exact = replace(config, precision=fp32)
    runs = {run.precision.name: run for run in (exact, config)}
    routes = Routes()  # The first run, in fp32, records them.
    alone = {dtype: _train_alone(_plainest(run), routes) for dtype, run in runs.items()}
    bit_exact = runs if config.precision.bit_exact else {}
    twins = {dtype: _train_alone(_on_one_rank(run), routes) for dtype, run in bit_exact.items()}
    topology, problems = join_job(config), []
    for dtype, run in runs.items():
        steps, trainer = _train_with_a_resume(run, topology, scratch, routes)
        ties, misrouted = routes.take_findings(topology.world)
        if dtype == "float32":
            found = _deviations(steps, alone[dtype], fp32_tolerance(trainer.kernel_choice.names))
        else:
            found = _rounding(steps, alone[dtype], alone["float32"])
        found.sort(key=lambda deviation: -deviation.share)
        if topology.world.rank == 0:
            _show(dtype, found, ties)
        problems += misrouted[:1]
        if found[0].share > 1:
            problems.append(f"in {dtype}, {found[0].what} differs from one process's")
        if twins and (unequal := _inequality(steps, twins[dtype])):
            problems.append(f"in {dtype}, {unequal} has other bits than in one process")
        if drift := find_drift(trainer.engine.state):
            problems.append(drift)
        if odd := differing_buffer(trainer.engine.buffers(), topology):
            problems.insert(0, odd)
    everyone = topology.world.all_gather_object(problems)
    if problem := next((theirs[0] for theirs in everyone if theirs), None):
        raise RunError(f"mismatch: {problem}")
    if topology.world.rank == 0:
        how = ", bit for bit" if twins else ""
        print(f"This layout computes what one process does{how}.", flush=True)
    leave()


def fp32_tolerance(kernel_names: Mapping[str, str]) -> float:
    """Wider for kernels other than the one process's. How collectives are cut is no kernel."""
    backends = {name for op, name in kernel_names.items() if op != tp_overlap.OPERATION}
    return 1e-5 if backends == {"torch"} else 1e-4


def observed_step(trainer: Trainer, batches: Sequence[MicroBatch]) -> Step:
    """A training step, with the whole gradient that it used."""
    gradients: dict[str, Tensor] = {}

    def observe() -> None:
        state, scale = trainer.engine.state, trainer.scaler.scale
        whole = state.assemble(lambda unit: unit.gradients.shard if unit.has_gradient else None)
        gradients.update({name: grad / scale for name, grad in whole.items()})

    report = trainer.step(batches, before_update=observe)
    return Step(report.loss, report.grad_norm, gradients, report.metrics, report.fingerprint)


def _job(config: RunConfig) -> Job:
    return Job(config, load_tokenizer(config.tokenizer).eod, (), {})


def _train(run: Run, count: int, routes: Routes) -> list[Step]:
    trainer = run.trainer
    tolerance = fp32_tolerance(trainer.kernel_choice.names)
    exact = trainer.config.precision.name == "float32"
    routes.watch(trainer.engine.layers, tolerance if exact else math.inf)
    with run.loaders.training(run.trainer.progress) as batches:
        return [observed_step(run.trainer, next(batches)) for _ in range(count)]


def _plainest(config: RunConfig) -> RunConfig:
    size = config.training.batch.final_size
    layout = LayoutConfig(micro_batch_size=min(size, 64), vocab_multiple=1)
    precision = replace(config.precision, bit_exact=False, bit_exact_slices=None)
    return replace(config, layout=layout, precision=precision, runtime=RuntimeConfig("torch"))


def _on_one_rank(config: RunConfig) -> RunConfig:
    """With the same slices and kernels."""
    return replace(config, layout=LayoutConfig(vocab_multiple=config.layout.vocab_multiple))


def _train_alone(config: RunConfig, routes: Routes) -> list[Step]:
    """Every rank does it for itself, before it joins the job."""
    steps = _train(start_run(_job(config), _Alone()), config.training.iterations, routes)
    routes.take_findings(Group.alone())
    return steps


def _train_with_a_resume(
    config: RunConfig, topology: Topology, scratch: Path, routes: Routes
) -> tuple[list[Step], Trainer]:
    first, world = topology.world.rank == 0, topology.world
    folder = together(topology, f"writing to {scratch}", lambda: first and _new_folder(scratch))
    folder = world.broadcast_object(folder)
    job = _job(replace(config, checkpoint=replace(config.checkpoint, save=folder, load=folder)))
    half = config.training.iterations // 2
    try:
        run = start_run(job, topology)
        steps = _train(run, half, routes)
        saver = Saver(run, SaveFolder(run, Path(folder)), lambda _: None)
        saver.save(background=config.checkpoint.async_save)
        saver.finish()
        resumed = start_run(job, topology)
        steps += _train(resumed, config.training.iterations - half, routes)
    finally:
        if first:
            shutil.rmtree(folder, ignore_errors=True)
    return steps, resumed.trainer


def _new_folder(scratch: Path) -> str:
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="megazero-verify-", dir=scratch.resolve())
    except OSError as error:
        raise UsageError(f"cannot write to {scratch}: {error.strerror}; give --save DIR") from None


def _deviations(steps: list[Step], reference: list[Step], tolerance: float) -> list[Deviation]:
    found = []
    for number, (got, want) in enumerate(zip(steps, reference, strict=True), 1):
        found += [
            Deviation("the loss", number, abs(got.loss / want.loss - 1), tolerance),
            Deviation("the gradient's norm", number, abs(got.norm / want.norm - 1), tolerance),
        ]
        for name, mean in want.metrics.items():
            error = abs(got.metrics[name] - mean) / max(abs(mean), 0.01)
            found.append(Deviation(f"the metric {name}", number, error, tolerance))
        for name, wanted in want.gradients.items():
            # A hundredth of the global norm is added for gradients that are truly zero.
            size = wanted.norm().item() + want.norm / 100
            error = (got.gradients[name] - wanted).norm().item()
            found.append(Deviation(f"the gradient of {name}", number, error / size, tolerance))
    return found


def _inequality(steps: list[Step], twins: list[Step]) -> str | None:
    """The first thing that --bit-exact has not kept equal."""
    for number, (got, want) in enumerate(zip(steps, twins, strict=True), 1):
        same = {"the loss": got.loss == want.loss, "a metric": got.metrics == want.metrics}
        for name, grad in reversed(want.gradients.items()):
            same[f"the gradient of {name}"] = torch.equal(got.gradients[name], grad)
        same["the gradient"] = (got.norm, got.fingerprint) == (want.norm, want.fingerprint)
        if unequal := [what for what, equal in same.items() if not equal]:
            return f"{unequal[0]} in step {number}"
    return None


def _rounding(steps: list[Step], alone: list[Step], exact: list[Step]) -> list[Deviation]:
    """In 16 bits or FP8, a layout may err against fp32 by twice as much as one process does."""

    def error(got: Step, want: Step) -> float:
        errors = [(got.gradients[name] - grad).norm() for name, grad in want.gradients.items()]
        return math.hypot(*errors) / want.norm

    return [
        Deviation("the whole gradient", number, error(got, want), 2 * error(plain, want))
        for number, (got, plain, want) in enumerate(zip(steps, alone, exact, strict=True), 1)
    ]


def _show(dtype: str, deviations: list[Deviation], ties: int) -> None:
    worst = {deviation.what: deviation for deviation in reversed(deviations)}
    print(f"\n{'Worst relative errors in ' + dtype:<58} step     error   allowed")
    for row in sorted(worst.values(), key=deviations.index)[:_SHOWN]:
        verdict = "  too large" if row.share > 1 else ""
        print(f"  {row.what:<56} {row.step:4d}  {row.error:8.1e}  {row.allowed:8.1e}{verdict}")
    if ties:
        print(f"  Near ties in the router, decided as in one process: {ties}. They are no fault.")
    print(flush=True)
