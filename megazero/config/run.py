"""A whole training run, with every default and derived value resolved."""

from dataclasses import dataclass
from typing import Literal

from megazero.config.data import DataConfig, TokenizerConfig
from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.config.optimization import (
    BatchSchedule,
    LearningRateConfig,
    OptimizerConfig,
    PrecisionConfig,
)
from megazero.config.plugins import Plugin
from megazero.errors import UsageError
from megazero.models.spec import DECODER, ModelSpec

KernelBackend = Literal["auto", "triton", "torch", "apex"]


@dataclass(frozen=True)
class Budget:
    """A run's length as its flags state it. The run ends at the first limit that it meets."""

    iterations: int | None = None
    samples: int | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class TrainingConfig:
    batch: BatchSchedule
    iterations: int  # The last one. A resume derives it again, from `budget`.
    samples: int  # How many a new run's sample order is built for; at least what it consumes.
    seed: int = 1234
    eval_interval: int | None = None
    eval_iterations: int = 100
    init_from_hf: str | None = None
    hf_config: str | None = None
    max_skipped_steps: int = 10  # Non-finite steps in a row that no loss scale can mend.
    replica_check_interval: int = 1000  # 0: never.
    budget: Budget = Budget()
    batch_by_tokens: bool = False  # The batch schedule's thresholds were given in tokens.
    skipped_iterations: tuple[tuple[int, int], ...] = ()  # The first and the last of each range.
    multiple_validation_sets: bool = False
    full_validation: bool = False
    skip_train: bool = False

    @property
    def hf_source(self) -> str | None:
        """The Hugging Face model whose config.json describes the architecture."""
        return self.init_from_hf or self.hf_config

    def skips(self, iteration: int) -> bool:
        return any(first <= iteration <= last for first, last in self.skipped_iterations)


@dataclass(frozen=True)
class CheckpointConfig:
    save: str | None = None
    load: str | None = None
    save_interval: int | None = None
    keep: int | None = None
    async_save: bool = False
    finetune: bool = False
    load_optimizer: bool = True
    override_schedule: bool = False
    exit_interval: int | None = None
    exit_minutes: float | None = None
    step: int | None = None  # The iteration to load. None: the newest.
    retain_interval: int | None = None
    pretrained: str | None = None
    exit_on_missing: bool = False


@dataclass(frozen=True)
class LoggingConfig:
    interval: int = 100
    throughput: bool = False
    layer_grad_norms: bool = False
    metrics_file: str | None = None
    tensorboard_dir: str | None = None
    wandb_project: str | None = None
    wandb_name: str | None = None
    wandb_entity: str | None = None
    wandb_dir: str | None = None
    profile_steps: tuple[int, int] | None = None  # From the first, up to the second.


@dataclass(frozen=True)
class RuntimeConfig:
    kernel_backend: KernelBackend = "auto"
    compile: bool = False
    deterministic: bool = False
    timeout_minutes: float = 10.0
    distributed_backend: Literal["nccl", "gloo"] | None = None  # None: whichever suits the device.
    dry_run_rank: int | None = None  # None: a real run.


@dataclass(frozen=True)
class Plugins:
    """The user's own code. No checkpoint stores it."""

    model: Plugin | None = None
    dataset: Plugin | None = None

    @property
    def spec(self) -> ModelSpec:
        spec = self.model.load() if self.model else DECODER
        if not isinstance(spec, ModelSpec):
            kind = type(spec).__name__
            raise UsageError(f"{self.model} must be a megazero.ModelSpec, not a {kind}")
        return spec


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    layout: LayoutConfig
    data: DataConfig
    tokenizer: TokenizerConfig
    training: TrainingConfig
    learning_rate: LearningRateConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    precision: PrecisionConfig = PrecisionConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    plugins: Plugins = Plugins()
