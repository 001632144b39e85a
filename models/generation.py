"""A whole decoder on one device, which continues a sequence a token at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megazero.config.model import ModelConfig
from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels.attention import attention
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.selection.backends import torch_kernels
from megazero.log import logger
from megazero.models.assembly import EMBEDDING
from megazero.models.context import BuildContext
from megazero.models.decoder import Decoder
from megazero.models.lm_head import LMHead
from megazero.models.spec import DECODER, ModelSpec
from megazero.pipeline.batch import MicroBatch
from megazero.tensor_parallel.context import TensorParallel


class KeyValueCache:
    """Stands in for one block's attention kernel, and remembers the keys and values it is given."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._length = capacity, 0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """A whole prompt, or the one token that follows what has been seen."""
        batch, count, heads, size = key.shape
        start, self._length = self._length, self._length + count
        if start == 0:
            self._seen = key.new_empty((2, batch, heads, self._capacity, size))
        self._seen[:, :, :, start : self._length] = torch.stack([key, value]).transpose(2, 3)
        if start == 0:
            return attention(query, key, value, options)
        first = max(0, self._length - (options.window or self._length))
        keys, values = self._seen[:, :, :, first : self._length]
        # A key/value head's queries go as the rows of one matmul.
        scores = query.reshape(batch, heads, -1, size).float() @ keys.float().mT
        scores *= options.scale or size**-0.5
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        return (scores.softmax(-1).to(values.dtype) @ values).view(query.shape)


class Generator:
    """Building it allocates no weights: bind each of its `sharded_params` to a whole tensor."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        device: torch.device,
        spec: ModelSpec = DECODER,
    ) -> None:
        self.config, self._device = config, device
        parallel = TensorParallel(Group.alone(), False, dtype, device)
        numbers = range(EMBEDDING, config.num_layers + 1)
        build = BuildContext(config, parallel, torch_kernels())
        self._decoder = Decoder(spec, build, {0: numbers}, seq_length=1)
        self._layers = layers = self._decoder.stages[0]
        self.sharded_params = {s.spec.name: s for layer in layers for s in layer.sharded_params}
        self.specs = {name: sharded.spec for name, sharded in self.sharded_params.items()}
        head = type(layers[-1].module)
        if (
            issubclass(head, LMHead)
            and head.logits is LMHead.logits
            and head.forward is not LMHead.forward
        ):
            logger.warning(
                f"generating uses LMHead.logits and not {head.__name__}.forward; if that changes "
                "the logits, override logits(x) too"
            )
        self.buffers = {name: x for layer in layers for name, x in layer.buffers().items()}
        # A user's layer may mix tokens in ways of its own, so it is given all of them each time.
        self._caches_keys = spec.embedding is None and spec.block is None

    def start(self, capacity: int) -> None:
        """Forget the last sequence, and make room for one of this many tokens."""
        self._ids: list[int] = []
        self._caches = {layer: KeyValueCache(capacity) for layer in self._layers}
        self._decoder.set_length(capacity)

    @torch.no_grad()
    def feed(self, ids: Sequence[int]) -> Tensor:
        """The logits of the next token. The first call gives the prompt, later ones a token."""
        assert not self._ids or len(ids) == 1
        first = len(self._ids) if self._caches_keys else 0
        self._ids += ids
        tokens = torch.tensor([self._ids[first:]], device=self._device)
        positions = torch.arange(first, len(self._ids), device=self._device)[None]
        # Labels, their mask and the seeds belong to training.
        zeros = torch.zeros_like(tokens)
        batch = MicroBatch(tokens, zeros, zeros.float(), positions, zeros[:, 0].int())
        contexts, x = self._decoder.contexts(batch, 0, training=False), None
        *layers, head = self._layers
        for layer in layers:
            contexts[layer].other_attention = self._caches[layer] if self._caches_keys else None
            x = layer.forward(x, contexts[layer])
        if not callable(logits := getattr(head.module, "logits", None)):
            raise UsageError("generating needs a head with a method logits(x), as LMHead has")
        assert x is not None
        return logits(x[-1:])[0].float()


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
