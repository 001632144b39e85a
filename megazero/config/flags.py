"""All flags, in groups: the one source for parsing, files, help and the reference.

A flag that sets one config field is declared on that field. The rows here are those that resolve
together with others, such as the three ways to give a run's length.
"""

# One flag a line reads as a table.
# ruff: noqa: E501

import os
from dataclasses import replace
from typing import get_args

from megazero.config import limits
from megazero.config.axes import DEFAULT_ORDER
from megazero.config.bit_exact import BIT_EXACT_FLAGS
from megazero.config.data import DataConfig
from megazero.config.experts import ExpertConfig
from megazero.config.flag import Flag, FlagGroup
from megazero.config.foreign_flags import HINTS, REFUSED
from megazero.config.fp8 import FP8_FLAGS
from megazero.config.latent import LatentConfig
from megazero.config.layout import LayoutConfig, ScheduleName
from megazero.config.model import ModelConfig
from megazero.config.optimization import OptimizerConfig
from megazero.config.plugins import OPTIONS
from megazero.config.run import CheckpointConfig, LoggingConfig, RuntimeConfig, TrainingConfig
from megazero.config.setting import flags_of
from megazero.config.tokenizer import TOKENIZER_TYPES
from megazero.config.values import (
    COUNT,
    FRACTION,
    POSITIVE,
    SIZE,
    SWITCH,
    Kind,
    choice,
    integer,
    path,
    several,
    text,
    words,
)

_FULL = ("recompute_granularity", "full")
_INTERLEAVED = ("pipeline_schedule", "interleaved")
_WSD = ("lr_decay_style", "WSD")
_FP16 = ("fp16", True)
_PROFILE = ("profile", True)
_METHOD = choice("uniform", "block")
_BLEND = words("[WEIGHT] PREFIX ...", whole=lambda prefix: os.path.exists(prefix + ".idx"))  # noqa: PTH110
# Megatron-DeepSpeed's --profile takes a word, Megatron-LM's none.
_PROFILER = replace(SWITCH, convert=lambda raw: raw in ("pt", "pt-full") or SWITCH.convert(raw))

# A template's spaces and dollar signs are its own. An unquoted one comes as several words.
_TEMPLATE = Kind("FILE_OR_NAME", "text", lambda raw: " ".join(map(str, raw)) if isinstance(raw, list) else str(raw), many=True)  # fmt: skip

_CONTEXT_KINDS = several(choice("all_gather", "allgather", "a2a", "p2p", "a2a+p2p"))

# fmt: off
SOURCES = FlagGroup("Files and launch", (
    Flag("config", path("FILE"), "YAML, JSON or TOML with flags as keys. Repeatable; later files and the command line win.", saved=False),
    Flag("topology", path("FILE"), "The same, for layout flags only. Wins over --config.", saved=False),
    Flag("deepspeed_config", path("FILE"), "DeepSpeed JSON, for whatever no flag sets.", saved=False),
    Flag("nproc", limits.RANKS, "Start this many local ranks. Default: the fewest that the layout needs.", saved=False),
    Flag("dry_run", SWITCH, "Start no rank: run one rank's step on tensors without values, and report its memory and collectives.", saved=False),
    Flag("dry_run_rank", COUNT, "That rank, of a world that --nproc or --data-parallel-size gives.", 0, needs=("dry_run", True), saved=False),
))

MODEL = FlagGroup("Model", (
    Flag("init_from_hf", path("NAME_OR_DIR"), "Take the architecture and weights from a Hugging Face model. A checkpoint under --load wins."),
    Flag("hf_config", path("NAME_OR_DIR"), "Take only the architecture, and start from fresh weights. Architecture flags change it."),
    Flag("model", path("FILE.py:NAME"), "Your own ModelSpec. Also package.module:NAME."),
    Flag("model_options", OPTIONS, "Values for that spec's own options."),
))

MODEL_FLAGS = flags_of(ModelConfig)
EXPERTS = FlagGroup("Mixture of experts", flags_of(ExpertConfig))
LATENT_ATTENTION = FlagGroup("Latent attention", flags_of(LatentConfig))
ARCHITECTURE = FlagGroup("Architecture", tuple(
    flag for flag in MODEL_FLAGS if flag not in EXPERTS.flags + LATENT_ATTENTION.flags and not flag.name.startswith("lora_")
))

LAYOUT = FlagGroup("Layout (the keys of a topology file)", (
    Flag("tensor_model_parallel_size", limits.RANKS, "Ranks that share each layer.", 1, aliases=("tp",)),
    Flag("pipeline_model_parallel_size", limits.RANKS, "Pipeline stages. They need not divide the layers.", 1, aliases=("pp",)),
    Flag("context_parallel_size", limits.RANKS, "Ranks that share each sample's tokens.", 1, aliases=("cp",)),
    Flag("cp_comm_type", _CONTEXT_KINDS, "How they attend: all_gather of keys and values, or a2a, which trades tokens for heads. Megatron's ring kinds run as all_gather.", ["all_gather"]),
    Flag("expert_model_parallel_size", limits.RANKS, "Ranks that divide each layer's experts. They are cut out of the data x context ranks.", 1, aliases=("ep", "moe_expert_parallel_size")),
    Flag("expert_tensor_parallel_size", limits.RANKS, "1 leaves each expert whole. Default: the tensor-parallel size, which splits it."),
    Flag("data_parallel_size", limits.RANKS, "Replicas. Default: what is left of the world.", aliases=("dp",), saved=False),
    Flag("order", text("AXES"), "Rank order; the leftmost axis varies fastest.", DEFAULT_ORDER),
    Flag("use_tp_pp_dp_mapping", SWITCH, "Megatron's spelling.", implies=("order", "tp-pp-dp"), saved=False),
    Flag("micro_batch_size", limits.BATCH, "Samples in one forward pass of a replica. Required."),
    *flags_of(LayoutConfig),
    Flag("pipeline_schedule", choice(*get_args(ScheduleName)), "Order of forward and backward passes. Interleaved has 2 chunks per rank unless a flag below says otherwise.", "1f1b"),
    Flag("num_virtual_stages_per_pipeline_rank", SIZE, "Model chunks per rank.", implies=_INTERLEAVED, needs=_INTERLEAVED),
    Flag("num_layers_per_virtual_pipeline_stage", SIZE, "Layers per chunk.", implies=_INTERLEAVED, needs=_INTERLEAVED, saved=False),
    Flag("enable_zbh1_pipeline", SWITCH, "Megatron-DeepSpeed's spelling.", implies=("pipeline_schedule", "zero-bubble"), saved=False),
    Flag("account_for_embedding_in_pipeline_split", SWITCH, "Count the embedding as a layer, so that there may be one more chunk than blocks."),
    Flag("account_for_loss_in_pipeline_split", SWITCH, "The same, for the output layer and the loss."),
    Flag("zero_stage", integer(0, 3), "Shard optimizer state (1), also gradients (2), also parameters (3).", 0),
    Flag("use_distributed_optimizer", SWITCH, "Makes --zero-stage default to 1.", saved=False),
    Flag("zero_shard_size", limits.RANKS, "Shard over this many of the data x context ranks, and replicate across the rest. Default: all."),
    Flag("num_distributed_optimizer_instances", limits.RANKS, "Megatron's spelling: --zero-shard-size is data x context over this.", saved=False),
    Flag("offload_optimizer", SWITCH, "Keep optimizer state in host memory (stages 1 to 3).", aliases=("optimizer_cpu_offload",)),
    Flag("offload_param", SWITCH, "Keep parameter shards in host memory (stage 3)."),
    Flag("overlap", SWITCH, "Run communication beside compute.", True, negation="no_overlap"),
    Flag("recompute_granularity", choice("none", "selective", "full"), "Which activations backward recomputes.", "none"),
    Flag("recompute_method", _METHOD, "uniform keeps one input for every N layers; block recomputes only N layers of each stage.", "uniform", needs=_FULL),
    Flag("recompute_num_layers", SIZE, "That N.", 1, aliases=("checkpoint_num_layers", "activations_checkpoint_num_layers"), needs=_FULL),
    Flag("recompute_activations", SWITCH, "Older spelling.", implies=("recompute_granularity", "selective"), saved=False),
    Flag("checkpoint_activations", SWITCH, "Older spelling.", implies=_FULL, saved=False),
    Flag("activations_checkpoint_method", _METHOD, "Older spelling of --recompute-method.", implies=_FULL, needs=_FULL, saved=False),
))

DURATION = FlagGroup("Batch and duration", (
    Flag("seq_length", limits.SEQUENCE, "Tokens per sample. Required.", aliases=("encoder_seq_length",)),
    Flag("global_batch_size", limits.BATCH, "Samples per iteration. Default: micro-batch x data-parallel size."),
    Flag("rampup_batch_size", words("START INCREMENT SAMPLES", longest=200), "Grow the batch evenly to --global-batch-size over that many samples."),
    Flag("step_batch_size_schedule", words("TOKENS:BATCH ...", longest=100_000), "Batch sizes by tokens consumed, such as 0:768 250B:1536."),
    Flag("train_iters", limits.ITERATIONS, "Length of the run in iterations. One of the three lengths is required."),
    Flag("train_samples", SIZE, "Length in samples."),
    Flag("train_tokens", SIZE, "Length in tokens. Beside another length, the run ends at the first."),
    Flag("iterations_to_skip", words("N_OR_FIRST-LAST ...", longest=100_000), "These iterations consume their batches and update nothing. They count from 1, as in the log."),
))

TRAINING = FlagGroup("Training and evaluation", flags_of(TrainingConfig))

OPTIMIZER = FlagGroup("Optimizer", flags_of(OptimizerConfig))

LEARNING_RATE = FlagGroup("Learning rate", (
    Flag("lr", limits.FACTOR, "Peak learning rate. Required."),
    Flag("min_lr", limits.FACTOR, "Where the decay ends.", 0.0),
    Flag("lr_decay_style", choice("constant", "linear", "cosine", "inverse-square-root", "WSD"), "Shape of the decay.", "linear"),
    Flag("lr_decay_iters", SIZE, "Length of warm-up and decay together. Default: the whole run."),
    Flag("lr_decay_samples", SIZE, "The same, in samples."),
    Flag("lr_decay_tokens", SIZE, "The same, in tokens."),
    Flag("lr_warmup_iters", COUNT, "Length of the linear warm-up. Default: none."),
    Flag("lr_warmup_samples", COUNT, "The same, in samples."),
    Flag("lr_warmup_tokens", COUNT, "The same, in tokens."),
    Flag("lr_warmup_fraction", FRACTION, "The same, as a share of the decay length."),
    Flag("lr_warmup_init", limits.FACTOR, "Where the warm-up starts.", 0.0),
    Flag("lr_wsd_decay_iters", SIZE, "Length of the final decay.", needs=_WSD),
    Flag("lr_wsd_decay_samples", SIZE, "The same, in samples.", needs=_WSD),
    Flag("lr_wsd_decay_style", choice("exponential", "linear", "cosine", "minus_sqrt"), "Shape of the final decay.", "exponential", needs=_WSD),
    Flag("decoupled_lr", limits.FACTOR, "Peak for the embeddings and the output layer. Default: --lr."),
    Flag("decoupled_min_lr", limits.FACTOR, "Their floor. Default: --min-lr.", needs=("decoupled_lr", True)),
))

PRECISION = FlagGroup("Precision", (
    Flag("bf16", SWITCH, "Compute in bfloat16. Master weights and gradients stay in fp32."),
    Flag("fp16", SWITCH, "Compute in float16, with loss scaling."),
    Flag("loss_scale", limits.FIXED_SCALE, "A fixed loss scale; 0 is a dynamic one.", 0.0, needs=_FP16),
    Flag("initial_loss_scale", POSITIVE, "Where the dynamic scale starts.", 2.0**32, needs=_FP16),
    Flag("min_loss_scale", POSITIVE, "Its floor.", 1.0, needs=_FP16),
    Flag("loss_scale_window", SIZE, "Good steps in a row that double it.", 1000, needs=_FP16),
    Flag("hysteresis", COUNT, "Overflows before it halves.", 2, needs=_FP16),
    Flag("consecutive_hysteresis", SWITCH, "Count only overflows in a row, as DeepSpeed's key does.", needs=_FP16),
    *FP8_FLAGS,
    *BIT_EXACT_FLAGS,
))

DATA = FlagGroup("Data", (
    Flag("data_path", _BLEND, "Datasets, without .bin or .idx, each after its weight or all without."),
    Flag("split", words("TRAIN,VALID,TEST", longest=200), "Shares of --data-path or --data.", ["969,30,1"]),
    Flag("train_data_path", _BLEND, "Training data, instead of --data-path and --split."),
    Flag("valid_data_path", _BLEND, "Validation data beside it."),
    Flag("test_data_path", _BLEND, "Test data beside it."),
    Flag("dataset", path("FILE.py:NAME"), "Your own function that makes each split's samples. Also package.module:NAME."),
    *flags_of(DataConfig),
    Flag("tokenizer_type", replace(choice(*TOKENIZER_TYPES), metavar="TYPE"), f"One of {', '.join(TOKENIZER_TYPES)}. Default: that of --init-from-hf or --hf-config, NullTokenizer for --mock-data, else GPT2BPETokenizer."),
    Flag("tokenizer_model", path("FILE_OR_NAME"), "A SentencePiece file, or a Hugging Face name, folder or file."),
    Flag("vocab_file", path("FILE"), "GPT-2's vocabulary."),
    Flag("merge_file", path("FILE"), "GPT-2's merges."),
))

FINE_TUNING = FlagGroup("Fine-tuning", (
    Flag("data", words("FILE ...", whole=os.path.exists), "Chats, as files or quoted globs. It brings fine-tuning's own defaults, and --valid-data-path and --test-data-path then name chats too."),
    Flag("sft", SWITCH, "Megatron's form: the data paths name chats, each line is one sample, and each system turn in it starts a conversation."),
    Flag("epochs", SIZE, "Length of the run in passes over the chats. Beside another length, the run ends at the first."),
    Flag("chat_template", _TEMPLATE, "A Jinja template in place of the tokenizer's: a file, a model that has one, or the template itself."),
    Flag("skip_bad_lines", SWITCH, "Count bad chats and leave them out, instead of stopping."),
    *(flag for flag in MODEL_FLAGS if flag.name.startswith("lora_")),
))

CHECKPOINTS = FlagGroup("Checkpoints", (
    *flags_of(CheckpointConfig),
    Flag("no_load_optim", SWITCH, "Resume without the optimizer's state.", needs=("load", True)),
))

LOGGING = FlagGroup("Logging", (
    *flags_of(LoggingConfig),
    Flag("profile", _PROFILER, "Write a PyTorch trace for each pipeline stage, to profile/ under --tensorboard-dir, --save or the working folder.", False),
    Flag("profile_step_start", COUNT, "The trace starts after this iteration.", 10, needs=_PROFILE),
    Flag("profile_step_end", SIZE, "Its last iteration.", 12, needs=_PROFILE),
))

RUNTIME = FlagGroup("Runtime", flags_of(RuntimeConfig))
# fmt: on

GROUPS = (
    SOURCES,
    MODEL,
    ARCHITECTURE,
    EXPERTS,
    LATENT_ATTENTION,
    LAYOUT,
    DURATION,
    TRAINING,
    OPTIMIZER,
    LEARNING_RATE,
    PRECISION,
    DATA,
    FINE_TUNING,
    CHECKPOINTS,
    LOGGING,
    RUNTIME,
)
WORKING = {flag.name: flag for group in GROUPS for flag in group.flags}
BY_SPELLING = {
    spelling: flag
    for flag in (*REFUSED, *HINTS, *WORKING.values())
    for spelling in (flag.name, *flag.aliases, flag.negation)
    if spelling
}

# Ways to say one thing. A source that uses one sets aside the others from weaker sources, so that
# --train-iters on the command line replaces a file's train_samples.
ALTERNATIVES = (
    ("train_iters", "train_samples", "train_tokens", "epochs"),
    ("lr_decay_iters", "lr_decay_samples", "lr_decay_tokens"),
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_tokens", "lr_warmup_fraction"),
    ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    ("global_batch_size", "step_batch_size_schedule"),
    ("rampup_batch_size", "step_batch_size_schedule"),
    ("num_query_groups", "num_key_value_heads"),
    ("recompute_method", "activations_checkpoint_method"),
    ("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"),
    ("bf16", "fp16"),
    ("init_from_hf", "hf_config"),
    ("swiglu", "quick_geglu", "squared_relu"),
    ("mock_data", "dataset", "data_path", "train_data_path", "data"),
    ("mock_data", "dataset", "data_path", "valid_data_path"),
    ("mock_data", "dataset", "data_path", "test_data_path"),
)
