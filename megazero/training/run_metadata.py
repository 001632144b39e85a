"""What a checkpoint says about the run that saved it."""

import hashlib
import json
import tempfile
from dataclasses import MISSING, asdict, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megazero.checkpoint.reader import Checkpoint
from megazero.checkpoint.series import FROM_AN_ENGINE
from megazero.config.data import TokenizerConfig
from megazero.config.model import ModelConfig
from megazero.config.plugins import Plugin
from megazero.config.rope import RopeScaling
from megazero.config.run import Plugins, RunConfig
from megazero.data.chat.template import run_tokenizer
from megazero.data.tokenizers import CHAT_TEMPLATE, Tokenizer, load_tokenizer
from megazero.errors import UsageError
from megazero.models.spec import ModelSpec
from megazero.training.data_history import DataHistory
from megazero.training.data_loaders import AnySources
from megazero.training.hub_record import hub_metadata
from megazero.training.job import Job
from megazero.training.machine import describe_platform
from megazero.training.progress import Progress
from megazero.training.trainer import Trainer

_KIND = "pretrain"
_TOKENIZER = "tokenizer"  # The folder.
_SECTIONS = ("model", "data", "training", "learning_rate", "optimizer", "precision", "layout")
_SETTINGS = "settings.json"


class RunMetadata:
    """This run's side of it."""

    def __init__(self, job: Job, sources: AnySources) -> None:
        self.job, self._sources = job, sources
        self.hub_files: dict[str, bytes] = {}
        self.base: dict[str, Any] | None = None  # With LoRA: see base_model.py.

    def metadata(
        self, trainer: Trainer, history: DataHistory, origin: dict[str, Any] | None
    ) -> dict[str, Any]:
        scaler = trainer.scaler
        return {
            "kind": _KIND,
            "progress": asdict(trainer.progress),
            "loss_scale": {k: getattr(scaler, k) for k in ("scale", "good_steps", "hysteresis")},
            "kernels": trainer.kernel_choice.names,
            "platform": describe_platform(trainer.topology.device),
            "tokenizer": asdict(self._tokenizer[0]),
            "hub": hub_metadata(self.job.config),
            "config": as_stored(trainer.config),
            "digests": self.digests,
            "data_history": asdict(history),
            "origin": origin,
            "base": self.base,
        }

    def files(self) -> dict[str, bytes]:
        settings = json.dumps(dict(self.job.settings), indent=2) + "\n"
        return {_SETTINGS: settings.encode(), **self._tokenizer[1], **self.hub_files}

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of what no flag's value shows."""
        files = sorted(self._tokenizer[1].items())
        tokenizer = [content for name, content in files if not name.endswith(CHAT_TEMPLATE)]
        return {
            "data": self._sources.fingerprint,
            "training_data": self._sources.training_fingerprint,
            "tokenizer": hashlib.sha256(b"".join(tokenizer)).hexdigest()[:32],
        }

    @cached_property
    def _tokenizer(self) -> tuple[TokenizerConfig, dict[str, bytes]]:
        with tempfile.TemporaryDirectory() as folder:
            config = run_tokenizer(self.job.config).save(Path(folder))
            files = {f"{_TOKENIZER}/{p.name}": p.read_bytes() for p in Path(folder).iterdir()}
        return config, files


def as_stored(config: RunConfig) -> dict[str, Any]:
    """As it comes back from JSON."""
    return _plain({name: getattr(config, name) for name in _SECTIONS})


def completed(stored: dict[str, Any], like: RunConfig) -> dict[str, Any]:
    """A stored config, with the settings that are newer than it at their defaults."""
    return {name: _completed(stored.get(name, {}), getattr(like, name)) for name in _SECTIONS}


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=asdict))


def _completed(stored: Any, like: Any) -> Any:
    if not (isinstance(stored, dict) and is_dataclass(like)):
        return stored
    made = {f.name: f.default_factory() for f in fields(like) if f.default_factory is not MISSING}
    defaults = _plain({f.name: f.default for f in fields(like) if f.default is not MISSING} | made)
    return defaults | {k: _completed(value, getattr(like, k, None)) for k, value in stored.items()}


def from_pretraining(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint.metadata, dict) and checkpoint.metadata.get("kind") == _KIND


def run_id_of(checkpoint: Checkpoint) -> str | None:
    return checkpoint.metadata["progress"]["run_id"] if from_pretraining(checkpoint) else None


def stored_record(checkpoint: Checkpoint) -> dict[str, Any]:
    if not from_pretraining(checkpoint):
        raise UsageError(
            f"{checkpoint.folder} was saved by an engine, and does not describe its model; "
            + FROM_AN_ENGINE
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
    return ModelConfig.from_json(stored_record(checkpoint)["config"]["model"])


def stored_spec(checkpoint: Checkpoint, reference: str | None) -> ModelSpec:
    """For a command's --model. Code that a checkpoint names is never imported."""
    spec = Plugins(Plugin("--model", reference) if reference else None).spec
    stored = stored_model(checkpoint).model_type
    if stored != (spec.model_type if reference else None):
        if stored is None:
            raise UsageError(f"{checkpoint.folder} holds a built-in model; leave --model out")
        raise UsageError(
            f"{checkpoint.folder} holds a model of the type {stored}; give its ModelSpec with "
            "--model FILE.py:NAME"
        )
    return spec


def stored_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The flags of the command that saved it."""
    return json.loads(checkpoint.verified_path(_SETTINGS).read_bytes())


def stored_tokenizer_config(checkpoint: Checkpoint) -> TokenizerConfig:
    """With the paths of the checkpoint's own copies: only files that its manifest vouches for."""
    stored = stored_record(checkpoint)["tokenizer"]
    files = {
        kind: str(checkpoint.path(f"{_TOKENIZER}/{stored[kind]}").absolute())
        for kind in ("model", "vocab_file", "merge_file")
        if stored.get(kind)
    }
    return TokenizerConfig(**stored | files)


def stored_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return load_tokenizer(stored_tokenizer_config(checkpoint))
