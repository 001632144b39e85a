"""A model, a loss and a dataset of your own, in any layout. docs/custom-models.md explains it.

    python examples/custom_model.py --num-layers 4 --hidden-size 64 --num-attention-heads 4 \
        --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0 \
        --vocab-size 16 --seq-length 16 --micro-batch-size 8 --global-batch-size 32 \
        --train-iters 200 --lr 3e-3 --log-interval 20 --tp 2 --pp 2 --dp 2 --zero-stage 3

Other commands take it as --model examples/custom_model.py:spec and
--dataset examples/custom_model.py:dataset.
"""

import random

import torch
from torch import Tensor, nn

import megazero
from megazero.nn import (
    AuxLoss,
    BuildContext,
    ColumnParallelLinear,
    DotProductAttention,
    ForwardContext,
    RotaryEmbedding,
    RowParallelLinear,
    Segment,
    TransformerBlock,
)


class GatedAttention(nn.Module):
    """Attention whose output passes a sigmoid gate that each token computes for itself."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__()
        config, size = build.config, build.config.head_size
        heads = {"q": config.num_heads, "gate": config.num_heads}
        heads |= {"k": config.num_kv_heads, "v": config.num_kv_heads}
        # One matmul for all four. Each is split between the ranks by whole heads.
        segments = [Segment(name, count * size, multiple_of=size) for name, count in heads.items()]
        self.projection = ColumnParallelLinear(build, config.hidden_size, segments)
        self.own_heads = [width // size for width in self.projection.local_sizes]
        # A plain parameter: every rank holds all of it, and its gradient is summed for us.
        self.temperature = nn.Parameter(torch.ones(size))
        self.rotary = RotaryEmbedding(build)
        self.core = DotProductAttention(build, layer)
        self.out = RowParallelLinear(
            build, config.num_heads * size, config.hidden_size, std=config.residual_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        batch, length = context.batch["tokens"].shape
        heads = self.projection(x).view(batch, length, sum(self.own_heads), -1)
        query, gate, key, value = heads.split(self.own_heads, dim=2)
        query, key = self.rotary(query * self.temperature, context), self.rotary(key, context)
        attended = self.core(query, key, value, context)  # [batch * length, own heads * size]
        return self.out(attended * gate.sigmoid().view_as(attended))


class Block(TransformerBlock):
    """The middle block also has a loss that keeps the residual stream small."""

    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__(build, layer, attention=GatedAttention(build, layer))
        self.penalty = None
        if layer == build.config.num_layers // 2:
            self.penalty = AuxLoss("stream_penalty", build.config.options["penalty_weight"])

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = super().forward(x, context)
        if self.penalty is not None:
            self.penalty(x.float().square().mean(dim=-1), context)  # A value for each token.
        return x


spec = megazero.ModelSpec(
    model_type="gated-attention",
    block=Block,
    options={"penalty_weight": 0.01},  # --model-options penalty_weight=0.1 changes it.
)


class Sorting:
    """Numbers, a separator, and the same numbers sorted. Only the sorted ones have a loss."""

    def __init__(self, about: megazero.DatasetContext, length: int) -> None:
        self.about, self.length = about, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        # Any rank may ask for any item, so an item depends on nothing but its index.
        draw = random.Random(f"{self.about.split} {index}")
        count = draw.randint(max(1, self.about.seq_length // 4), self.about.seq_length // 2)
        separator = self.about.vocab_size - 1
        numbers = [draw.randrange(separator) for _ in range(count)]
        return {
            "tokens": [*numbers, separator, *sorted(numbers)],
            "loss_mask": [0] * count + [1] * count,  # For each token but the first.
        }


def dataset(about: megazero.DatasetContext) -> Sorting | None:
    lengths = {"train": 100_000, "valid": 256}
    return Sorting(about, lengths[about.split]) if about.split in lengths else None


if __name__ == "__main__":
    megazero.pretrain(model=spec, dataset=dataset)
