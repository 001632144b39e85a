"""The calls by which a script asks DeepSpeed's engine for its settings, or changes its batch."""

from dataclasses import replace

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.topology import Topology
from megazero.errors import UsageError


class EngineSettings:
    """A base of `Engine`."""

    _config: EngineConfig
    topology: Topology

    def train_batch_size(self) -> int:
        config = self._config
        return config.micro_batch_size * config.accumulation_steps * self.topology.data.size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._config.accumulation_steps

    def _resize_batch(self, train_batch_size: int) -> None:
        least = self._config.micro_batch_size * self.topology.data.size
        if train_batch_size < least or train_batch_size % least:
            raise UsageError(
                f"train_batch_size {train_batch_size} is not a multiple of the micro-batch size "
                f"{self._config.micro_batch_size} x the data-parallel size "
                f"{self.topology.data.size}; use {max(1, -(-train_batch_size // least)) * least}"
            )
        self._config = replace(self._config, accumulation_steps=int(train_batch_size // least))

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """For counting samples. The loader keeps its batch size."""
        if micro_batch_size < 1:
            raise UsageError(f"the micro-batch size must be at least 1, not {micro_batch_size}")
        self._config = replace(self._config, micro_batch_size=micro_batch_size)

    def gradient_clipping(self) -> float:
        return self._config.clip_norm

    def steps_per_print(self) -> int | None:
        return self._config.steps_per_print

    def zero_optimization(self) -> bool:
        return self._config.zero.stage > 0

    def zero_optimization_stage(self) -> int:
        return self._config.zero.stage

    def zero_optimization_partition_weights(self) -> bool:
        return self._config.zero.stage == 3

    def fp16_enabled(self) -> bool:
        return self._config.precision.dtype == "float16"

    def bfloat16_enabled(self) -> bool:
        return self._config.precision.dtype == "bfloat16"

    @property
    def dp_world_size(self) -> int:
        return self.topology.data.size

    @property
    def mp_world_size(self) -> int:
        return self.topology.tensor.size
