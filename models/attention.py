"""Self-attention, split over the tensor-parallel ranks by heads."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megazero.errors import UsageError
from megazero.kernels.interface import AttentionOptions
from megazero.models.context import BuildContext, Context
from megazero.models.norm import Norm
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear


class RotaryEmbedding(nn.Module):
    """Rotates [batch, seq, heads, size] by position, if the model has rotary positions."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.kernels, self.interleaved = build.kernels, build.config.rotary_interleaved

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if context.rotary is None:
            return x
        return self.kernels.rope(x, *context.rotary, self.interleaved)


class DotProductAttention(nn.Module):
    """Causal attention over this rank's heads, with the run's document masks and dropout.

    query is [batch, seq, heads, size], and key and value may have fewer heads. The result is
    [batch * seq, heads * size]. An option that is left out is the config's for that layer.
    """

    def __init__(
        self,
        build: BuildContext,
        layer: int,
        *,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        config = build.config
        self.kernels, self.recompute = build.kernels, build.recompute_attention
        self.dropout, self.window = config.attention_dropout, window or config.window_of(layer)
        self.scale = scale or config.attention_scale
        self.softcap = softcap or config.attention_softcap

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        seeds, (batch, length, heads, _) = context.seeds.heads, query.shape
        if seeds is not None and seeds.shape[1] != heads:
            raise UsageError(
                f"--attention-dropout has masks for {seeds.shape[1]} heads a rank, and a layer "
                f"attends with {heads}; use --num-attention-heads heads, or no dropout"
            )
        starts, dropout = context.batch.document_starts, 0.0 if seeds is None else self.dropout
        options = AttentionOptions(starts, dropout, seeds, self.window, self.scale, self.softcap)
        attend = context.cached_attention or self.kernels.attention
        if self.recompute:
            attended = checkpoint(
                attend, query, key, value, options, use_reentrant=False, preserve_rng_state=False
            )
        else:
            attended = attend(query, key, value, options)
        return attended.reshape(batch * length, -1)


class SelfAttention(nn.Module):
    """[this rank's tokens, hidden] -> the same. A variant may override `attend` alone."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__()
        config, size = build.config, build.config.head_size
        self.config, self.kernels = config, build.kernels
        self.kv_heads = max(1, config.num_kv_heads // build.tp_size)
        counts = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
        segments = [Segment(part, count * size, size) for part, count in counts.items()]
        self.qkv = ColumnParallelLinear(build, config.hidden_size, segments, bias=config.qkv_bias)
        self.q_norm = Norm(build, per_head=True) if config.qk_norm else None
        self.k_norm = Norm(build, per_head=True) if config.qk_norm else None
        self.rotary = RotaryEmbedding(build)
        self.core = DotProductAttention(build, layer)
        self.out = RowParallelLinear(
            build,
            config.num_heads * size,
            config.hidden_size,
            bias=config.linear_bias,
            std=config.residual_init_std,
        )

    def forward(
        self, x: Tensor, context: Context, *, add_bias: bool = True, add_to: Tensor | None = None
    ) -> Tensor:
        """The keywords are RowParallelLinear's, for a block that fuses the residual sum."""
        config, qkv, normed = self.config, self.qkv, self.q_norm is not None
        fused = qkv(x, bias_gradient=False)  # [batch * seq, heads * size]
        fused = fused.view(*context.batch.tokens.shape, -1, config.head_size)
        # Without a norm in between, the split does the rotation.
        rotary = None if normed else context.rotary
        query, key, value = self.kernels.split_qkv(
            fused, self.kv_heads, qkv.bias_operand(), rotary, config.rotary_interleaved
        )
        del fused
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
            query, key = self.rotary(query, context), self.rotary(key, context)
        return self.out(self.attend(query, key, value, context), add_bias=add_bias, add_to=add_to)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """As DotProductAttention, on this rank's heads after their norms and rotation."""
        return self.core(query, key, value, context)
