"""DeepSpeed's schedulers, for a script that makes one itself."""

from typing import Any

from torch.optim import Optimizer

from megazero.config.deepspeed.keys import read_keys
from megazero.config.deepspeed.parse import read_scheduler
from megazero.engine.warmup import WarmupScheduler
from megazero.errors import UsageError
from megazero.log import logger


class _Named(WarmupScheduler):
    """The arguments are the JSON's, and are checked as those are."""

    kind: str
    positional: str

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        names = [*self.positional.split(), "warmup_type", "last_batch_iteration"]
        if len(args) > len(names):
            raise UsageError(f"{self.kind} takes an optimizer and {len(names)} more arguments")
        params = dict(zip(names, args, strict=False), **kwargs)
        stated = read_keys({"scheduler": {"type": self.kind, "params": params}})
        config = read_scheduler(stated)
        assert config is not None
        for notice in stated.notices:
            logger.warning(notice)
        super().__init__(optimizer, config)


class WarmupLR(_Named):
    kind, positional = "WarmupLR", "warmup_min_lr warmup_max_lr warmup_num_steps"


class WarmupDecayLR(_Named):
    kind, positional = "WarmupDecayLR", f"total_num_steps {WarmupLR.positional}"


class WarmupCosineLR(_Named):
    kind = "WarmupCosineLR"
    positional = "total_num_steps warmup_min_ratio warmup_num_steps cos_min_ratio"
