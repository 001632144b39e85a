"""A run shrunk until it takes seconds, with its features and the shape of its layout kept."""

import math
from dataclasses import replace

from megazero.config.data import DataConfig, TokenizerConfig
from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.config.optimization import BatchSchedule, LearningRateConfig
from megazero.config.run import CheckpointConfig, LoggingConfig, RunConfig, TrainingConfig


def miniature(config: RunConfig, layout: LayoutConfig, steps: int) -> RunConfig:
    """`config` in `layout`, on mock data, with sizes that leave remainders wherever they may."""
    spec, custom = config.plugins.spec, bool(config.data.custom or config.data.chats)
    # With --bit-exact, a rank that runs several slices runs two.
    tensor = layout.tensor * min(2, config.slices // config.layout.tensor)
    # A user's dataset or chats decide the samples' length and tokens.
    unit = tensor * (2 * layout.context if layout.context > 1 else 1)
    if fp8 := config.precision.fp8:
        unit = math.lcm(tensor, unit // tensor * fp8.block)
    seq_length = config.data.seq_length if custom else unit * -(-24 // unit)
    micro_batch_size = (
        layout.micro_batch_size if custom and fp8 else min(layout.micro_batch_size, 2)
    )
    if layout.sequence_parallel and micro_batch_size * seq_length % layout.tensor:
        micro_batch_size = layout.tensor
    layout = replace(
        layout,
        micro_batch_size=micro_batch_size,
        chunks=min(layout.chunks, 2),
        vocab_multiple=min(layout.vocab_multiple, 8),
    )
    model = _small_model(config.model, config.slices, replace(layout, tensor=tensor), seq_length)
    model = _small_experts(_small_latents(model), layout)
    model = _in_whole_blocks(model, fp8.block, tensor) if fp8 else model
    # Stages that hold only the embedding or the loss stay so.
    if (blockless := config.layout.pipeline * config.layout.chunks - config.model.num_layers) > 0:
        model = replace(model, num_layers=max(1, layout.pipeline * layout.chunks - blockless))
    elif spec.block:  # A user's blocks may differ by their number.
        model = replace(model, num_layers=max(model.num_layers, min(config.model.num_layers, 32)))
    if custom:
        model = replace(model, vocab_size=config.model.vocab_size)
    model = spec.miniature(model) if spec.miniature else model
    batch = layout.micro_batch_size * layout.data * (layout.pipeline + 1)
    scale = config.precision.loss_scale
    return replace(
        config,
        model=model,
        layout=layout,
        data=config.data
        if config.data.chats
        else DataConfig(
            seq_length,
            mock=not custom,
            custom=custom,
            eod_mask_loss=config.data.eod_mask_loss,
            reset_position_ids=config.data.reset_position_ids,
            reset_attention_mask=config.data.reset_attention_mask,
        ),
        tokenizer=config.tokenizer
        if custom
        else TokenizerConfig("null", vocab_size=model.vocab_size),
        training=TrainingConfig(
            BatchSchedule(((0, batch),)), steps, steps * batch, config.training.seed, None, 0
        ),
        # Long steps show a wrong update in the next gradient, and with this epsilon Adam does not
        # blow rounding up into one.
        learning_rate=LearningRateConfig(0.01, 1, style="constant"),
        # In bf16, Muon's iteration would: it turns 1e-7 in a gradient into 1e-2 in the update.
        # Even in fp32 it enlarges rounding, so its steps are short.
        optimizer=replace(config.optimizer, epsilon=1e-3, muon_fp32=True, muon_extra_scale=0.05),
        precision=replace(
            config.precision,
            loss_scale=scale and replace(scale, initial=256.0),
            fp8=fp8 and replace(fp8, spared_first=min(1, fp8.spared_first), spared_last=0),
            bit_exact_slices=tensor if config.precision.bit_exact else None,
        ),
        checkpoint=CheckpointConfig(async_save=config.checkpoint.async_save),
        logging=LoggingConfig(),
    )


def _in_whole_blocks(model: ModelConfig, block: int, tensor: int) -> ModelConfig:
    model = replace(
        model,
        hidden_size=block,
        head_size=block,
        ffn_hidden_size=block * tensor,
        num_kv_heads=max(model.num_kv_heads, tensor),
        shared_expert_size=model.shared_expert_size and block * tensor,
        init_std=0.05,
    )
    if not model.latent_attention:
        return model
    model = replace(model, q_lora_rank=model.q_lora_rank and block, kv_lora_rank=block)
    return replace(model, qk_pos_emb_head_dim=block // 2, v_head_dim=block // 2)


def _small_latents(model: ModelConfig) -> ModelConfig:
    if not model.latent_attention:
        return model
    queries = model.q_lora_rank and 24
    return replace(model, q_lora_rank=queries, kv_lora_rank=16, qk_pos_emb_head_dim=8, v_head_dim=8)


def _small_experts(model: ModelConfig, layout: LayoutConfig) -> ModelConfig:
    if not model.num_experts:
        return model
    model = replace(
        model,
        num_experts=3 * max(2, layout.expert),
        expert_ffn_size=16 * layout.tensor,
        expert_pattern=(True,) if all(model.expert_pattern) else (True, False),
        shared_expert_size=model.shared_expert_size and 8 * layout.tensor,
        router_topk=min(model.router_topk, 3),
    )
    if not model.router_groups:
        return model
    experts = 2 * math.lcm(4, layout.expert)
    return replace(
        model, num_experts=experts, router_groups=4, router_kept_groups=2, router_group_best=2
    )


def _small_model(model: ModelConfig, tensor: int, layout: LayoutConfig, length: int) -> ModelConfig:
    """`tensor` is the real run's size, which decides whether ranks share key/value heads."""
    heads = 2 * layout.tensor * (layout.context if layout.context_kind == "a2a" else 1)
    if model.num_kv_heads == model.num_heads:
        kv_heads = heads
    else:
        kv_heads = 1 if model.num_kv_heads < tensor else layout.tensor
    return replace(
        model,
        num_layers=layout.pipeline * layout.chunks + 1,
        hidden_size=48,
        ffn_hidden_size=24 * layout.tensor,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=16,
        rotary_percent=1.0 if model.rotary_percent == 1 else 0.5,
        max_positions=length,
        vocab_size=max(37, layout.tensor + 1),
        init_std=0.1,
        window=model.window and min(model.window, 7),
        window_pattern=(True,) if all(model.window_pattern) else (True, False),
        attention_softcap=model.attention_softcap and 1.0,  # Small enough to bend small values.
        logit_softcap=model.logit_softcap and 2.0,
        padding_token=None if model.padding_token is None else 1,
    )
