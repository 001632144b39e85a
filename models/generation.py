"""A whole decoder on one device, which continues a sequence a token at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megazero.config.model import ModelConfig
from megazero.distributed.group import Group
from megazero.kernels.selection.backends import torch_kernels
from megazero.models.block import Block
from megazero.models.context import BuildContext, Context
from megazero.models.embedding import Embedding, vocabulary_table
from megazero.models.lm_head import LMHead
from megazero.models.rotary import rotary_table
from megazero.pipeline.batch import MicroBatch
from megazero.tensor_parallel.context import TensorParallel


class KeyValueCache:
    """Stands in for one block's attention kernel, and remembers the keys and values it is given."""

    def __init__(self) -> None:
        self.clear(0)

    def clear(self, capacity: int) -> None:
        self._capacity, self._length = capacity, 0

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        document_starts: Tensor | None,
        dropout: float,
        seeds: Tensor | None,
    ) -> Tensor:
        """A whole prompt, or the one token that follows what has been seen."""
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        batch, heads, count, size = key.shape
        start, self._length = self._length, self._length + count
        if start == 0:
            self._seen = key.new_empty((2, batch, heads, self._capacity, size))
        keys, values = self._seen[:, :, :, : self._length]
        keys[:, :, start:], values[:, :, start:] = key, value
        return F.scaled_dot_product_attention(
            query, keys, values, is_causal=start == 0, enable_gqa=query.shape[1] != heads
        ).transpose(1, 2)


class Generator:
    """Building it allocates no weights: bind each of its `sharded_params` to a whole tensor."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self._device = config, device
        parallel = TensorParallel(Group.alone(), False, dtype, device)
        build = BuildContext(config, parallel, torch_kernels())
        words = vocabulary_table(build, "embedding", 1)
        table = words if config.tied_embeddings else vocabulary_table(build, "output", 1)
        self._embedding, self._output = Embedding(build, words), LMHead(build, table)
        self._caches = [KeyValueCache() for _ in range(config.num_layers)]
        self._blocks = [
            Block(replace(build, kernels=replace(build.kernels, attention=cache)), n, False)
            for n, cache in enumerate(self._caches)
        ]
        self.sharded_params = {
            sharded.spec.name: sharded
            for layer in (self._embedding, *self._blocks, self._output)
            for sharded_params in layer.units.values()
            for sharded in sharded_params
        }

    def start(self, capacity: int) -> None:
        """Forget the last sequence, and make room for one of this many tokens."""
        self._length, self._rotary = 0, None
        for cache in self._caches:
            cache.clear(capacity)
        if self.config.positions == "rope":
            self._rotary = torch.stack(rotary_table(self.config, capacity)).to(self._device)

    @torch.no_grad()
    def feed(self, ids: Sequence[int]) -> Tensor:
        """The logits of the next token. The first call gives the prompt, later ones a token."""
        assert self._length == 0 or len(ids) == 1
        tokens = torch.tensor([ids], device=self._device)
        positions = self._length + torch.arange(len(ids), device=self._device)[None]
        self._length += len(ids)
        rotary = None
        if self._rotary is not None:
            rotary = self._rotary[0, positions], self._rotary[1, positions]
        unread = tokens[:, :0]  # Labels, their mask and the seeds belong to training.
        context = Context(MicroBatch(tokens, unread, unread, positions, unread), rotary, {})
        x = self._embedding(None, context)
        for block in self._blocks:
            x = block(x, context)
        return F.linear(self._output.norm(x[-1:]), self._output.table.param)[0].float()


def sample(
    model: Generator,
    prompt: Sequence[int],
    count: int,
    *,
    vocab_size: int,
    temperature: float,
    top_k: int,
    random: torch.Generator,
) -> Iterator[int]:
    """`count` tokens below `vocab_size`. When the model's window is full, its older half goes."""
    tokens, window, room = list(prompt), model.config.max_positions, 0
    for remaining in range(count, 0, -1):
        fed = tokens[-1:]
        if room == 0:
            fed = tokens[-window:] if remaining == count else tokens[-max(1, window // 2) :]
            room = min(window, len(fed) + remaining - 1)
            model.start(room)
        logits = model.feed(fed)[:vocab_size].cpu()
        room -= len(fed)
        tokens.append(_choose(logits, temperature, top_k, random))
        yield tokens[-1]


def _choose(logits: Tensor, temperature: float, top_k: int, random: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    best, ids = logits.double().topk(min(top_k or len(logits), len(logits)))
    chances = ((best - best[0]) / temperature).softmax(0)
    return int(ids[torch.multinomial(chances, 1, generator=random)])
