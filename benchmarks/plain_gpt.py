"""The workload's model in plain PyTorch, as a user of the peers would write it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import SEED, Workload
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.initialization import initialize
from megazero.sharding.spec import Normal, ParamSpec


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All are [batch, seq, heads, size]."""
    by_head = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, self.head_size = workload.hidden, workload.hidden // workload.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attend = causal_attention

    def forward(self, x: Tensor) -> Tensor:
        # Each head's q, k and v lie together, so that DTensor's even split keeps heads whole.
        heads = self.qkv(self.attention_norm(x)).view(*x.shape[:2], -1, 3, self.head_size)
        x = x + self.out(self.attend(*heads.unbind(3)).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Embedding(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.words = nn.Embedding(workload.vocab, workload.hidden)
        self.positions = nn.Embedding(workload.seq, workload.hidden)
        self.first = 0  # The position of a rank's first token.

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(self.first, self.first + tokens.shape[1], device=tokens.device)
        return self.words(tokens) + self.positions(places)


class PlainGpt(nn.Sequential):
    """Starts from the very weights that megazero draws from the same seed."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.embedding = Embedding(workload)
        self.blocks = nn.Sequential(*(Block(workload) for _ in range(workload.layers)))
        self.norm = nn.LayerNorm(workload.hidden)
        self.output = nn.Linear(workload.hidden, workload.vocab, bias=False)
        self.output.weight = self.embedding.words.weight
        _draw(self.embedding.words, "embedding", 0.02)
        _draw(self.embedding.positions, "positions", 0.02)
        residual_std = 0.02 / math.sqrt(2 * workload.layers)
        for number, block in enumerate(self.blocks):
            _draw(block.qkv, f"layers.{number}.attention.qkv", 0.02)
            _draw(block.out, f"layers.{number}.attention.out", residual_std)
            _draw(block.up, f"layers.{number}.mlp.up", 0.02)
            _draw(block.down, f"layers.{number}.mlp.down", residual_std)
            qkv = block.qkv.weight.data
            qkv.copy_(qkv.view(3, workload.heads, -1).transpose(0, 1).reshape(qkv.shape))


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _draw(module: nn.Module, name: str, std: float) -> None:
    weight = module.weight.data
    spec = ParamSpec(f"{name}.weight", tuple(weight.shape), Normal(std))
    initialize(LocalChunk(spec, Box.whole(spec.shape), weight, True), SEED)
    if getattr(module, "bias", None) is not None:
        module.bias.data.zero_()
