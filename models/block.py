"""The pre-norm transformer block: x += attention(norm(x)), then x += mlp(norm(x))."""

import torch
from torch import Tensor, nn

from megazero.models.attention import SelfAttention
from megazero.models.context import BuildContext, ForwardContext
from megazero.models.experts import MixtureOfExperts
from megazero.models.latent_attention import LatentAttention
from megazero.models.mlp import MLP
from megazero.models.norm import Norm


class TransformerBlock(nn.Module):
    """`attention` and `mlp` may be any modules that are called as `module(x, context)`."""

    FUSED_PARTS = ("attention_norm", "attention", "mlp_norm", "mlp")
    fuses = False  # Set once the layer is made, if those parts are the stock ones.

    def __init__(
        self,
        build: BuildContext,
        layer: int,
        *,
        attention: nn.Module | None = None,
        mlp: nn.Module | None = None,
    ) -> None:
        super().__init__()
        post_norms = build.config.post_norms
        self.kernels, self.dropout = build.kernels, build.config.hidden_dropout
        self.adds_in_matmul = build.tp_size == 1
        self.attention_norm = Norm(build)
        usual = LatentAttention if build.config.latent_attention else SelfAttention
        self.attention = usual(build, layer) if attention is None else attention
        self.post_attention_norm = Norm(build) if post_norms else None
        self.mlp_norm = Norm(build)
        if mlp is None:
            mlp = MixtureOfExperts(build, layer) if build.config.has_experts(layer) else MLP(build)
        self.mlp = mlp
        self.post_mlp_norm = Norm(build) if post_norms else None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        attention, mlp, first, second = self.attention, self.mlp, self.attention_norm, self.mlp_norm
        ours = self.fuses and type(attention) is SelfAttention and type(mlp) is MLP
        if ours and type(first) is type(second) is Norm and self.post_mlp_norm is None:
            return self._fused(x, context, attention, mlp)  # type: ignore[arg-type]
        seeds = context.seeds
        x = self._add(
            x, attention(first(x), context), self.post_attention_norm, seeds.attention_rows
        )
        return self._add(x, mlp(second(x), context), self.post_mlp_norm, seeds.mlp_rows)

    def _add(self, x: Tensor, branch: Tensor, norm: Norm | None, seeds: Tensor | None) -> Tensor:
        branch = branch if norm is None else norm(branch)
        if seeds is None:
            return x + branch
        return self.kernels.bias_dropout_add(branch, None, x, self.dropout, seeds)

    def _fused(
        self, x: Tensor, context: ForwardContext, attention: SelfAttention, mlp: MLP
    ) -> Tensor:
        """The same in the fewest passes over memory: biases and sums join other kernels."""
        first, second, seeds = self.attention_norm, self.mlp_norm, context.seeds
        out_bias, down_bias = attention.out.bias_operand(), mlp.down.bias_operand()
        if seeds.mlp_rows is not None:
            add, dropout = self.kernels.bias_dropout_add, self.dropout
            normed, x = first.with_residual(x)
            branch = attention(normed, context, add_bias=False)
            x = add(branch, out_bias, x, dropout, seeds.attention_rows)
            del branch
            normed, x = second.with_residual(x)
            return add(mlp(normed, context, add_bias=False), down_bias, x, dropout, seeds.mlp_rows)
        # Without dropout, a branch's last bias can join the residual while its norm reads that.
        if not torch.compiler.is_compiling() and self.adds_in_matmul:
            # With no sum over ranks in between, the branch's last matmul adds to the residual.
            normed, x = first.with_residual(x, next_bias=out_bias, copy=True)
            x = attention(normed, context, add_bias=False, add_to=x)
            normed, x = second.with_residual(x, next_bias=down_bias, copy=True)
            return mlp(normed, context, add_bias=False, add_to=x)
        normed, x = first.with_residual(x, next_bias=out_bias)
        normed, x = second.with_residual(
            attention(normed, context, add_bias=False), x, next_bias=down_bias
        )
        return x + mlp(normed, context, add_bias=False)
