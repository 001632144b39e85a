"""Which training samples a run reads, and how that goes on when its settings change.

Each dataset is a stream: a chain of Megatron's shuffled orders, each of whole epochs. A mix draws
from the streams by Megatron's blending rule. A new run has one mix and one order in each stream,
which is exactly Megatron's order. A longer run appends orders, and other weights or datasets start
a new mix. Either way each stream goes on from its own position, so that no sample is read twice or
left out.

Checkpoints store these dataclasses, so their fields and their meanings are frozen.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megazero.data.blend import BlendOrder, normalized, shares, with_surplus
from megazero.data.indexer import Indexer
from megazero.data.samples import Documents, Order
from megazero.data.sources import Source
from megazero.errors import UsageError
from megazero.sharding.randomness import digest


@dataclass(frozen=True)
class Stream:
    """A dataset's training samples, and where it stood when its mix began."""

    key: str  # Its contents and its part. The path may change.
    name: str
    part: tuple[int, int]  # Of its documents.
    tokens: int  # In that part.
    seq_length: int
    weight: float = 0.0
    orders: tuple[Order, ...] = ()
    position: int = 0  # Samples drawn from the chain of orders.
    earlier_tokens: int = 0  # Those read at other sequence lengths, before this chain.

    @cached_property
    def lengths(self) -> list[int]:
        return [order.length(self.tokens, self.seq_length) for order in self.orders]

    def is_of(self, documents: Documents) -> bool:
        return documents.fingerprint.startswith(self.key.partition(":")[0])

    def locate(self, position: int) -> tuple[int, int]:
        """The order that has this position, and the place in it. Past the end: the next order."""
        for number, length in enumerate(self.lengths):
            if position < length:
                return number, position
            position -= length
        return len(self.orders), position

    def tokens_read(self, drawn: int) -> int:
        """Over the whole run, once its mix has taken `drawn` samples from it."""
        return self.earlier_tokens + (self.position + drawn) * self.seq_length


@dataclass(frozen=True)
class Mix:
    first: int  # The run's consumed samples when it begins.
    seed: int
    by_length: bool  # No weights were given: they are the samples left, and nothing repeats.
    streams: tuple[Stream, ...]
    resting: tuple[Stream, ...] = ()  # Dropped from the blend. One that returns resumes.

    @classmethod
    def from_json(cls, fields: Any) -> "Mix":
        def order(own: Any) -> Order:
            return Order(**own | {"reshuffles": tuple(map(tuple, own["reshuffles"]))})

        def stream(own: Any) -> Stream:
            orders = tuple(map(order, own["orders"]))
            return Stream(**own | {"part": tuple(own["part"]), "orders": orders})

        streams = {name: tuple(map(stream, fields[name])) for name in ("streams", "resting")}
        return cls(**fields | streams)

    @property
    def drawing(self) -> list[Stream]:
        """Without weights, a dataset may have nothing left."""
        return [stream for stream in self.streams if stream.weight]

    def blend(self, stop: int, indexer: Indexer) -> BlendOrder:
        """Over `drawing`, from the mix's first sample up to the run's sample `stop`."""
        return indexer.blend([stream.weight for stream in self.drawing], stop - self.first)

    def drawn(self, stop: int, indexer: Indexer) -> Counter[str]:
        """By key: the samples that it has drawn when the run has consumed `stop`."""
        if stop <= self.first:
            return Counter()
        counts = self.blend(stop, indexer).counts(stop - self.first)
        return Counter({s.key: count for s, count in zip(self.drawing, counts, strict=True)})


def by_key(sources: Sequence[Source]) -> dict[str, Source]:
    """A dataset that is listed twice is two streams, as in Megatron."""
    keyed, seen = {}, Counter[str]()
    for source in sources:
        key = f"{source.documents.fingerprint[:32]}:{source.part.start}:{source.part.stop}"
        keyed[f"{key}:{seen[key]}"] = source
        seen[key] += 1
    return keyed


def plan_mix(
    previous: Mix | None, sources: Sequence[Source], samples: range, seed: int, indexer: Indexer
) -> Mix:
    """The mix for the run's `samples`. If nothing has changed, it is `previous`."""
    seq_length = indexer.config.seq_length
    _refuse_shortage(sources, seq_length)
    if previous and _is_unchanged(previous, sources, seed, seq_length):
        named = zip(previous.streams, sources, strict=True)
        streams = tuple(replace(stream, name=source.documents.name) for stream, source in named)
        mix = replace(previous, streams=streams)
    else:
        mix = _new_mix(previous, sources, samples, seed, indexer)
    left = int(sum(stream.weight for stream in mix.streams)) - (samples.start - mix.first)
    if mix.by_length and left < len(samples):
        raise UsageError(
            f"the run needs {len(samples)} training samples and its datasets have {left} left: a "
            "blend without weights is read only once; put a weight before each data path, "
            "or train for less"
        )
    drawn = mix.drawn(samples.stop, indexer)
    return replace(mix, streams=tuple(_lengthened(s, drawn[s.key], mix) for s in mix.streams))


def _refuse_shortage(sources: Sequence[Source], seq_length: int) -> None:
    if not sources:
        raise UsageError(
            "there is no training data; give --train-data-path, or --data-path and a --split "
            "whose first number is above 0"
        )
    for source in sources:
        if shortage := source.shortage("training", seq_length + 1):
            raise UsageError(f"{shortage}; add data, or change --seq-length or --split")


def _weights(sources: Sequence[Source]) -> list[float] | None:
    """None for a blend by length."""
    if len(sources) > 1 and sources[0].weight is None:
        return None
    return normalized([source.weight or 1.0 for source in sources]).tolist()


def _is_unchanged(mix: Mix, sources: Sequence[Source], seed: int, seq_length: int) -> bool:
    weights = None if mix.by_length else [stream.weight for stream in mix.streams]
    keys = [stream.key for stream in mix.streams]
    before = keys, weights, mix.seed, mix.streams[0].seq_length
    return before == (list(by_key(sources)), _weights(sources), seed, seq_length)


def _new_mix(
    previous: Mix | None, sources: Sequence[Source], samples: range, seed: int, indexer: Indexer
) -> Mix:
    seq_length, weights = indexer.config.seq_length, _weights(sources)
    known = _advanced(previous, samples.start, seed, indexer) if previous else {}
    streams: list[Stream] = []
    for (key, source), wanted in zip(
        by_key(sources).items(), _first_sizes(sources, len(samples)), strict=True
    ):
        name, part = source.documents.name, (source.part.start, source.part.stop)
        stream = known.pop(key, None) or Stream(key, name, part, source.tokens, seq_length)
        if stream.seq_length != seq_length:
            # The samples that are left cannot be cut anew: they lie scattered among those read.
            stream = Stream(
                key, name, part, source.tokens, seq_length, earlier_tokens=stream.tokens_read(0)
            )
        if not stream.orders:
            own_seed = digest(seed, samples.start, 0) if samples.start else seed
            stream = replace(stream, orders=(Order(own_seed, wanted),))
        weight = weights[len(streams)] if weights else max(0, sum(stream.lengths) - stream.position)
        streams.append(replace(stream, name=name, weight=weight))
    return Mix(samples.start, seed, weights is None, tuple(streams), tuple(known.values()))


def _first_sizes(sources: Sequence[Source], size: int) -> Sequence[int | None]:
    """What Megatron asks of each dataset. Its epochs, and so its order, follow from that."""
    if sources[0].weight is not None:
        return [with_surplus(share) for share in shares([s.weight or 0 for s in sources], size)]
    return [size] if len(sources) == 1 else [None] * len(sources)


def _advanced(mix: Mix, consumed: int, seed: int, indexer: Indexer) -> dict[str, Stream]:
    """By key: each stream as `mix` has left it, without the orders that it never began."""
    drawn, streams = mix.drawn(consumed, indexer), {}
    for stream in (*mix.streams, *mix.resting):
        position = stream.position + drawn[stream.key]
        number, place = stream.locate(position)
        orders = list(stream.orders[: number + 1])
        if seed != mix.seed and number < len(orders):
            reshuffles = (*orders[number].reshuffles, (place, seed))
            orders[number] = replace(orders[number], reshuffles=reshuffles)
        streams[stream.key] = replace(stream, weight=0.0, orders=tuple(orders), position=position)
    return streams


def _lengthened(stream: Stream, drawn: int, mix: Mix) -> Stream:
    """With one more order, if those that it has would run out."""
    lacking = stream.position + drawn - sum(stream.lengths)
    if lacking <= 0:
        return stream
    order = Order(digest(mix.seed, mix.first, len(stream.orders)), lacking)
    return replace(stream, orders=(*stream.orders, order))
