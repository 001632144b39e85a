"""Sets a run up: afresh, from a checkpoint's weights, or where a checkpoint left off."""

import secrets
from dataclasses import asdict, dataclass
from pathlib import Path

from megazero.checkpoint import series
from megazero.checkpoint.errors import DamagedCheckpoint, on_first_rank, together
from megazero.checkpoint.reader import Checkpoint, load_state, open_checkpoint
from megazero.config.model import MODEL_SETTINGS
from megazero.config.run import RunConfig
from megazero.distributed.topology import Topology
from megazero.training.base_model import base_record
from megazero.training.bit_exact import platform_notices, with_slices
from megazero.training.buffers import load_everywhere
from megazero.training.changes import name_changes, training_changes
from megazero.training.data_history import samples_left
from megazero.training.data_loaders import AnySources, DataLoaders, open_everywhere
from megazero.training.hub_record import hub_files
from megazero.training.importing import must_untie
from megazero.training.job import Job
from megazero.training.progress import Progress, resumed_config, resumed_progress
from megazero.training.run_metadata import (
    RunMetadata,
    run_id_of,
    stored_model,
    stored_record,
    stored_settings,
)
from megazero.training.starting import Start, choose_start, lies_in
from megazero.training.trainer import Trainer


@dataclass(frozen=True)
class Run:
    trainer: Trainer
    loaders: DataLoaders
    metadata: RunMetadata
    start: Start
    notices: list[str]
    source: Path | None  # The checkpoint that was loaded.
    resumed: bool = False  # With its progress, and not only its weights.
    branched: bool = False  # Resumed, but as a run of its own.


def start_run(job: Job, topology: Topology) -> Run:
    """Collective. It changes no file but the index cache's, so it may still refuse."""
    config = job.config
    sources = open_everywhere(config, topology, job.eod)
    metadata = RunMetadata(job, sources)
    # One rank looks, so that a slow file system cannot show two ranks two pasts.
    start = Start(
        **on_first_rank(
            topology, "looking for a checkpoint", lambda: asdict(choose_start(metadata))
        )
    )
    notices, checkpoint = list(start.notices), None
    weights_only = start.finetune or config.training.skip_train
    # --no-load-optim was meant for the starting point, and not for the run's own checkpoints.
    optimizer = not weights_only and (config.checkpoint.load_optimizer or start.requeued)
    if start.folders:
        checkpoint = _open(start, topology, notices, optimizer=optimizer)
        record, folder = stored_record(checkpoint), str(checkpoint.folder)
        notices += name_changes(metadata, record, folder, weights_only=weights_only)
        notices += _follow(metadata, checkpoint, weights_only)
    elif must_untie(config, topology):
        metadata.job = job.with_model(tied_embeddings=False)
        notices.append(
            f"{config.training.init_from_hf} says that its embeddings are tied, but holds an "
            "output layer of its own; as in transformers, they are not tied"
        )
    same_run = checkpoint.metadata if checkpoint and not start.finetune else None
    metadata.job = with_slices(metadata.job, same_run)
    if config.precision.bit_exact:
        notices += platform_notices(topology, same_run)
    with topology.watchdog.busy("reading the model's config"):
        metadata.hub_files = hub_files(config, checkpoint)
    if config.model.lora_rank:
        metadata.base = together(
            topology, "reading the base", lambda: base_record(config, checkpoint)
        )
    if checkpoint is None or weights_only:
        return _new_run(metadata, sources, topology, start, checkpoint, notices)
    return _resumed_run(metadata, sources, topology, start, checkpoint, notices, optimizer)


def _follow(metadata: RunMetadata, checkpoint: Checkpoint, weights_only: bool) -> list[str]:
    """What the flags leave to --init-from-hf stays as the checkpoint has it. Gives notices."""
    job, stored = metadata.job, stored_model(checkpoint)
    fields = job.left_to_import & {"tied_embeddings"} if weights_only else job.left_to_import
    theirs = {field: getattr(stored, field) for field in sorted(fields)}
    metadata.job = job.with_model(**theirs)
    return [
        f"{MODEL_SETTINGS[field].label} stays the checkpoint's {value}"
        for field, value in theirs.items()
        if field.endswith("dropout") and value != getattr(job.config.model, field)
    ]


def _open(start: Start, topology: Topology, notices: list[str], *, optimizer: bool) -> Checkpoint:
    def verified(folder: Path) -> Checkpoint:
        checkpoint = open_checkpoint(folder, topology, optimizer=optimizer)
        if run_id_of(checkpoint) != start.run_id:
            raise DamagedCheckpoint(f"{folder} belongs to another run")
        return checkpoint

    return series.first_sound(start.folders, verified, notices)


def _new_run(
    metadata: RunMetadata,
    sources: AnySources,
    topology: Topology,
    start: Start,
    checkpoint: Checkpoint | None,
    notices: list[str],
) -> Run:
    config, progress = metadata.job.config, Progress(run_id=_new_run_id(topology))
    loaders = DataLoaders(config, topology, metadata.job.eod, sources, progress)
    trainer = Trainer(config, topology)
    trainer.progress = progress
    if checkpoint is None:
        with topology.watchdog.busy("setting the initial weights"):
            notices += trainer.initialize_weights()
        return Run(trainer, loaders, metadata, start, notices, None)
    _load(trainer, checkpoint, optimizer=False)
    if config.training.skip_train:
        progress.iteration = checkpoint.metadata["progress"]["iteration"]
        notices.append(f"evaluating {checkpoint.folder}")
    else:
        notices.append(f"starting at iteration 0, from the weights of {checkpoint.folder}")
    return Run(trainer, loaders, metadata, start, notices, checkpoint.folder)


def _resumed_run(
    metadata: RunMetadata,
    sources: AnySources,
    topology: Topology,
    start: Start,
    checkpoint: Checkpoint,
    notices: list[str],
    optimizer: bool,
) -> Run:
    record = checkpoint.metadata
    progress = resumed_progress(metadata.job.config, record)
    config = resumed_config(metadata.job.config, progress)
    loaders = DataLoaders(config, topology, metadata.job.eod, sources, progress, record)
    trainer = Trainer(config, topology, record["kernels"])
    trainer.progress = progress
    _load(trainer, checkpoint, optimizer=optimizer)
    scaling = config.precision.loss_scale
    if scaling and scaling.dynamic and record["config"]["precision"]["loss_scale"]:
        for name, value in record["loss_scale"].items():
            setattr(trainer.scaler, name, value)
    lacking = "" if optimizer else ", without the optimizer's state"
    notices.append(f"resumed at iteration {progress.iteration} from {checkpoint.folder}{lacking}")
    if config.checkpoint.override_schedule:
        notices += _unfinished_decay(config, progress)
    branched = on_first_rank(
        topology, f"reading {checkpoint.folder}", lambda: _is_branch(metadata, start, checkpoint)
    )
    if branched:
        progress.run_id = _new_run_id(topology)
        if config.logging.wandb_project:
            notices.append("this is a branch of that run, so it gets a W&B run of its own")
    return Run(trainer, loaders, metadata, start, notices, checkpoint.folder, True, branched)


def _load(trainer: Trainer, checkpoint: Checkpoint, *, optimizer: bool) -> None:
    if adapters_only := bool(trainer.config.model.lora_rank):
        with trainer.topology.watchdog.busy("reading the base's weights"):
            trainer.initialize_weights()
    trainer.model.initial_values.clear()
    rules = trainer.optimizer.state_of if optimizer else None
    load_state(checkpoint, trainer.engine.state, rules, strict=not adapters_only)
    load_everywhere(trainer.engine.buffers(), checkpoint, trainer.topology)


def _unfinished_decay(config: RunConfig, progress: Progress) -> list[str]:
    """The rate waits during skipped iterations, which an annealing that is to reach 0 must know."""
    schedule, skipped = config.learning_rate, progress.consumed_samples - progress.trained_samples
    end = round(progress.schedule_samples) + len(samples_left(config, progress))
    if schedule.style == "constant" or not end < schedule.decay_samples <= end + skipped:
        return []
    flag = {
        "iterations": f"iters {end // config.training.batch.final_size}",
        "samples": f"samples {end}",
        "tokens": f"tokens {end * config.data.seq_length}",
    }[schedule.unit]
    return [
        "the learning-rate schedule does not count skipped iterations, so the run will end "
        f"before its decay does; to end them together, give --lr-decay-{flag}"
    ]


def _is_branch(metadata: RunMetadata, start: Start, checkpoint: Checkpoint) -> bool:
    """A run that only moves to another folder, as in a chain of jobs, stays the same run."""
    config, record = metadata.job.config, checkpoint.metadata
    if lies_in(checkpoint.folder, config.checkpoint.save):
        return False
    renamed = stored_settings(checkpoint).get("wandb_exp_name") != config.logging.wandb_name
    changed = training_changes(metadata, record, since=record["progress"]["iteration"])
    return start.named or renamed or bool(changed)


def _new_run_id(topology: Topology) -> str:
    return topology.world.broadcast_object(secrets.token_hex(8))
