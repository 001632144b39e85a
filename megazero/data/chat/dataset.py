"""A run's chats: cut into splits, and packed into samples in which no chat sees another."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from megazero.config.data import DataConfig, TokenizerConfig
from megazero.config.environment import user_cache
from megazero.data.cache import IndexCache
from megazero.data.chat.masks import MaskedTokens
from megazero.data.chat.packing import best_fit, shuffled
from megazero.data.chat.template import ChatTemplate, chat_tokenizer
from megazero.data.chat.tokenized import TokenizedChats
from megazero.data.corpus import find_files
from megazero.data.reading import PADDING, Fields, Integers
from megazero.errors import UsageError

_WORTH_CACHING = 2**16  # Sequences. Fewer are packed in a few hundredths of a second.


class Chats:
    """The sequences of several files, numbered end to end."""

    def __init__(self, files: Sequence[TokenizedChats]) -> None:
        self._files = files
        self.name = str(files[0].path) + (f" and {len(files) - 1} more" if files[1:] else "")
        self.fingerprint = " ".join(file.fingerprint for file in files)
        self._firsts = list(accumulate((len(file.lengths) for file in files), initial=0))
        *before, self.count = accumulate((int(file.chats[-1]) + 1 for file in files), initial=0)
        # The last token is only a label, and takes no place in a sample.
        self.inputs = np.concatenate([file.lengths - 1 for file in files])
        self.first_trained = np.concatenate([file.first_trained for file in files])
        self.numbers = np.concatenate([x.chats + n for x, n in zip(files, before, strict=True)])

    def __getitem__(self, sequence: int) -> MaskedTokens:
        number = bisect_right(self._firsts, sequence) - 1
        return self._files[number][sequence - self._firsts[number]]

    def cut(self, split: Sequence[float]) -> list[Integers]:
        """Each split's sequences. Files are often sorted, so the chats are drawn from all over."""
        valid, test = (int(self.count * share / sum(split) + 0.5) for share in split[1:])
        splits = np.zeros(self.count, np.int8)
        held_out = shuffled(self.count)[1:]  # One at least is left to train on.
        splits[held_out[:valid]], splits[held_out[valid : valid + test]] = 1, 2
        return [np.flatnonzero(splits[self.numbers] == number) for number in range(3)]


class PackedChats:
    """Samples of --seq-length tokens. They follow from the chats and that length alone."""

    def __init__(
        self, chats: Chats, sequences: Integers, config: DataConfig, cache: IndexCache
    ) -> None:
        assert config.chats is not None
        self.name, self._chats, self._length = chats.name, chats, config.seq_length
        inputs, numbers = chats.inputs[sequences], chats.numbers[sequences]
        room = np.full(len(inputs), self._length)
        if prepacked := config.chats.prepacked:
            before = np.cumsum(inputs) - inputs
            room -= before - before[np.searchsorted(numbers, numbers)]
        usable = chats.first_trained[sequences] <= room
        self.longest = int((inputs + self._length - room).max(initial=0))
        self.truncated = int((usable & (inputs > room)).sum())
        self.dropped = int((~usable).sum())
        self.sequences, kept = sequences[usable], np.minimum(inputs, room)[usable]
        self.chats, self.tokens = len(np.unique(numbers[usable])), int(kept.sum())
        about = f"{chats.fingerprint} {self._length} {prepacked}".encode()
        self.fingerprint = hashlib.sha256(about + self.sequences.tobytes()).hexdigest()[:32]

        def pack() -> list[Integers]:
            samples = numbers[usable] if prepacked else best_fit(kept, self._length)
            order = np.argsort(samples, kind="stable")
            starts = np.unique(samples[order], return_index=True)[1]
            return [self.sequences[order], np.append(starts, len(order))]

        large = len(kept) >= _WORTH_CACHING
        packed = cache.get(("packed chats", self.fingerprint), pack) if large else pack()
        self._members, self._starts = packed
        self.template = self._blank()
        self.per_token = set(self.template)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, sample: int) -> Fields:
        fields, at = self._blank(), 0
        for _, (ids, trained) in self.contents(sample):
            own = slice(at, at := at + len(ids) - 1)
            fields["tokens"][own], fields["labels"][own] = ids[:-1], ids[1:]
            fields["loss_mask"][own], fields["positions"][own] = trained[1:], range(len(ids) - 1)
        fields["positions"][at:] = range(self._length - at)  # The padding is a document too.
        fields[PADDING][at:] = True
        return fields

    def contents(self, sample: int) -> Iterator[tuple[int, MaskedTokens]]:
        """Each sequence in it, as far as it fits, with its chat's number."""
        room = self._length
        for sequence in self._members[self._starts[sample] : self._starts[sample + 1]].tolist():
            tokens = self._chats[sequence].truncated(room)
            room -= len(tokens.ids) - 1
            yield int(self._chats.numbers[sequence]), tokens

    def first(self) -> MaskedTokens:
        return self._chats[int(self.sequences[0])].truncated(self._length)

    def _blank(self) -> Fields:
        integers = {key: np.zeros(self._length, np.int64) for key in ("tokens", "labels")}
        mask, positions = np.zeros(self._length, np.float32), np.arange(self._length)
        padding = np.zeros(self._length, bool)
        return {**integers, "loss_mask": mask, "positions": positions, PADDING: padding}


@dataclass(frozen=True)
class ChatSources:
    train: PackedChats | None
    valid: list[PackedChats]
    test: list[PackedChats]
    notices: list[str]

    @property
    def fingerprint(self) -> str:
        held_out = [[part.fingerprint for part in split] for split in (self.valid, self.test)]
        return hashlib.sha256(f"{self.training_fingerprint} {held_out}".encode()).hexdigest()[:32]

    @property
    def training_fingerprint(self) -> str:
        return self.train.fingerprint if self.train else "none"


class ChatFiles:
    """All the files that a run names. Opening them tokenises those that are not in the cache."""

    def __init__(self, config: DataConfig, tokenizer: TokenizerConfig, *, trains: bool) -> None:
        names = config.chats
        assert names is not None
        self._notices: list[str] = []
        self._trains, self.tokenizer = trains, chat_tokenizer(tokenizer, names.template)
        if ChatTemplate(self.tokenizer).end_of_turn is None:
            self._notices.append(
                "the chat template ends an answer with no special token of this tokenizer, so "
                "the model will not learn where to stop; end answers with {{ eos_token }}"
            )
        self._cache = IndexCache(Path(config.cache_path or user_cache() / "chats"), self._notices)
        needed = names.train if trains or not (names.valid or names.test) else ()
        paths = [
            find_files(needed, "--data-path" if names.prepacked else "--data"),
            find_files(names.valid, "--valid-data-path"),
            find_files(names.test, "--test-data-path"),
        ]
        train, valid, test = (
            [TokenizedChats(path, self.tokenizer, names, self._cache) for path in split]
            for split in paths
        )
        self._notices += [file.skipped for file in (*train, *valid, *test) if file.skipped]
        firsts: dict[str, TokenizedChats] = {}
        for file in (*train, *valid, *test):
            if (first := firsts.setdefault(file.fingerprint, file)) is not file:
                self._notices.append(
                    f"{file.path} repeats the chats of {first.path}; both are read"
                )
        self.train = Chats(train) if train else None
        self._held_out = [[Chats([file]) for file in split] for split in (valid, test)]

    @property
    def longest(self) -> int:
        """The --seq-length that would truncate no training data, or else nothing."""
        deciding = [self.train] if self.train else [x for own in self._held_out for x in own]
        return max(int(chats.inputs.max()) for chats in deciding)

    def packed(self, config: DataConfig) -> ChatSources:
        def pack(chats: Chats, sequences: Integers) -> list[PackedChats]:
            return [PackedChats(chats, sequences, config, self._cache)] if len(sequences) else []

        train: list[PackedChats] = []
        valid, test = (
            [packed for chats in own for packed in pack(chats, np.arange(len(chats.inputs)))]
            for own in self._held_out
        )
        if self.train:
            parts = self.train.cut(config.split)
            train = pack(self.train, parts[0]) if self._trains else []
            valid, test = valid + pack(self.train, parts[1]), test + pack(self.train, parts[2])
        notices = list(self._notices)
        for split, own in (("training", train), ("validation", valid), ("test", test)):
            notices += filter(None, (_too_long(split, x, config.seq_length) for x in own))
        if train and not train[0]:
            reason = _too_long("training", train[0], config.seq_length)
            raise UsageError(f"there is nothing to train on, as all is {reason}")
        valid, test = (list(filter(None, own)) for own in (valid, test))
        return ChatSources(train[0] if train else None, valid, test, notices)


def _too_long(split: str, packed: PackedChats, length: int) -> str | None:
    if not (count := packed.truncated + packed.dropped):
        return None
    return (
        f"too long for --seq-length {length}: {count:,} {split} examples of {packed.name}, of up "
        f"to {packed.longest:,} tokens; {packed.truncated:,} are truncated, and "
        f"{packed.dropped:,} are left out as their answers start too late"
    )
