"""The transformer block, for both styles and every layout."""

import math

from einops import rearrange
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
        size, ranks = config.head_size, parallel.group.size
        counts = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
        segments = [Segment(part, count * size, size) for part, count in counts.items()]
        self.local_heads = [max(1, count // ranks) for count in counts.values()]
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
    ) -> Tensor:
        heads = rearrange(self.qkv(x), "(b s) (h d) -> b s h d", b=samples, d=self.config.head_size)
        query, key, value = heads.split(self.local_heads, dim=2)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        if rotary is not None:
            query = self.kernels.rope(query, *rotary, self.config.rotary_interleaved)
            key = self.kernels.rope(key, *rotary, self.config.rotary_interleaved)
        dropout = 0.0 if seeds is None else self.config.attention_dropout
        arguments = query, key, value, document_starts, dropout, seeds
        if self.recompute:
            attended = checkpoint(
                self.kernels.attention, *arguments, use_reentrant=False, preserve_rng_state=False
            )
        else:
            attended = self.kernels.attention(*arguments)
        return self.out(rearrange(attended, "b s h d -> (b s) (h d)"))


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

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            return self.down(self.kernels.swiglu(self.up(x)))
        x = self.up(x, add_bias=False)
        return self.down(self.kernels.bias_gelu(x, self.up.bias, self.activation == "gelu_tanh"))


class Block(Layer):
    is_block = True

    def __init__(self, build: BuildContext, number: int, recompute_attention: bool) -> None:
        super().__init__()
        name = f"layers.{number}"
        self.number, self.kernels = number, build.kernels
        self.dropout = build.config.hidden_dropout
        self.attention_norm = Norm(build, f"{name}.attention_norm")
        self.attention = Attention(build, f"{name}.attention", recompute_attention)
        self.mlp_norm = Norm(build, f"{name}.mlp_norm")
        self.mlp = Mlp(build, f"{name}.mlp")
        self.units = {
            name: [sharded for m in self.modules() for sharded in getattr(m, "sharded_params", ())]
        }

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
        """Nothing here depends on the block's number, so all blocks share one compiled graph."""
        dropout = 0.0 if seeds.mlp_rows is None else self.dropout
        add, bias = self.kernels.bias_dropout_add, self.attention.out.bias
        branch = self.attention(
            self.attention_norm(x), samples, rotary, document_starts, seeds.heads
        )
        if bias is None and not dropout:
            normed, x = self.mlp_norm.after_add(branch, x)
        else:
            x = add(branch, bias, x, dropout, seeds.attention_rows)
            normed = self.mlp_norm(x)
        return add(self.mlp(normed), self.mlp.down.bias, x, dropout, seeds.mlp_rows)
