"""A file of chats as tokens: made once, on all cores, and kept in the index cache."""

import functools
import hashlib
import tempfile
from array import array
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megazero.config.data import ChatConfig
from megazero.data.cache import IndexCache
from megazero.data.cache_entry import Arrays
from megazero.data.chat.formats import KEYS, conversations, parse_chat
from megazero.data.chat.masks import MaskedTokens, masked_sequences
from megazero.data.chat.template import ChatTemplate
from megazero.data.corpus import Batch, Corpus, read_batches
from megazero.data.corpus_command import reporting
from megazero.data.encoding import available_cores, map_batches
from megazero.data.reading import FileArray, OpenFile
from megazero.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from megazero.errors import RunError, UsageError

_VERSION = 1  # Raise it when the same chats come to give other tokens or masks.
_MOST_WORKERS = 32  # One process reads for all of them.


class TokenizedChats:
    """A chat is one sequence of tokens, or several. The tokens stay on disk."""

    def __init__(
        self, path: Path, tokenizer: HuggingFaceTokenizer, config: ChatConfig, cache: IndexCache
    ) -> None:
        self.path, options = path, (config.prepacked, config.skip_bad_lines)
        key = "chats", _VERSION, _digest(path), tokenizer.fingerprint, options
        self._tokens, *columns, about = cache.get(key, lambda: _build(path, tokenizer, *options))
        # For each sequence: its tokens, the place of the first that is trained, its chat's number.
        self.lengths, self.first_trained, self.chats = map(np.asarray, columns)
        self._stops = np.cumsum(self.lengths, dtype=np.int64)
        self.fingerprint, _, self.skipped = np.asarray(about).tobytes().decode().partition(" ")

    def __getitem__(self, sequence: int) -> MaskedTokens:
        stop = self._stops[sequence]
        stored = self._tokens[stop - self.lengths[sequence] : stop]
        return MaskedTokens((stored >> 1).astype(np.int32), (stored & 1).astype(np.bool_))


def _digest(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is a pipe or a device, and every rank must read it; save it")
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


@dataclass
class _Encoded:
    """One batch of records."""

    bytes_read: int
    chats: list[list[MaskedTokens]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Why each skipped record is bad.


def _encode(tokenizer: Tokenizer, batch: Batch, *, prepacked: bool, skip_bad: bool) -> _Encoded:
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    template, encoded = ChatTemplate(tokenizer), _Encoded(batch.bytes_read)
    for record in batch.records:
        try:
            whole = parse_chat(batch.fields(record))
            chats = conversations(whole) if prepacked else [whole]
            encoded.chats.append(
                [x for c in chats for x in masked_sequences(c, template, tokenizer)]
            )
        except (UsageError, RecursionError) as problem:
            located = batch.located(record, problem)
            if not skip_bad:
                raise UsageError(f"{located} (--skip-bad-lines leaves it out)") from None
            encoded.problems.append(str(located))
    return encoded


def _build(path: Path, tokenizer: HuggingFaceTokenizer, prepacked: bool, skip_bad: bool) -> Arrays:
    """The arrays of the cache's entry. A token is stored as twice its id, plus 1 if trained."""
    corpus = Corpus((path,), KEYS, skip_bad_lines=skip_bad, structured=True)
    encode = functools.partial(_encode, prepacked=prepacked, skip_bad=skip_bad)
    workers = min(available_cores(), _MOST_WORKERS)
    lengths, first_trained, numbers = array("i"), array("i"), array("i")
    count, bad, first_problem, digest = 0, 0, "", hashlib.sha256()
    try:
        with (
            tempfile.NamedTemporaryFile(prefix="megazero-") as spool,
            reporting(corpus) as report,
            closing(map_batches(encode, read_batches(corpus), tokenizer, workers)) as batches,
        ):
            for batch in batches:
                for sequences in batch.chats:
                    for ids, trained in sequences:
                        stored = (2 * ids + trained).astype(np.int32).tobytes()
                        spool.write(stored)
                        digest.update(stored)
                        lengths.append(len(ids))
                        first_trained.append(int(trained.argmax()))
                        numbers.append(count)
                    count += 1
                bad += len(batch.problems)
                first_problem = first_problem or next(iter(batch.problems), "")
                report(count + bad, batch.bytes_read)
            spool.flush()
            tokens = FileArray(OpenFile(Path(spool.name)).read, 0, np.int32, sum(lengths))
    except OSError as error:
        raise RunError(
            f"cannot keep the tokens of {path} in {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more room"
        ) from None
    skipped = (
        f"skipped {bad:,} of {count + bad:,} chats; the first is {first_problem}" if bad else ""
    )
    if not count:
        raise UsageError(f"{path} has no chats to read" + (f": {skipped}" if bad else ""))
    digest.update(lengths.tobytes() + numbers.tobytes())
    about = f"{digest.hexdigest()[:32]} {skipped}".encode(errors="backslashreplace")
    columns = (np.asarray(column, np.int32) for column in (lengths, first_trained, numbers))
    return [tokens, *columns, np.frombuffer(about, np.uint8)]
