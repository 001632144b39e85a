"""The frozen model under a LoRA run. A checkpoint holds the adapters alone, and names this."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megazero.checkpoint.adapters import MergedWeights
from megazero.checkpoint.export import Weights
from megazero.checkpoint.huggingface import HuggingFaceWeights
from megazero.checkpoint.reader import Checkpoint
from megazero.config import hub
from megazero.config.model import ModelConfig
from megazero.config.run import RunConfig
from megazero.errors import UsageError
from megazero.models.spec import ModelSpec
from megazero.sharding.spec import ParamSpec
from megazero.training.importing import open_weights


@dataclass(frozen=True)
class Base:
    name: str  # On the Hub, or a folder's absolute path.
    revision: str | None  # The Hub's.
    fingerprint: str

    def check(self, name: str, weights: HuggingFaceWeights, checkpoint: Checkpoint) -> None:
        if weights.fingerprint() != self.fingerprint:
            raise UsageError(
                f"{name} does not have the weights that the adapters in {checkpoint.folder} were "
                f"trained on; give the model that {self.name} was then"
            )


def stored_base(checkpoint: Checkpoint) -> Base | None:
    """From now on, the Hub is asked for the revision that was trained on."""
    if not (stored := checkpoint.metadata.get("base")):
        return None
    base = Base(stored["name"], stored["revision"], stored["fingerprint"])
    if base.revision:
        hub.pins.setdefault(base.name, hub.Pin(base.revision))
    return base


def base_record(config: RunConfig, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    """For the run's checkpoints. Raises if the one that it loads had another base."""
    if not (config.model.lora_rank and (name := config.training.init_from_hf)):
        return None
    weights = open_weights(name, config.plugins.spec)
    if checkpoint and (before := stored_base(checkpoint)):
        before.check(name, weights, checkpoint)
    if Path(name).is_dir():
        return asdict(Base(str(Path(name).resolve()), None, weights.fingerprint()))
    return asdict(Base(name, hub.pins[name].revision, weights.fingerprint()))


def whole_weights(
    checkpoint: Checkpoint,
    model: ModelConfig,
    spec: ModelSpec,
    specs: Mapping[str, ParamSpec],
    moved: str | None,
) -> Weights:
    """The checkpoint's own, or its adapters merged into their base. `moved` is --base."""
    if (base := stored_base(checkpoint)) is None:
        return checkpoint
    try:
        weights = open_weights(moved or base.name, spec)
    except UsageError as error:
        raise UsageError(
            f"{checkpoint.folder} holds adapters, and needs its base: {error}\n"
            "If that has moved, give --base NAME_OR_DIR."
        ) from None
    base.check(moved or base.name, weights, checkpoint)
    return MergedWeights(checkpoint, weights, model, specs)
