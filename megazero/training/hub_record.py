"""What a checkpoint keeps of the Hugging Face Hub, so that a resumed run asks it nothing."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megazero.config import hub
from megazero.config.run import RunConfig
from megazero.data.tokenizers import CHAT_TEMPLATE
from megazero.errors import UsageError

if TYPE_CHECKING:
    from megazero.checkpoint.reader import Checkpoint

# Of --init-from-hf or --hf-config. An export keeps what they say beyond the architecture.
CONFIG, GENERATION_CONFIG = "hub/config.json", "hub/generation_config.json"
# The model's tokenizer, kept for the export where the run reads bare ids and has none of its own.
SOURCE_TOKENIZER = tuple(
    f"hub/{name}"
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        CHAT_TEMPLATE,
    )
)
_TOKENIZER = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")


def used_pins(config: RunConfig) -> dict[str, hub.Pin]:
    names = config.training.hf_source, config.tokenizer.model
    return {name: hub.pins[name] for name in names if name in hub.pins}


def hub_metadata(config: RunConfig) -> dict[str, Any]:
    """By model: its revision, and which of its files the checkpoint has."""
    kept = {config.training.hf_source: [CONFIG]}
    kept.setdefault(config.tokenizer.model, []).extend(_TOKENIZER)
    return {
        name: {"revision": pin.revision, "files": kept[name]}
        for name, pin in used_pins(config).items()
    }


def stored_hub_files(checkpoint: "Checkpoint") -> dict[str, bytes]:
    names = filter(checkpoint.has, (CONFIG, GENERATION_CONFIG, *SOURCE_TOKENIZER))
    return {name: checkpoint.verified_path(name).read_bytes() for name in names}


def hub_files(config: RunConfig, checkpoint: "Checkpoint | None") -> dict[str, bytes]:
    """Beside the tokenizer's. They pass from the checkpoint that a run loads to those it saves."""
    source, files = config.training.hf_source, stored_hub_files(checkpoint) if checkpoint else {}
    if source is None:
        return files
    own = {CONFIG: hub.locate(source, "config.json").read_bytes()}
    if files.get(CONFIG) == own[CONFIG]:
        return files
    for name in (GENERATION_CONFIG, *(SOURCE_TOKENIZER if config.tokenizer.kind == "null" else ())):
        with suppress(UsageError):  # A model may lack any of them.
            own[name] = hub.locate(source, Path(name).name).read_bytes()
    return own


def pin_from_checkpoint(root: Path, sources: Iterable[str | None]) -> None:
    """Take those `sources` that are the Hub's from the newest checkpoint with sound copies."""
    names = [name for name in sources if name and not Path(name).expanduser().exists()]
    if not names or not root.is_dir():
        return
    from megazero.checkpoint import series  # Only now, as it loads torch.
    from megazero.checkpoint.reader import Checkpoint

    def pinned(checkpoint: "Checkpoint", revision: str, files: list[str]) -> hub.Pin:
        return hub.Pin(revision, {Path(f).name: checkpoint.verified_path(f) for f in files})

    folders: list[str] = []
    with suppress(UsageError):  # Whatever is wrong is said when the run loads its checkpoint.
        folders, _ = series.candidates(root)
    for folder in folders:
        with suppress(UsageError):
            checkpoint = Checkpoint(Path(folder))
            metadata = checkpoint.metadata
            record = metadata.get("hub", {}) if isinstance(metadata, dict) else {}
            hub.pins |= {
                name: pinned(checkpoint, record[name]["revision"], record[name]["files"])
                for name in names
                if name in record
            }
            return
