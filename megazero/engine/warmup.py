"""DeepSpeed's WarmupLR, WarmupDecayLR and WarmupCosineLR."""

import math
from collections.abc import Mapping

from torch.optim import Optimizer

from megazero.config.deepspeed.parse import EngineScheduler
from megazero.errors import UsageError


class WarmupScheduler:
    """Its count starts at -1, as DeepSpeed's does, so the first two updates use the lowest rate."""

    def __init__(self, optimizer: Optimizer, config: EngineScheduler) -> None:
        if config.total_num_steps == 0:
            raise UsageError(f"{config.kind} needs a total_num_steps of at least 1")
        groups = len(optimizer.param_groups)
        for name in ("warmup_min_lr", "warmup_max_lr"):
            if isinstance(rates := getattr(config, name), tuple) and len(rates) != groups:
                raise UsageError(
                    f"{name} lists {len(rates)} rates, and the optimizer has {groups} parameter "
                    "groups; give one rate, or one for each group"
                )
        self.optimizer = optimizer
        self._config = config
        self.step(config.last_batch_iteration)

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for index, group in enumerate(self.optimizer.param_groups):
            group["lr"] = self._rate(index, float(group.setdefault("initial_lr", group["lr"])))

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.step(state["last_batch_iteration"])

    def _rate(self, group: int, initial: float) -> float:
        config, count = self._config, max(0, self.last_batch_iteration)
        warmup, total = config.warmup_num_steps, config.total_num_steps or 0
        if config.kind == "WarmupCosineLR":
            low, high = initial * config.warmup_min_ratio, initial
        else:
            peak = initial if config.warmup_max_lr is None else config.warmup_max_lr
            low, high = (
                r[group] if isinstance(r, tuple) else r for r in (config.warmup_min_lr, peak)
            )
        if count < warmup:
            share = math.log(count + 1, warmup) if config.warmup_type == "log" else count / warmup
        elif config.kind == "WarmupLR":
            share = 1.0
        elif config.kind == "WarmupDecayLR":
            share = max(0.0, (total - count) / max(1, total - warmup))
        else:
            passed = min(1.0, (count - warmup + 1) / max(1, total - warmup))
            low, share = initial * config.cos_min_ratio, (1 + math.cos(math.pi * passed)) / 2
        return low + (high - low) * share
