"""The transformer block, for both styles and every layout."""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megazero.config.model import ModelConfig
from megazero.models.context import BuildContext, Context, Seeds
from megazero.models.norm import Norm
from megazero.pipeline.layers import Layer
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear


def _residual_std(config: ModelConfig) -> float:
    """Smaller for what is added to the residual stream, which sums two such terms a layer."""
    return config.init_std / math.sqrt(2 * config.num_layers)


class Attention(nn.Module):
    def __init__(self, build: BuildContext, name: str, recompute: bool) -> None:
        super().__init__()
        config, parallel = build.config, build.parallel
        self.config, self.kernels, self.recompute = config, build.kernels, recompute
        size = config.head_size
        counts = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
        segments = [Segment(part, count * size, size) for part, count in counts.items()]
        self.kv_heads = max(1, config.num_kv_heads // parallel.group.size)
        width, std = config.hidden_size, config.init_std
        self.qkv = ColumnParallelLinear(
            parallel, f"{name}.qkv", width, segments, bias=config.qkv_bias, std=std
        )
        self.q_norm = Norm(build, f"{name}.q_norm", per_head=True) if config.qk_norm else None
        self.k_norm = Norm(build, f"{name}.k_norm", per_head=True) if config.qk_norm else None
        std = _residual_std(config)
        self.out = RowParallelLinear(
            parallel, f"{name}.out", segments[0], width, bias=config.linear_bias, std=std
        )

    def forward(
        self,
        x: Tensor,
        samples: int,
        rotary: tuple[Tensor, Tensor] | None,
        document_starts: Tensor | None,
        seeds: Tensor | None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        kernels, qkv, interleaved = self.kernels, self.qkv, self.config.rotary_interleaved
        fused = qkv(x, bias_gradient=False)  # [batch * seq, heads * size]
        fused = fused.view(samples, fused.shape[0] // samples, -1, self.config.head_size)
        normed = self.q_norm is not None
        query, key, value = kernels.split_qkv(
            fused, self.kv_heads, qkv.bias_operand(), None if normed else rotary, interleaved
        )
        del fused
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
            if rotary is not None:
                query = kernels.rope(query, *rotary, interleaved)
                key = kernels.rope(key, *rotary, interleaved)
        dropout = 0.0 if seeds is None else self.config.attention_dropout
        arguments = query, key, value, document_starts, dropout, seeds
        if self.recompute:
            attended = checkpoint(
                kernels.attention, *arguments, use_reentrant=False, preserve_rng_state=False
            )
        else:
            attended = kernels.attention(*arguments)
        return self.out(attended.reshape(samples * query.shape[1], -1), add_to)


class Mlp(nn.Module):
    def __init__(self, build: BuildContext, name: str) -> None:
        super().__init__()
        config, parallel = build.config, build.parallel
        self.activation, self.kernels = config.activation, build.kernels
        parts = ("gate", "up") if config.activation == "swiglu" else ("up",)
        segments = [Segment(part, config.ffn_hidden_size) for part in parts]
        width, bias = config.hidden_size, config.linear_bias
        self.up = ColumnParallelLinear(
            parallel, f"{name}.up", width, segments, bias=bias, std=config.init_std
        )
        self.down = RowParallelLinear(
            parallel, f"{name}.down", segments[-1], width, bias=bias, std=_residual_std(config)
        )

    def forward(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if self.activation == "swiglu":
            return self.down(self.kernels.swiglu(self.up(x)), add_to)
        x, tanh = self.up(x, add_bias=False), self.activation == "gelu_tanh"
        return self.down(self.kernels.bias_gelu(x, self.up.bias_operand(), tanh), add_to)


class Block(Layer):
    is_block = True

    def __init__(self, build: BuildContext, number: int, recompute_attention: bool) -> None:
        super().__init__()
        name = f"layers.{number}"
        self.number, self.kernels = number, build.kernels
        self.dropout = build.config.hidden_dropout
        self.alone = build.parallel.group.size == 1
        self.attention_norm = Norm(build, f"{name}.attention_norm")
        self.attention = Attention(build, f"{name}.attention", recompute_attention)
        self.mlp_norm = Norm(build, f"{name}.mlp_norm")
        self.mlp = Mlp(build, f"{name}.mlp")
        owners = (m for m in self.modules() if m is not self)
        self.units = {name: [p for m in owners for p in getattr(m, "sharded_params", ())]}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        batch, seeds = context.batch, context.seeds.get(self.number, Seeds())
        return self.transform(x, len(batch.tokens), context.rotary, batch.document_starts, seeds)

    def transform(
        self,
        x: Tensor,
        samples: int,
        rotary: tuple[Tensor, Tensor] | None,
        document_starts: Tensor | None,
        seeds: Seeds,
    ) -> Tensor:
        """x += attention(norm(x)), then x += mlp(norm(x)), in the fewest passes over memory.

        Nothing here depends on the block's number, so all blocks share one compiled graph.
        """
        about = samples, rotary, document_starts, seeds.heads
        out_bias, down_bias = self.attention.out.bias_operand(), self.mlp.down.bias_operand()
        if seeds.mlp_rows is not None:
            add = self.kernels.bias_dropout_add
            normed, x = self.attention_norm.branch(x)
            x = add(self.attention(normed, *about), out_bias, x, self.dropout, seeds.attention_rows)
            normed, x = self.mlp_norm.branch(x)
            return add(self.mlp(normed), down_bias, x, self.dropout, seeds.mlp_rows)
        # Without dropout, a branch's last bias can join the stream while its norm reads that.
        if self.alone and not torch.compiler.is_compiling():
            # With no sum over ranks in between, the branch's last matmul adds to the stream itself.
            normed, x = self.attention_norm.branch(x, next_bias=out_bias, copy=True)
            x = self.attention(normed, *about, add_to=x)
            normed, x = self.mlp_norm.branch(x, next_bias=down_bias, copy=True)
            return self.mlp(normed, add_to=x)
        normed, x = self.attention_norm.branch(x, next_bias=out_bias)
        normed, x = self.mlp_norm.branch(self.attention(normed, *about), x, next_bias=down_bias)
        return x + self.mlp(normed)
