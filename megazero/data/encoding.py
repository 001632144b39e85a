"""A corpus to token ids, on any number of processes, always in the corpus's order."""

import functools
import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from megazero.config.data import TokenizerConfig
from megazero.data.corpus import Batch, Corpus, read_batches
from megazero.data.reading import Integers
from megazero.data.tokenizers import Tokenizer, load_tokenizer
from megazero.distributed.orphans import end_with_parent
from megazero.errors import RunError, UsageError

_BATCHES_WORTH_WORKERS = 4  # Fewer are done before a process could start.


@dataclass(frozen=True)
class Encoded:
    documents: list[tuple[Integers, Integers]]  # For each key: tokens back to back, and lengths.
    records: int
    problems: list[str]  # Why each skipped record is bad.
    bytes_read: int


def encode_corpus(
    corpus: Corpus, tokenizer: Tokenizer, *, append_eod: bool, workers: int
) -> Generator[Encoded, None, None]:
    """Empty documents are left out. At most two batches per worker are in memory."""
    ending = _ending(tokenizer) if append_eod else []
    rest = read_batches(corpus)
    first = list(itertools.islice(rest, _BATCHES_WORTH_WORKERS))
    batches = itertools.chain(first, rest)
    if workers == 1 or len(first) < _BATCHES_WORTH_WORKERS:
        yield from (_encode(tokenizer, batch, ending, corpus.skip_bad_lines) for batch in batches)
    else:
        yield from _on_workers(workers, tokenizer, batches, ending, corpus.skip_bad_lines)


def _ending(tokenizer: Tokenizer) -> list[int]:
    if tokenizer.eod is None:
        raise UsageError(
            "--append-eod needs an end token, and this tokenizer defines none; drop the flag, or "
            "give the tokenizer one (for Hugging Face, eos_token in tokenizer_config.json)"
        )
    # Some tokenizers, such as T5's, end every text themselves.
    return [] if tokenizer.encode("0")[1:][-1:] == [tokenizer.eod] else [tokenizer.eod]


def _encode(tokenizer: Tokenizer, batch: Batch, ending: list[int], skip_bad: bool) -> Encoded:
    columns: list[tuple[list[int], list[int]]] = [([], []) for _ in batch.keys]
    problems = []
    for record in batch.records:
        try:
            documents = [tokenizer.encode(text) if text else [] for text in batch.texts(record)]
        except UsageError as problem:
            if not skip_bad:
                raise batch.located(record, problem) from None
            problems.append(str(batch.located(record, problem)))
            continue
        for (tokens, lengths), ids in zip(columns, documents, strict=True):
            if ids:
                tokens += ids + ending
                lengths.append(len(ids) + len(ending))
    arrays: list[tuple[Integers, Integers]] = [
        (np.array(tokens, np.int32), np.array(lengths, np.int32)) for tokens, lengths in columns
    ]
    return Encoded(arrays, len(batch.records), problems, batch.bytes_read)


def _on_workers(
    workers: int, tokenizer: Tokenizer, batches: Iterator[Batch], ending: list[int], skip_bad: bool
) -> Iterator[Encoded]:
    with TemporaryDirectory(prefix="megazero-") as name:
        folder = Path(name)
        saved = tokenizer.save(folder)  # So that workers never go to the Hub themselves.
        # Spawned, because the caller may have threads, which do not survive a fork.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        pending: deque[Future[Encoded]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(_work, saved, folder, batch, ending, skip_bad))
                if len(pending) >= 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise RunError(
                "a worker process died, most often for lack of memory; try fewer --workers"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C and stops the pool.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    end_with_parent(lambda: os._exit(1))


_load_once = functools.cache(load_tokenizer)


def _work(
    saved: TokenizerConfig, folder: Path, batch: Batch, ending: list[int], skip_bad: bool
) -> Encoded:
    return _encode(_load_once(saved, folder), batch, ending, skip_bad)
