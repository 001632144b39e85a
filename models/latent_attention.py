"""Multi-head latent attention (DeepSeek-AI, 2024), split over the tensor-parallel ranks by heads.

Queries, keys and values are made from narrow latents. Only some of a query's and a key's channels
are rotated, and all heads share those of the key.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megazero.config.rope import yarn_magnitude
from megazero.errors import UsageError
from megazero.models.attention import DotProductAttention, RotaryEmbedding
from megazero.models.context import BuildContext, ForwardContext
from megazero.models.norm import Norm
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from megazero.tensor_parallel.regions import copy_to_tensor_parallel_region


class LatentAttention(nn.Module):
    """[this rank's tokens, hidden] -> the same, by the flags of --multi-latent-attention."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__()
        config, self._build = build.config, build
        if not (config.kv_lora_rank and config.v_head_dim):
            raise UsageError("a LatentAttention needs --multi-latent-attention")
        hidden, heads, size = config.hidden_size, config.num_heads, config.head_size
        self._latent, self._values = config.kv_lora_rank, config.v_head_dim
        self._rotated, self._plain = config.rotary_size, size - config.rotary_size

        def norm(width: int) -> nn.Module:
            epsilon = config.attention_latent_norm_epsilon
            return Norm(build, width, epsilon=epsilon) if config.qk_norm else nn.Identity()

        def to_heads(width: int, each: int) -> ColumnParallelLinear:
            return ColumnParallelLinear(build, width, [Segment("", heads * each, each)])

        self.q = None if config.q_lora_rank else to_heads(hidden, size)
        if width := config.q_lora_rank:
            self.q_down, self.q_norm = ReplicatedLinear(build, hidden, width), norm(width)
            self.q_up = to_heads(width, size)
        self.kv_down = ReplicatedLinear(build, hidden, self._latent + self._rotated)
        self.kv_norm = norm(self._latent)
        self.kv_up = to_heads(self._latent, self._plain + self._values)
        self.rotary = RotaryEmbedding(build)
        scaling = config.rope_scaling
        growth = yarn_magnitude(scaling.factor, scaling.mscale_all_dim) if scaling else 1.0
        self.core = DotProductAttention(build, layer, scale=growth**2 * size**-0.5)
        self.out = RowParallelLinear(
            build,
            heads * self._values,
            hidden,
            bias=config.linear_bias,
            std=config.residual_init_std,
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        plain, rotated, values = self._plain, self._rotated, self._values
        tokens, seeds = context.batch.tokens.shape, context.seeds.adapters
        if self.q is None:
            queries = self.q_up(self.q_norm(self.q_down(x)), seeds=seeds)
        else:
            queries = self.q(x, seeds=seeds)
        query, query_rotary = queries.view(*tokens, -1, plain + rotated).split([plain, rotated], 3)
        latent, key_rotary = self.kv_down(x).split([self._latent, rotated], 1)
        joined = self.kv_up(self.kv_norm(latent.contiguous()), seeds=seeds)
        key, value = joined.view(*tokens, -1, plain + values).split([plain, values], 3)
        key_rotary = copy_to_tensor_parallel_region(self._build, key_rotary.contiguous())
        key_rotary = self.rotary(key_rotary.view(*tokens, 1, rotated), context)
        query = torch.cat([query, self.rotary(query_rotary, context)], 3)
        key = torch.cat([key, key_rotary.expand(-1, -1, key.shape[2], -1)], 3)
        # The kernels take one size for all three. Channels of zeros change no score and no sum.
        size = max(plain + rotated, values)
        query, key, value = (_padded(each, size) for each in (query, key, value))
        del queries, query_rotary, joined
        attended = self.core(query, key, value, context).unflatten(1, (-1, size))
        return self.out(attended[..., :values].flatten(1), seeds=seeds)


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))
