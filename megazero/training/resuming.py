"""How a run starts: from the newest sound checkpoint under --load, or afresh."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from megazero.checkpoint import series
from megazero.checkpoint.errors import together
from megazero.checkpoint.reader import Checkpoint, load_state, open_checkpoint
from megazero.config.run import RunConfig
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.training.changes import name_changes
from megazero.training.run_metadata import RunMetadata, stored_record
from megazero.training.trainer import Progress, Trainer


@dataclass(frozen=True)
class Start:
    trainer: Trainer
    resumed_from: Path | None
    notices: list[str]


def start_run(record: RunMetadata, topology: Topology) -> Start:
    """Collective."""
    config = record.job.config
    checkpointing = config.checkpoint
    checkpoint, notices = _find(config, topology)
    if checkpoint is not None:
        notices += name_changes(record, stored_record(checkpoint), str(checkpoint.folder))
    if checkpoint is None or checkpointing.finetune:
        trainer = Trainer(config, topology)
        trainer.progress.run_id = topology.world.broadcast_object(secrets.token_hex(8))
        if checkpoint is None:
            with topology.watchdog.busy("setting the initial weights"):
                trainer.initialize_weights()
        else:
            load_state(checkpoint, trainer.engine.state)
            notices.append(f"--finetune: starting at iteration 0, from {checkpoint.folder}")
        return Start(trainer, None, notices)

    stored = checkpoint.metadata
    trainer = Trainer(config, topology, stored["kernels"])
    optimizer_state = trainer.optimizer.rule.state if checkpointing.load_optimizer else None
    load_state(checkpoint, trainer.engine.state, optimizer_state)
    trainer.progress = Progress(**stored["progress"])
    scaling = config.precision.loss_scale, stored["config"]["precision"]["loss_scale"]
    if scaling[0] and scaling[0].dynamic and scaling[1]:
        for name, value in stored["loss_scale"].items():
            setattr(trainer.scaler, name, value)
    lacking = "" if checkpointing.load_optimizer else ", without the optimizer's state"
    notices.append(
        f"resumed at iteration {trainer.progress.iteration} from {checkpoint.folder}{lacking}"
    )
    return Start(trainer, checkpoint.folder, notices)


def _find(config: RunConfig, topology: Topology) -> tuple[Checkpoint | None, list[str]]:
    checkpointing, world = config.checkpoint, topology.world
    if checkpointing.load is None:
        return None, []
    root = Path(checkpointing.load)
    # One rank looks, so that a slow file system cannot show two ranks two pasts.
    listed = together(
        topology, f"listing {root}", lambda: series.candidates(root) if world.rank == 0 else None
    )
    folders, notices = world.broadcast_object(listed)
    if folders:
        optimizer = checkpointing.load_optimizer and not checkpointing.finetune
        found = series.first_sound(
            folders, lambda folder: open_checkpoint(folder, topology, optimizer=optimizer), notices
        )
        return found, notices
    source = config.training.init_from_hf
    if checkpointing.finetune and source is None:
        raise UsageError(f"--finetune needs weights, and --load {root} holds no checkpoint")
    weights = f"the weights of {source}" if source else "fresh weights"
    return None, [f"--load {root} holds no checkpoint: starting from scratch, with {weights}"]
