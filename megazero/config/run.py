"""A whole training run, with every default and derived value resolved."""

from dataclasses import dataclass
from typing import Literal, get_args

from megazero.config import limits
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
from megazero.config.setting import option
from megazero.config.values import (
    COUNT,
    POSITIVE,
    SIZE,
    SWITCH,
    choice,
    integer,
    or_empty,
    path,
    text,
)
from megazero.errors import UsageError
from megazero.models.spec import DECODER, ModelSpec

KernelBackend = Literal["auto", "triton", "torch", "apex"]

_SAVE = ("save", True)
_LOAD = ("load", True)
_WANDB = ("wandb_project", True)


@dataclass(frozen=True)
class Budget:
    """A run's length as its flags state it. The run ends at the first limit that it meets."""

    iterations: int | None = None
    samples: int | None = None
    tokens: int | None = None
    epochs: int | None = None


@dataclass(frozen=True)
class TrainingConfig:
    batch: BatchSchedule
    iterations: int  # The last one. A resume derives it again, from `budget`.
    samples: int  # How many a new run's sample order is built for; at least what it consumes.
    seed: int = option(
        "seed",
        integer(0, 2**32 - 1),
        "Decides the initial weights, dropout and the sample order.",
        1234,
        resume="free",
    )
    eval_interval: int | None = option(
        "eval_interval", SIZE, "Validate after every this many iterations."
    )
    eval_iterations: int = option("eval_iters", COUNT, "Global batches per evaluation.", 100)
    init_from_hf: str | None = None
    hf_config: str | None = None
    max_skipped_steps: int = option(
        "max_skipped_steps",
        SIZE,
        "Stop after this many non-finite steps in a row that no loss scale can mend.",
        10,
    )
    replica_check_interval: int = option(
        "replica_check_interval",
        COUNT,
        "Iterations between comparisons of the replicas' weights; 0 is never.",
        1000,
        aliases=("check_weight_hash_across_dp_replicas_interval",),
    )
    budget: Budget = Budget()
    batch_by_tokens: bool = False  # The batch schedule's thresholds were given in tokens.
    skipped_iterations: tuple[tuple[int, int], ...] = ()  # The first and the last of each range.
    multiple_validation_sets: bool = option(
        "multiple_validation_sets",
        SWITCH,
        "Validate on each dataset apart, for --eval-iters batches each, and report each loss.",
    )
    full_validation: bool = option(
        "full_validation",
        SWITCH,
        "Validate on all of each dataset, whatever --eval-iters says, and report each loss.",
    )
    skip_train: bool = option(
        "skip_train", SWITCH, "Only evaluate, as `megazero evaluate` does.", saved=False
    )

    @property
    def hf_source(self) -> str | None:
        """The Hugging Face model whose config.json describes the architecture."""
        return self.init_from_hf or self.hf_config

    def skips(self, iteration: int) -> bool:
        return any(first <= iteration <= last for first, last in self.skipped_iterations)


@dataclass(frozen=True)
class CheckpointConfig:
    save: str | None = option("save", path("DIR"), "Write checkpoints here.")
    load: str | None = option(
        "load", path("DIR"), "Resume from here, in any layout. An empty folder is a fresh start."
    )
    save_interval: int | None = option(
        "save_interval",
        SIZE,
        "Save after every this many iterations.",
        aliases=("persistent_save_interval",),
        needs=_SAVE,
    )
    keep: int | None = option(
        "keep_checkpoints",
        SIZE,
        "Prune all but the newest N, once the newest is known to be good. Default: keep all.",
        needs=_SAVE,
    )
    async_save: bool = option(
        "async_save", SWITCH, "Train on while a checkpoint is written.", needs=_SAVE
    )
    finetune: bool = option(
        "finetune",
        SWITCH,
        "Load the weights only, and start at iteration 0. A requeue of the same command goes on.",
        needs=_LOAD,
    )
    load_optimizer: bool = True
    override_schedule: bool = option(
        "override_opt_param_scheduler",
        SWITCH,
        "Accept a learning-rate schedule that differs from the checkpoint's.",
        aliases=("override_lr_scheduler",),
    )
    exit_interval: int | None = option(
        "exit_interval", SIZE, "Save and exit when the iteration is a multiple of this."
    )
    exit_minutes: float | None = option(
        "exit_duration_in_mins", POSITIVE, "Save and exit after this long."
    )
    step: int | None = option(
        "ckpt_step",
        SIZE,
        "Load this iteration, not the newest. A requeue of the same command goes on from where it"
        " got to.",
        needs=_LOAD,
        saved=False,
    )
    retain_interval: int | None = option(
        "save_retain_interval",
        SIZE,
        "Keep the multiples of this iteration for good, and prune the others. --keep-checkpoints "
        "then defaults to 1.",
        needs=_SAVE,
    )
    pretrained: str | None = option(
        "pretrained_checkpoint",
        path("DIR"),
        "While --load holds no checkpoint, start at iteration 0 from these weights.",
    )
    exit_on_missing: bool = option(
        "exit_on_missing_checkpoint",
        SWITCH,
        "Refuse to start afresh if --load holds no checkpoint.",
        needs=_LOAD,
    )


@dataclass(frozen=True)
class LoggingConfig:
    interval: int = option("log_interval", SIZE, "Iterations between log lines.", 100)
    throughput: bool = option("log_throughput", SWITCH, "Add TFLOP/s per device to the log line.")
    layer_grad_norms: bool = option(
        "log_layer_grad_norms",
        SWITCH,
        "Add each layer's gradient norm to the metrics file and the trackers, every "
        "--log-interval.",
    )
    losses_by_layer: bool = option(
        "moe_per_layer_logging",
        SWITCH,
        "Add each layer's balancing losses to the metrics file and the trackers.",
        needs=("num_experts", True),
    )
    metrics_file: str | None = option(
        "metrics_file", path("FILE"), "JSON Lines, one line per iteration."
    )
    tensorboard_dir: str | None = option(
        "tensorboard_dir", path("DIR"), "Write TensorBoard events here."
    )
    wandb_project: str | None = option(
        "wandb_project", or_empty(text("NAME")), "Log to this Weights & Biases project."
    )
    wandb_name: str | None = option(
        "wandb_exp_name", or_empty(text("NAME")), "The run's name.", needs=_WANDB
    )
    wandb_entity: str | None = option(
        "wandb_entity", or_empty(text("NAME")), "The team or user.", needs=_WANDB
    )
    wandb_dir: str | None = option(
        "wandb_save_dir",
        or_empty(path("DIR")),
        "Where the client keeps its files. Default: wandb under --save, or else its own default.",
        needs=_WANDB,
    )
    profile_steps: tuple[int, int] | None = None  # From the first, up to the second.


@dataclass(frozen=True)
class RuntimeConfig:
    kernel_backend: KernelBackend = option(
        "kernel_backend",
        choice(*get_args(KernelBackend)),
        "Whose kernels run. On the CPU, triton runs in its interpreter.",
        "auto",
    )
    compile: bool = option(
        "compile", SWITCH, "Compile the blocks with torch.compile.", negation="no_compile"
    )
    deterministic: bool = option(
        "deterministic_mode", SWITCH, "Run only code that repeats bit for bit."
    )
    timeout_minutes: float = option(
        "distributed_timeout_minutes",
        limits.TIMEOUT_MINUTES,
        "End a stalled job, with a diagnosis, after this long.",
        10.0,
    )
    distributed_backend: Literal["nccl", "gloo"] | None = option(
        "distributed_backend",
        choice("nccl", "gloo"),
        "Default: nccl on GPUs, gloo on the CPU. With no GPU, nccl becomes gloo, with a notice.",
    )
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

    @property
    def slices(self) -> int:
        """How many tensor slices the kernels see. With --bit-exact, a rank may run several."""
        return self.precision.bit_exact_slices or self.layout.tensor
