"""Flags that other flags leave with nothing to do. A flag's `needs` covers the simplest cases.

These keep their values: a resume compares them with the checkpoint's, and on another number of
ranks some apply again.
"""

from collections.abc import Iterator

from megazero.config.flag import dashed
from megazero.config.flags import WORKING
from megazero.config.run import RunConfig
from megazero.config.settings import Settings

Rule = tuple[str, object, str]  # Flags, whether they are idle, and the rest of their notice.


def idle_flags(settings: Settings, config: RunConfig) -> list[str]:
    """A notice for each, unless it has one already."""
    notices: dict[str, str] = {}
    for rules in (_model, _layout, _optimization, _evaluation, _checkpoints):
        for names, idle, rest in rules(settings, config):
            for name in names.split() if idle else ():
                if settings.given(name) and settings[name] != WORKING[name].fallback:
                    notices.setdefault(dashed(WORKING[name].negation or name), rest)
    named = {notice.partition(" ")[0] for notice in settings.notices}
    return [f"{flag} {rest}" for flag, rest in notices.items() if flag not in named]


def _model(settings: Settings, config: RunConfig) -> Iterator[Rule]:
    model = config.model
    yield "add_qkv_bias", model.linear_bias, "has no effect without --disable-bias-linear"
    yield "no_bias_gelu_fusion", not model.linear_bias, "has no effect beside --disable-bias-linear"
    yield (
        "no_position_embedding",
        model.positions == "rope",
        "has no effect with rotary positions, which replace the learned ones anyway",
    )
    yield (
        "kv_channels group_query_attention num_key_value_heads rotary_percent add_qkv_bias",
        model.latent_attention and not (settings["init_from_hf"] or settings["hf_config"]),
        "has no effect beside --multi-latent-attention",
    )
    yield (
        "moe_router_load_balancing_type",
        not any(settings["moe_aux_loss_coeff"])
        and "none" not in settings["moe_router_load_balancing_type"],
        "has no effect without --moe-aux-loss-coeff",
    )
    yield (
        "moe_aux_loss_coeff",
        settings["moe_router_load_balancing_type"] == ["none"],
        "has no effect beside --moe-router-load-balancing-type none",
    )
    yield "moe_router_bias_update_rate", model.lora_rank, "has no effect: LoRA freezes the router"
    fp8 = config.precision.fp8
    yield "fp8_format", model.num_experts, "leaves the routed experts and the router out of FP8"
    yield (
        "first_last_layers_bf16",
        fp8 and fp8.spared_first + fp8.spared_last >= model.num_layers,
        "leaves no layer in FP8",
    )
    yield "reset_position_ids", model.positions == "none", "has no effect without positions"
    yield (
        "window_size",
        model.window and model.window >= config.data.seq_length,
        f"has no effect in training: it covers all of --seq-length {config.data.seq_length}",
    )
    yield (
        "position_embedding_type",
        model.rope_scaling and model.rope_scaling.kind == "yarn" and model.rope_scaling.factor == 1,
        "yarn scales nothing without --rotary-scaling-factor",
    )
    for source in ("init_from_hf", "finetune", "pretrained_checkpoint"):
        yield "init_method_std", settings[source], f"has no effect beside {dashed(source)}"


def _layout(settings: Settings, config: RunConfig) -> Iterator[Rule]:
    layout, zero = config.layout, config.layout.zero
    offloads = zero.offload_optimizer or zero.offload_param
    yield (
        "zero_stage use_distributed_optimizer",
        layout.zero_size == 1 and not offloads,
        "has no effect with one data-parallel rank: there is nothing to shard over",
    )
    yield (
        "pipeline_schedule",
        layout.pipeline == 1,
        "gains nothing with --pipeline-model-parallel-size 1",
    )
    yield (
        "account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split",
        config.model.num_layers >= layout.pipeline * layout.chunks
        and not settings["num_layers_per_virtual_pipeline_stage"],
        "has no effect: there is a layer for every stage, and stages are balanced by cost",
    )
    yield (
        "order",
        sum(size > 1 for size in layout.sizes.values()) < 2 and layout.expert == 1,
        "has no effect unless two of tp, cp, pp and dp are above 1",
    )
    yield (
        "expert_tensor_parallel_size",
        not (layout.split_experts or layout.sequence_parallel),
        "1 has all tensor-parallel ranks repeat the experts' work; add --sequence-parallel",
    )
    yield "tp_comm_overlap", not zero.overlap, "hides nothing beside --no-overlap"
    yield "overlap", layout.world_size == 1 and not offloads, "has no effect on one rank"
    yield (
        "replica_check_interval",
        layout.world_size == 1 and config.training.replica_check_interval,
        "has no effect on one rank",
    )


def _optimization(settings: Settings, config: RunConfig) -> Iterator[Rule]:
    rate, scale = config.learning_rate, config.precision.loss_scale
    constant = "has no effect with --lr-decay-style constant"
    yield "min_lr decoupled_min_lr", rate.style == "constant", constant
    yield (
        "lr_decay_iters lr_decay_samples lr_decay_tokens",
        rate.style == "constant" and not settings["lr_warmup_fraction"],
        constant,
    )
    yield "lr_warmup_init", not rate.warmup_samples, "has no effect without a warm-up"
    yield (
        "rampup_batch_size",
        len(config.training.batch.steps) == 1,
        "has no effect: the first batch is already --global-batch-size",
    )
    yield (
        "consecutive_hysteresis",
        scale and scale.hysteresis < 2,
        "has no effect with --hysteresis below 2",
    )


def _evaluation(settings: Settings, config: RunConfig) -> Iterator[Rule]:
    data, training = config.data, config.training
    if training.skip_train:
        yield "eval_iters", True, "has no effect on an evaluation, which reads all of each dataset"
        return
    if training.eval_iterations and not data.tests:
        yield "eval_iters", not data.validates, "has no effect without validation or test data"
        yield (
            "eval_iters",
            data.validates and training.full_validation,
            "has no effect beside --full-validation",
        )
    if not training.eval_iterations:
        yield "test_data_path", True, "has no effect with --eval-iters 0"
        yield "valid_data_path", not training.full_validation, "has no effect with --eval-iters 0"


def _checkpoints(settings: Settings, config: RunConfig) -> Iterator[Rule]:
    checkpoint, training = config.checkpoint, config.training
    yield (
        "exit_interval exit_duration_in_mins",
        not checkpoint.save,
        "saves nothing without --save: the run will exit, and its work will be lost",
    )
    yield (
        "async_save",
        not checkpoint.save_interval,
        "has no effect without --save-interval: the last save has no training to run beside",
    )
    yield "override_opt_param_scheduler", not checkpoint.load, "has no effect without --load"
    yield "no_load_optim", checkpoint.finetune, "has no effect beside --finetune"
    # With a length in samples or tokens, a resumed run's last iteration depends on its past.
    if last := training.budget.iterations if checkpoint.load else training.iterations:
        late = f"has no effect: the run ends before that, at iteration {last}"
        for name in ("save_interval", "eval_interval", "exit_interval"):
            yield name, (settings[name] or 0) > last, late
        starts = (first for first, _ in training.skipped_iterations)
        yield "iterations_to_skip", min(starts, default=0) > last, late
