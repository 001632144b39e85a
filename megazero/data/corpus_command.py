"""What the commands that read a corpus share: their input flags, and a progress report."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from megazero.config.command_line import typed
from megazero.config.values import SIZE, at_most
from megazero.data.corpus import MAX_DOCUMENT_SIZE, Corpus, find_files
from megazero.log import logger

_LOG_SECONDS = 10
_RECORD_SUFFIXES = {".jsonl", ".json", ".parquet"}


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add(
        "--input",
        nargs="+",
        required=True,
        metavar="FILE",
        help="files or quoted globs: JSON Lines or text (also gzip, zstd, xz, bzip2), or Parquet",
    )
    add(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the JSON keys or Parquet columns that hold text (default: text)",
    )
    add(
        "--input-format",
        choices=("jsonl", "text", "parquet"),
        help="default: by each file's name and content",
    )
    add(
        "--text-document",
        choices=("line", "paragraph", "file"),
        default="line",
        help="what one document is in plain text (default: line)",
    )
    add(
        "--max-document-size",
        type=typed(at_most(2**40, SIZE)),
        default=MAX_DOCUMENT_SIZE,
        metavar="N",
        help="refuse a document or line of more characters (default: %(default)s)",
    )
    add("--skip-bad-lines", action="store_true", help="count bad documents instead of stopping")


def corpus_from_flags(flags: argparse.Namespace) -> Corpus:
    files = find_files(flags.input)
    named_records = all(_RECORD_SUFFIXES.intersection(path.suffixes) for path in files)
    records = flags.input_format != "text" if flags.input_format else named_records
    if records and flags.text_document != "line":
        logger.warning("--text-document has no effect on JSON Lines or Parquet")
    return Corpus(
        files=files,
        keys=tuple(dict.fromkeys(flags.json_keys)),
        format=flags.input_format,
        text_document=flags.text_document,
        max_document_size=flags.max_document_size,
        skip_bad_lines=flags.skip_bad_lines,
    )


@contextmanager
def reporting(corpus: Corpus, interval: int | None = None) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(documents, bytes_read)`, which draws a bar on a terminal.

    Elsewhere it prints a line every `interval` documents, or by default every ten seconds.
    """
    total = sum(path.stat().st_size for path in corpus.files)  # 0 for a pipe.
    if sys.stderr.isatty():
        with progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
        ) as bar:
            task = bar.add_task("0 documents", total=total or None)
            yield lambda count, read: bar.update(
                task, completed=read, description=f"{count:,} documents"
            )
        return
    started, printed = time.monotonic(), 0

    def report(count: int, read: int) -> None:
        nonlocal printed
        seconds = max(time.monotonic() - started, 1e-9)
        due = count // interval if interval else int(seconds // _LOG_SECONDS)
        if due > printed:
            printed = due
            share = f", {read / total:.0%} of the input" if total else ""
            speed = f"{count / seconds:,.0f} documents/s"
            print(f"processed {count:,} documents{share} ({speed})", file=sys.stderr, flush=True)

    yield report
