"""What a checkpoint says about the run that saved it."""

import hashlib
import json
import tempfile
from dataclasses import MISSING, asdict, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megazero.checkpoint.reader import Checkpoint
from megazero.config.data import TokenizerConfig
from megazero.config.model import ModelConfig, RopeScaling
from megazero.data.splits import Splits
from megazero.data.tokenizers import Tokenizer, load_tokenizer
from megazero.errors import UsageError
from megazero.training.hub_record import hub_files, hub_metadata
from megazero.training.job import Job
from megazero.training.trainer import Progress, Trainer

_KIND = "pretrain"
_TOKENIZER = "tokenizer"  # The folder.
_SECTIONS = ("model", "data", "training", "learning_rate", "optimizer", "precision", "layout")
_PROBES = 8


class RunMetadata:
    """This run's side of it."""

    def __init__(self, job: Job, splits: Splits) -> None:
        self.job, self._splits = job, splits
        self._hub_files = hub_files(job.config)  # Now: they may lie in a checkpoint that is pruned.

    def metadata(self, trainer: Trainer) -> dict[str, Any]:
        scaler = trainer.scaler
        return {
            "kind": _KIND,
            "progress": asdict(trainer.progress),
            "loss_scale": {k: getattr(scaler, k) for k in ("scale", "good_steps", "hysteresis")},
            "kernels": trainer.kernel_choice.names,
            "tokenizer": asdict(self._tokenizer[0]),
            "hub": hub_metadata(self.job.config),
            "config": self.config(),
            "digests": self.digests(trainer.progress.consumed_samples),
        }

    def files(self) -> dict[str, bytes]:
        settings = json.dumps(dict(self.job.settings), indent=2) + "\n"
        return {"settings.json": settings.encode(), **self._tokenizer[1], **self._hub_files}

    def config(self) -> dict[str, Any]:
        """As it comes back from JSON."""
        return _plain({name: getattr(self.job.config, name) for name in _SECTIONS})

    def completed(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A stored `config`, with the settings that are newer than it at their defaults."""
        config = self.job.config
        return {name: _completed(stored.get(name, {}), getattr(config, name)) for name in _SECTIONS}

    def digests(self, consumed_samples: int) -> dict[str, str]:
        """Of what no flag's value shows. A few of the samples so far stand for their order."""
        train = self._splits.train
        assert train is not None
        places = {consumed_samples * probe // _PROBES for probe in range(_PROBES)}
        probes = [train[at].tolist() for at in sorted(places) if at < len(train)]
        tokenizer = [content for _, content in sorted(self._tokenizer[1].items())]
        return {
            "data": self._splits.fingerprint,
            "order": hashlib.sha256(repr(probes).encode()).hexdigest()[:32],
            "tokenizer": hashlib.sha256(b"".join(tokenizer)).hexdigest()[:32],
        }

    @cached_property
    def _tokenizer(self) -> tuple[TokenizerConfig, dict[str, bytes]]:
        with tempfile.TemporaryDirectory() as folder:
            config = load_tokenizer(self.job.config.tokenizer).save(Path(folder))
            files = {f"{_TOKENIZER}/{p.name}": p.read_bytes() for p in Path(folder).iterdir()}
        return config, files


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=asdict))


def _completed(stored: Any, like: Any) -> Any:
    if not (isinstance(stored, dict) and is_dataclass(like)):
        return stored
    defaults = {f.name: _plain(f.default) for f in fields(like) if f.default is not MISSING}
    return defaults | {k: _completed(value, getattr(like, k, None)) for k, value in stored.items()}


def from_pretraining(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint.metadata, dict) and checkpoint.metadata.get("kind") == _KIND


def stored_record(checkpoint: Checkpoint) -> dict[str, Any]:
    if not from_pretraining(checkpoint):
        raise UsageError(
            f"{checkpoint.folder} was saved by an engine, and does not describe its model; "
            "load it with load_checkpoint"
        )
    record = checkpoint.metadata
    model = record["config"]["model"]
    for kind, stored in (
        (ModelConfig, model),
        (RopeScaling, model["rope_scaling"] or {}),
        (TokenizerConfig, record["tokenizer"]),
        (Progress, record["progress"]),
    ):
        # Without it, this would be another model or another run.
        if unknown := stored.keys() - {field.name for field in fields(kind)}:
            raise UsageError(
                f"{checkpoint.folder} records {min(unknown)}, which this megazero does not know; "
                "upgrade megazero"
            )
    return record


def stored_model(checkpoint: Checkpoint) -> ModelConfig:
    model = stored_record(checkpoint)["config"]["model"]
    scaling = model["rope_scaling"]
    return ModelConfig(**model | {"rope_scaling": scaling and RopeScaling(**scaling)})


def stored_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    config = TokenizerConfig(**stored_record(checkpoint)["tokenizer"])
    for name in filter(None, (config.model, config.vocab_file, config.merge_file)):
        checkpoint.path(f"{_TOKENIZER}/{name}")  # Only files that the manifest vouches for.
    return load_tokenizer(config, checkpoint.folder / _TOKENIZER)
