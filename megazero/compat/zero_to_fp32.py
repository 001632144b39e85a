"""deepspeed.utils.zero_to_fp32, for an engine's checkpoints. One process runs these."""

from os import PathLike
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

from megazero.checkpoint import series, tagged
from megazero.errors import UsageError

Folder = str | PathLike[str]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """All tensors are read at once, even in `lazy_mode`; `megazero export` streams them."""
    if not (folder := Path(checkpoint_dir) / str(tag or "")).is_dir():
        raise UsageError(f"{folder} is not a folder; give save_checkpoint's save_dir and tag")
    checkpoint = series.open_weights(folder)
    if not tagged.from_engine(checkpoint):
        raise UsageError(f"{checkpoint.folder} was saved by pretraining; use `megazero export`")
    tagged.note_unlisted_names(checkpoint)
    left_out = checkpoint.metadata.get("frozen", ()) if exclude_frozen_parameters else ()
    names = {k: v for k, v in tagged.state_dict_names(checkpoint).items() if v not in left_out}
    tensors = {stored: checkpoint.read(stored) for stored in set(names.values())}
    tensors = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
    return {name: tensors[stored] for name, stored in names.items()}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    if safe_serialization:  # The format has no ties, and a strict load needs every name.
        firsts = {id(tensor): name for name, tensor in state.items()}
        state = {name: x if firsts[id(x)] == name else x.clone() for name, x in state.items()}
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(
        state,
        Path(output_dir),
        max_shard_size=max_shard_size or torch.iinfo(torch.int64).max,
        safe_serialization=safe_serialization,
    )


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """Into a plain model, which moves to the CPU."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(state, strict=False)
    return model
