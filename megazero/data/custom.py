"""A user's own dataset: its items checked and padded, in an order that survives any resume."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megazero.data.reading import PADDING, Fields
from megazero.data.tokenizers import Tokenizer
from megazero.errors import UsageError
from megazero.pipeline.batch import OWN_KEYS
from megazero.sharding.randomness import digest

Split = Literal["train", "valid", "test"]
_IGNORED_LABEL = -100  # As in PyTorch's cross-entropy.
_GIVEN_KEYS = ("tokens", "labels", "loss_mask", "positions")
_DECIDING_ITEMS = 32


@dataclass(frozen=True)
class DatasetContext:
    """What a user's dataset function is called with, on every rank and once for each split."""

    split: Split
    seq_length: int
    vocab_size: int
    seed: int
    tokenizer: Tokenizer


class CustomDataset:
    """Each item has `tokens`, `labels` and `loss_mask` of the full length, and the same extras."""

    def __init__(self, items: Sequence[Any], context: DatasetContext) -> None:
        self._items, self._context = items, context
        self.name = f"--dataset ({context.split})"
        self.per_token = self._per_token_keys()
        self.template = self._fields(0)
        self._check_shifted(self.template)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Fields:
        fields = self._fields(index)
        if (ours := _layout(fields)) != (first := _layout(self.template)):
            raise self._error(index, f"has {ours}, and item 0 has {first}")
        return fields

    @property
    def tokens(self) -> int:
        return len(self) * self._context.seq_length

    @property
    def fingerprint(self) -> str:
        """Of its length and its first item: reading more may cost too much."""
        content = b"".join(self.template[key].tobytes() for key in ("tokens", "labels"))
        return hashlib.sha256(b"%d " % len(self) + content).hexdigest()[:32]

    def _per_token_keys(self) -> set[str]:
        """A value of a fixed shape may happen to be as long as one item, so several decide."""

        def as_long(index: int) -> set[str]:
            fields = self._unpadded(index)
            return {key for key in fields if fields[key].shape[:1] == fields["tokens"].shape}

        keys = as_long(0)
        for index in range(1, min(len(self), _DECIDING_ITEMS)):
            if keys.issubset(_GIVEN_KEYS):
                break
            keys &= as_long(index) | set(_GIVEN_KEYS)
        return keys

    def _check_shifted(self, fields: Fields) -> None:
        counted = fields["loss_mask"] > 0
        tokens, labels = fields["tokens"][counted], fields["labels"][counted]
        if len(np.unique(tokens)) > 3 and np.array_equal(tokens, labels):
            raise self._error(
                0,
                "has labels that equal its tokens, as transformers wants them; here labels[i] is "
                "what follows tokens[i], so give tokens[:-1] and labels[1:]",
            )

    def _fields(self, index: int) -> Fields:
        fields, length = self._unpadded(index), self._context.seq_length
        count = len(fields["tokens"])
        for key in self.per_token & fields.keys():
            if (shape := fields[key].shape)[:1] != (count,):
                raise self._error(index, f"predicts {count} tokens, and its {key} are {shape}")
            fields[key] = _padded(fields[key], length)
        return fields | {PADDING: np.arange(length) >= count}

    def _unpadded(self, index: int) -> Fields:
        item, length = self._items[index], self._context.seq_length
        given = item if isinstance(item, Mapping) else {"tokens": item}
        fields = {str(key): self._array(index, key, value) for key, value in given.items()}
        if "tokens" not in fields:
            raise self._error(index, f'has no "tokens", only {", ".join(fields) or "nothing"}')
        if taken := fields.keys() & set(OWN_KEYS).difference(_GIVEN_KEYS):
            raise self._error(index, f"has the key {min(taken)}, which is megazero's; rename it")
        for key in fields.keys() & {"tokens", "labels", "positions"}:
            if fields[key].ndim != 1 or fields[key].dtype.kind not in "iu":
                raise self._error(index, f"has {key} that are not a flat list of integers")
        if "labels" not in fields:
            fields["tokens"], fields["labels"] = fields["tokens"][:-1], fields["tokens"][1:]
        count = len(fields["tokens"])
        if count > length:
            raise self._error(index, f"predicts {count} tokens, more than --seq-length {length}")
        for key in fields.keys() & _GIVEN_KEYS:
            if fields[key].shape != (count,):
                shape = fields[key].shape
                raise self._error(index, f"predicts {count} tokens, and its {key} are {shape}")
        counted = fields["labels"] != _IGNORED_LABEL
        fields["labels"] = np.where(counted, fields["labels"], 0)
        fields["loss_mask"] = (counted * fields.get("loss_mask", 1)).astype(np.float32)
        self._check_ranges(index, fields)
        return fields

    def _array(self, index: int, key: object, value: object) -> NDArray[Any]:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise self._error(index, f"has something other than numbers as its {key}")
        # As torch.tensor takes Python's numbers.
        return array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))

    def _check_ranges(self, index: int, fields: Fields) -> None:
        """On a GPU, an index out of range would end the job without a word of where."""
        if not np.all(np.isfinite(fields["loss_mask"]) & (fields["loss_mask"] >= 0)):
            raise self._error(index, "has a loss_mask that is negative or not finite")
        vocabulary = self._context.vocab_size
        limits = {"tokens": vocabulary, "labels": vocabulary, "positions": self._context.seq_length}
        for key in fields.keys() & limits.keys():
            if (outside := fields[key][(fields[key] < 0) | (fields[key] >= limits[key])]).size:
                allowed = f"0 to {limits[key] - 1}"
                raise self._error(index, f"has {outside[0]} among its {key}, outside {allowed}")

    def _error(self, index: int, problem: str) -> UsageError:
        return UsageError(f"item {index} of {self.name} {problem}")


def _padded(values: NDArray[Any], length: int) -> NDArray[Any]:
    return np.pad(values, [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1))


def _layout(fields: Fields) -> str:
    return ", ".join(
        f"{key} {fields[key].dtype}{list(fields[key].shape)}"
        for key in sorted(fields.keys() - {PADDING})
    )


class ReadySamples(Protocol):
    """A dataset whose items are samples as they stand: a user's own, or packed chats."""

    name: str
    template: Fields  # The keys, shapes and types of every item.
    per_token: set[str]  # The keys that have a value for each token.

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Fields: ...


class CustomSamples:
    """`length` samples: epoch after epoch of the dataset, each shuffled anew if there is a seed."""

    def __init__(self, dataset: ReadySamples, length: int, seed: int | None = None) -> None:
        self.dataset, self._length, self._seed = dataset, length, seed
        self._order = lru_cache(maxsize=2)(self._shuffled)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Fields:
        return self.dataset[self.locate(number)]

    def locate(self, number: int) -> int:
        epoch, place = divmod(number, len(self.dataset))
        return place if self._seed is None else int(self._order(epoch)[place])

    def _shuffled(self, epoch: int) -> NDArray[np.int64]:
        # The legacy generator, because its stream is frozen for good.
        random = np.random.RandomState(digest(self._seed or 0, "epoch", epoch) % 2**32)
        return random.permutation(len(self.dataset))


class CustomSources(NamedTuple):
    train: CustomDataset | None
    valid: CustomDataset | None
    test: CustomDataset | None

    @property
    def fingerprint(self) -> str:
        return "-".join(split.fingerprint[:10] if split else "none" for split in self)

    @property
    def training_fingerprint(self) -> str:
        return self.train.fingerprint if self.train else "none"


def open_custom(
    make: Callable[[DatasetContext], Any], context: DatasetContext
) -> CustomDataset | None:
    items = make(context)
    if items is not None and not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise UsageError(
            f"--dataset gave a {type(items).__name__} for {context.split}; it must give None, or "
            "something with a length and items by index, so that any rank can read any sample"
        )
    return CustomDataset(items, context) if items is not None and len(items) else None
