"""Builds a --bit-exact run's slices, and settles how many there are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megazero.bit_exact.engine import BitExactEngine
from megazero.bit_exact.lockstep import Lockstep
from megazero.bit_exact.slices import Slice
from megazero.bit_exact.transport import slice_groups
from megazero.config.run import RunConfig
from megazero.config.validation import check_run
from megazero.config.values import refusal
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.models.context import BuildContext
from megazero.models.decoder import Decoder
from megazero.training.job import Job
from megazero.training.machine import describe_platform


def with_slices(job: Job, record: dict[str, Any] | None) -> Job:
    """If the flags leave their number open, it is that of the run that `record` describes."""
    config, precision = job.config, job.config.precision
    if not precision.bit_exact or precision.bit_exact_slices:
        return job
    slices = (record and record["config"]["precision"].get("bit_exact_slices")) or config.slices
    config = replace(config, precision=replace(precision, bit_exact_slices=slices))
    if problems := check_run(config):
        raise refusal(problems)
    return replace(job, config=config, settings={**job.settings, "bit_exact_slices": slices})


def platform_notices(topology: Topology, record: dict[str, Any] | None) -> list[str]:
    """Collective. `record` is that of the run that goes on, if one does."""
    here, *others = dict.fromkeys(
        topology.world.all_gather_object(describe_platform(topology.device))
    )
    if others:
        return [f"some ranks have {here}, and some {others[0]}, so the bits may follow the layout"]
    if record and (there := record.get("platform", here)) != here:
        return [f"the run was on {there}, and this is {here}, so the bits may differ"]
    return []


def build_exact(
    config: RunConfig,
    topology: Topology,
    build: BuildContext,
    make_model: Callable[[BuildContext], Decoder],
    batch_size: Callable[[], int],
) -> tuple[Decoder, BitExactEngine]:
    """Collective. The model holds the rank's parameters, and the engine's slices compute."""
    ranks = topology.tensor
    lockstep = Lockstep(config.slices // ranks.size, topology.device)
    groups, models = slice_groups(ranks, lockstep), []
    for group in groups:
        parallel = replace(build.parallel, group=group, sequence_parallel=group.size > 1)
        models.append(make_model(replace(build, parallel=parallel, tables={})))
    model = models[0] if lockstep.count == 1 else make_model(build)
    if model.after_step.paths:
        raise UsageError(
            f"--bit-exact does not go with {model.after_step.paths[0]}.after_step, as what a "
            "layer sums for it depends on which samples a rank has; leave one of them out"
        )
    for each in (each for each in models if each is not model):
        each.initial_values.clear()
    return model, BitExactEngine(
        model,
        topology,
        config.layout,
        slices=[Slice(*pair, model, ranks) for pair in zip(models, groups, strict=True)],
        lockstep=lockstep,
        kernels=build.kernels,
        batch_size=batch_size,
    )
