"""A corpus to token ids, on any number of processes, always in the corpus's order."""

import functools
import itertools
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np

from megazero.config.data import TokenizerConfig
from megazero.data.corpus import Batch, Corpus, read_batches
from megazero.data.reading import Integers
from megazero.data.tokenizers import Tokenizer, load_tokenizer
from megazero.distributed.orphans import end_with_parent
from megazero.errors import RunError, UsageError

Result = TypeVar("Result")
Task = Callable[[Tokenizer, Batch], Result]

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
    """Empty documents are left out."""
    ending = _ending(tokenizer) if append_eod else []
    encode = functools.partial(_encode, ending=ending, skip_bad=corpus.skip_bad_lines)
    yield from map_batches(encode, read_batches(corpus), tokenizer, workers)


def available_cores() -> int:
    # Under a scheduler, the cores that this job may use are fewer than the machine's.
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_batches(
    task: Task[Result], rest: Iterator[Batch], tokenizer: Tokenizer, workers: int
) -> Generator[Result, None, None]:
    """At most two batches per worker are in memory."""
    first = list(itertools.islice(rest, _BATCHES_WORTH_WORKERS))
    batches = itertools.chain(first, rest)
    if workers == 1 or len(first) < _BATCHES_WORTH_WORKERS:
        yield from (task(tokenizer, batch) for batch in batches)
    else:
        yield from _on_workers(workers, tokenizer, batches, task)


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
    workers: int, tokenizer: Tokenizer, batches: Iterator[Batch], task: Task[Result]
) -> Iterator[Result]:
    with TemporaryDirectory(prefix="megazero-") as name:
        folder = Path(name)
        saved = tokenizer.save(folder)  # So that workers never go to the Hub themselves.
        # Spawned, because the caller may have threads, which do not survive a fork.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        pending: deque[Future[Result]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(_work, saved, folder, batch, task))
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


def _work(saved: TokenizerConfig, folder: Path, batch: Batch, task: Task[Result]) -> Result:
    return task(_load_once(saved, folder), batch)
