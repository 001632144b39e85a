"""deepspeed.checkpointing, over torch.utils.checkpoint."""

from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint as torch_checkpoint

from megazero.compat.utils import notify
from megazero.config.values import listing
from megazero.errors import UsageError

_OPTIONS = """partition_activations contiguous_checkpointing num_checkpoints checkpoint_in_cpu
    synchronize profile"""
_configured = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch_checkpoint.checkpoint(
        lambda *a: function(*a, **kwargs), *args, use_reentrant=False
    )


non_reentrant_checkpoint = checkpoint


def configure(
    mpu_: object = None, deepspeed_config: object = None, *ordered: object, **options: object
) -> None:
    global _configured
    options |= zip(_OPTIONS.split(), ordered, strict=False)
    if mpu_ is not None:
        raise UsageError(
            "checkpointing.configure does not take an mpu; pass None, and give initialize "
            "topology=megazero.Topology(tensor=N)"
        )
    if asked := [name for name, value in options.items() if value]:
        notify(
            f"checkpointing.configure: {listing(asked, 'and')} without effect: recomputation "
            "keeps each block's input, whole and on the device"
        )
    _configured = True


def is_configured() -> bool:
    return _configured


def reset() -> None:
    """DeepSpeed frees its buffers for activations here. There are none."""
