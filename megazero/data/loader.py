"""Samples to one rank's micro-batches, and a thread that prepares them ahead of the step."""

import queue
import threading
from collections.abc import Container, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megazero.config.data import DataConfig
from megazero.config.layout import LayoutConfig
from megazero.context_parallel.zigzag import own_chunks
from megazero.data.custom import CustomSamples
from megazero.data.reading import PADDING, Fields
from megazero.data.samples import Samples
from megazero.errors import RunError
from megazero.pipeline.batch import MicroBatch
from megazero.sharding.randomness import digest


def load_step(
    samples: Samples | CustomSamples,
    config: DataConfig,
    *,
    first: int,
    count: int,
    data_rank: int,
    data_size: int,
    micro_batch_size: int,
    seed: int,
    eod: int | None,
    pad: bool = False,
    places: Sequence[int] | None = None,
) -> list[MicroBatch]:
    """This rank's share of samples [first, first + count), dealt a micro-batch at a time.

    Every rank gets equally many micro-batches. Rows with no sample left count for nothing. Only
    with `pad` may `samples` end early, as they do in an evaluation's last batch. With context
    parallelism, `places` are this rank's tokens of each sample.
    """
    if first + count > len(samples) and not pad:
        raise RunError(
            f"the step needs samples up to {first + count}, and the data ends at {len(samples)}"
        )
    stop = min(first + count, len(samples))
    per_token = samples.dataset.per_token if isinstance(samples, CustomSamples) else ()
    batches = []
    for block in range(first, first + count, data_size * micro_batch_size):
        start = block + data_rank * micro_batch_size
        numbers = range(start, start + micro_batch_size)
        whole = _micro_batch(samples, config, numbers, stop, seed, eod)
        batches.append(whole if places is None else own_tokens(whole, places, per_token))
    return batches


def own_places(layout: LayoutConfig, context_rank: int, seq_length: int) -> list[int] | None:
    """None without context parallelism."""
    early, late = own_chunks(context_rank, layout.context, layout.own_length(seq_length))
    return [*early, *late] if layout.context > 1 else None


def own_tokens(
    batch: MicroBatch, places: Sequence[int], per_token: Container[str] = ()
) -> MicroBatch:
    """Labels, positions and documents are those of whole samples, and so of any layout.

    Places past a sample's end are padding: it has no loss, and no real token sees it. `per_token`
    names the extras that have a value for each token.
    """
    own, length = np.array(places, np.int32), batch.tokens.shape[1]
    padded = int(own[0] + own[-1]) + 1  # A rank's two chunks mirror each other.

    def whole(x: Tensor, fill: int = 0) -> NDArray[Any]:
        widths = [(0, 0), (0, padded - length), *[(0, 0)] * (x.dim() - 2)]
        return np.pad(x.numpy(), widths, constant_values=fill)

    def cut(x: Tensor, fill: int = 0) -> Tensor:
        return torch.from_numpy(whole(x, fill).take(own, axis=1))

    starts, mask = batch.document_starts, cut(batch.loss_mask)
    padding = batch.padding
    if padding is None and padded > length:
        padding = torch.from_numpy(np.zeros(batch.tokens.shape, bool))
    return MicroBatch(
        *(cut(batch.tokens), cut(batch.labels), mask, cut(batch.positions), batch.seeds),
        document_starts=None if starts is None else cut(starts, length),
        extras={key: cut(x) if key in per_token else x for key, x in batch.extras.items()},
        scored=None if batch.scored is None else torch.from_numpy(_scored(mask.numpy())),
        padding=None if padding is None else cut(padding, True),
        places=torch.from_numpy(own),
        whole_starts=None if starts is None else torch.from_numpy(whole(starts, length)),
    )


def _micro_batch(
    samples: Samples | CustomSamples,
    config: DataConfig,
    numbers: range,
    stop: int,
    seed: int,
    eod: int | None,
) -> MicroBatch:
    # NumPy throughout: PyTorch's operators would start a thread pool beside the training thread.
    filled = range(numbers.start, min(numbers.stop, stop))
    if isinstance(samples, CustomSamples):
        fields = _custom_rows(samples, filled, len(numbers))
    else:
        fields = _packed_rows(samples, filled, len(numbers), config.seq_length)
    tokens, labels, loss_mask = (fields.pop(key) for key in ("tokens", "labels", "loss_mask"))
    positions = np.tile(np.arange(config.seq_length), (len(numbers), 1))
    if config.eod_mask_loss:
        loss_mask[tokens == eod] = 0
    starts = np.zeros_like(positions)
    chats = config.chats and isinstance(samples, CustomSamples)
    padding = fields.pop(PADDING, np.zeros(tokens.shape, bool))
    padding[len(filled) :] = True
    if chats:  # An end token may stand inside a chat.
        fields["positions"][len(filled) :] = positions[0]
        starts = positions - fields["positions"]
    elif config.reset_position_ids or config.reset_attention_mask:
        starts[:, 1:] = np.maximum.accumulate((tokens[:, :-1] == eod) * positions[:, 1:], axis=1)
    positions = fields.pop(
        "positions", positions - starts if config.reset_position_ids else positions
    )
    return MicroBatch(
        tokens=torch.from_numpy(tokens),
        labels=torch.from_numpy(labels),
        loss_mask=torch.from_numpy(loss_mask),
        positions=torch.from_numpy(positions),
        seeds=torch.tensor([digest(seed, number) for number in numbers], dtype=torch.int32),
        document_starts=(
            torch.from_numpy(starts.astype(np.int32)) if config.reset_attention_mask else None
        ),
        scored=torch.from_numpy(_scored(loss_mask)) if chats else None,
        padding=torch.from_numpy(padding) if padding.any() else None,
        extras={key: torch.from_numpy(values) for key, values in fields.items()},
    )


def _scored(loss_mask: NDArray[np.float32]) -> NDArray[np.intp]:
    """Never empty, as the kernels need a row. One without a loss changes nothing."""
    return np.flatnonzero(loss_mask) if loss_mask.any() else np.zeros(1, np.intp)


def _packed_rows(samples: Samples, numbers: range, rows: int, seq_length: int) -> Fields:
    tokens = np.zeros((rows, seq_length + 1), np.int64)
    loss_mask = np.zeros((rows, seq_length), np.float32)
    for row, number in enumerate(numbers):
        sample = samples[number]
        tokens[row, : len(sample)], loss_mask[row, : len(sample) - 1] = sample, 1
    return {"tokens": tokens[:, :-1].copy(), "labels": tokens[:, 1:].copy(), "loss_mask": loss_mask}


def _custom_rows(samples: CustomSamples, numbers: range, rows: int) -> Fields:
    template = samples.dataset.template
    fields = {key: np.zeros((rows, *like.shape), like.dtype) for key, like in template.items()}
    for row, number in enumerate(numbers):
        for key, values in samples[number].items():
            fields[key][row] = values
    return fields


class Prefetcher:
    """Iterates over `steps` in a thread, up to `depth` ahead, and moves each to the device."""

    def __init__(
        self, steps: Iterable[list[MicroBatch]], device: torch.device, depth: int = 2
    ) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        self._ready: queue.SimpleQueue[list[MicroBatch] | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._closed = False
        self._thread = threading.Thread(
            target=self._produce, args=(steps,), name="megazero-prefetch", daemon=True
        )
        self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[MicroBatch]:
        if self._closed:
            raise StopIteration
        step = self._ready.get()
        if isinstance(step, BaseException):
            self.close()
            raise step
        self._room.release()
        return [batch.to(self._device) for batch in step]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._room.release()
        self._thread.join(timeout=5)  # A read stuck on a file system must not hold up the exit.

    def _produce(self, steps: Iterable[list[MicroBatch]]) -> None:
        try:
            pin = self._device.type == "cuda"
            if pin:  # A new thread starts on GPU 0, and pinning would open a context there.
                torch.cuda.set_device(self._device)
            remaining = iter(steps)
            while self._room.acquire() and not self._closed:
                step = next(remaining)
                self._ready.put([batch.pin_memory() for batch in step] if pin else step)
        except BaseException as error:  # StopIteration too: the consumer raises it in its turn.
            self._ready.put(error)
