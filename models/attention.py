"""Self-attention, split over the tensor-parallel ranks by heads."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megazero.context_parallel import all_gather, all_to_all
from megazero.errors import UsageError
from megazero.kernels.interface import AttentionOptions
from megazero.models.context import BuildContext, ForwardContext
from megazero.models.norm import Norm
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear


class RotaryEmbedding(nn.Module):
    """Rotates [batch, seq, heads, size] by position, if the model has rotary positions."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.kernels, self.interleaved = build.kernels, build.config.rotary_interleaved

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.rotary is None:
            return x
        return self.kernels.rope(x, *context.rotary, self.interleaved)


class DotProductAttention(nn.Module):
    """Causal attention over this rank's heads, with the run's document masks and dropout.

    query is [batch, seq, heads, size], and key and value may have fewer heads. The result is
    [batch * seq, heads * size]. An option that is left out is the config's for that layer,
    and a `window` or a `softcap` of 0 is none. With context parallelism, seq counts this rank's
    tokens, and this is the one place where they meet the other ranks'.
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
        self.context_parallel = build.context_parallel
        self.dropout, self.scale = config.attention_dropout, scale or config.attention_scale
        self.window = config.window_of(layer) if window is None else window or None
        self.softcap = config.attention_softcap if softcap is None else softcap or None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: ForwardContext) -> Tensor:
        seeds, (batch, length, heads, _) = context.seeds.heads, query.shape
        if seeds is not None and seeds.shape[1] != heads:
            raise UsageError(
                f"--attention-dropout has masks for {seeds.shape[1]} heads per rank, and a layer "
                f"attends with {heads}; use --num-attention-heads heads, or no dropout"
            )
        own = context.batch.tokens.shape
        if self.context_parallel.group.size > 1 and (
            query.shape[:2] != own or key.shape[:2] != own or key.shape != value.shape
        ):
            raise UsageError(
                f"with --context-parallel-size, attention takes this rank's {tuple(own)} tokens "
                f"as they are, and a layer gave it {[tuple(x.shape) for x in (query, key, value)]}"
            )
        shared = self.context_parallel.group.size > 1 and context.other_attention is None
        starts = context.batch.whole_starts if shared else context.batch.document_starts
        dropout = 0.0 if seeds is None else self.dropout
        options = AttentionOptions(starts, dropout, seeds, self.window, self.scale, self.softcap)
        attend = self._across_ranks if shared else context.other_attention or self._on_this_rank
        return attend(query, key, value, options).reshape(batch * length, -1)

    def _on_this_rank(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        attend, inputs = self.kernels.attention, (query, key, value, options)
        if self.recompute:
            return checkpoint(attend, *inputs, use_reentrant=False, preserve_rng_state=False)
        return attend(*inputs)

    def _across_ranks(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        parallel = self.context_parallel
        attend = all_to_all.attention if parallel.kind == "a2a" else all_gather.attention
        if torch.compiler.is_compiling():  # It cannot trace our collectives.
            attend = torch.compiler.disable(attend)
        return attend(parallel, self._on_this_rank, query, key, value, options)


class SelfAttention(nn.Module):
    """[this rank's tokens, hidden] -> the same. A variant may override `attend` alone."""

    FUSED_PARTS = ("qkv", "rotary", "out")
    fuses = False  # Set once the layer is made, if those parts are the stock ones.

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
        self,
        x: Tensor,
        context: ForwardContext,
        *,
        add_bias: bool = True,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """The keywords are RowParallelLinear's, for a block that fuses the residual sum."""
        config, qkv, fuses = self.config, self.qkv, self.fuses
        # If it can, the kernel that splits q, k and v also rotates, and sums the bias's gradient.
        rotates = fuses and self.q_norm is None and self.k_norm is None
        seeds = context.seeds.adapters
        # [batch * seq, heads * size]
        joined = qkv(x, bias_gradient=False, seeds=seeds) if fuses else qkv(x)
        query, key, value = self.kernels.split_qkv(
            joined.view(*context.batch.tokens.shape, -1, config.head_size),
            self.kv_heads,
            qkv.bias_operand() if fuses else None,
            context.rotary if rotates else None,
            config.rotary_interleaved,
        )
        del joined
        if not rotates:
            query = query if self.q_norm is None else self.q_norm(query)
            key = key if self.k_norm is None else self.k_norm(key)
            query, key = self.rotary(query, context), self.rotary(key, context)
        attended = self.attend(query, key, value, context)
        if not fuses:
            return self.out(attended)
        return self.out(attended, add_bias=add_bias, add_to=add_to, seeds=seeds)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: ForwardContext) -> Tensor:
        """As DotProductAttention, on this rank's heads after their norms and rotation."""
        return self.core(query, key, value, context)
