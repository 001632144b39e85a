"""`megazero preprocess`: text to a .bin/.idx dataset, with Megatron's flags and file names."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

if __name__ == "__main__":  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from megazero import cli
from megazero.config.command_line import CommandParser, destination, typed
from megazero.config.flag import dashed
from megazero.config.limits import VOCABULARY
from megazero.config.tokenizer import TOKENIZER_TYPES, tokenizer_config, unread_flags
from megazero.config.values import SIZE
from megazero.data.corpus import Corpus
from megazero.data.corpus_command import add_corpus_flags, corpus_from_flags, reporting
from megazero.data.encoding import available_cores, encode_corpus
from megazero.data.indexed import write_documents
from megazero.data.tokenizers import Tokenizer, load_tokenizer
from megazero.errors import UsageError
from megazero.log import logger

# Megatron's flags that change nothing here: flag -> (whether it takes a value, why).
_HINTS: dict[str, tuple[bool, str]] = {
    "--partitions": (True, "--workers sets the parallelism, and documents keep their order"),
    "--keep-sequential-samples": (False, "documents always keep their order"),
    "--chunk-size": (True, "batches are sized by their length in characters"),
    "--keep-newlines": (False, "newlines are always kept"),
    "--lang": (True, "sentences are not split"),
}
_SHOWN_PROBLEMS = 10
_MAX_WORKERS = 1024


def main(argv: Sequence[str]) -> int:
    flags = _parser().parse_args(argv)
    if flags.split_sentences:
        raise UsageError("--split-sentences prepares BERT's data and is not supported; drop it")
    for flag, (_, why) in _HINTS.items():
        if getattr(flags, flag) is not None:
            _notice(f"{flag} has no effect: {why}")
    corpus = corpus_from_flags(flags)
    tokenizer = _tokenizer(flags)
    try:
        with _unwinding_on_sigterm():
            _preprocess(corpus, tokenizer, flags)
    except OSError as error:
        raise UsageError(
            f"cannot write to --output-prefix {flags.output_prefix}: {error}"
        ) from None
    return 0


def _parser() -> CommandParser:
    parser = CommandParser("megazero preprocess", "Turn text into a .bin/.idx dataset.")
    add_corpus_flags(parser)

    add = parser.add_argument_group("tokenizer").add_argument
    add(
        "--tokenizer-type",
        metavar="TYPE",
        help=f"{', '.join(TOKENIZER_TYPES)} (default: the one that the files suggest)",
    )
    add("--tokenizer-model", help="a SentencePiece file, or a Hugging Face name, folder or file")
    add("--vocab-file", help="GPT-2's vocab.json")
    add("--merge-file", help="GPT-2's merges.txt")
    add("--vocab-size", type=typed(VOCABULARY), metavar="N", help="NullTokenizer's size")

    add = parser.add_argument_group("output").add_argument
    add(
        "--output-prefix",
        required=True,
        type=_prefix,
        metavar="P",
        help="write P_<key>_document.bin and .idx",
    )
    add("--append-eod", action="store_true", help="end each document with the end token")
    add("--workers", type=typed(SIZE), metavar="N", help="processes (default: one for each core)")
    add(
        "--log-interval",
        type=typed(SIZE),
        metavar="N",
        help="documents between progress lines, without a terminal (default: every ten seconds)",
    )

    add("--dataset-impl", choices=("mmap",), help=argparse.SUPPRESS)
    add("--split-sentences", action="store_true", help=argparse.SUPPRESS)
    for flag, (has_value, _) in _HINTS.items():
        add(flag, dest=flag, action="store" if has_value else "count", help=argparse.SUPPRESS)
    return parser


def _prefix(text: str) -> str:
    # A Path has no closing slash, and that decides the files' names.
    return str(destination(f"{text}_")).removesuffix("_")


def _tokenizer(flags: argparse.Namespace) -> Tokenizer:
    kind = flags.tokenizer_type or _implied_type(flags)
    config = tokenizer_config(
        kind,
        model=flags.tokenizer_model,
        vocab_file=flags.vocab_file,
        merge_file=flags.merge_file,
        vocab_size=flags.vocab_size,
    )
    for name in unread_flags(config):
        if getattr(flags, name):
            _notice(f"{dashed(name)} has no effect with --tokenizer-type {kind}")
    tokenizer = load_tokenizer(config)
    if flags.vocab_size not in (None, tokenizer.vocab_size):
        _notice(f"--vocab-size has no effect: the tokenizer has {tokenizer.vocab_size} tokens")
    return tokenizer


def _implied_type(flags: argparse.Namespace) -> str:
    if flags.vocab_file or flags.merge_file:
        return "GPT2BPETokenizer"
    if not flags.tokenizer_model:
        raise UsageError(f"give a --tokenizer-type: {', '.join(TOKENIZER_TYPES)}")
    is_sentencepiece = flags.tokenizer_model.endswith(".model")
    return "SentencePieceTokenizer" if is_sentencepiece else "HuggingFaceTokenizer"


def _preprocess(corpus: Corpus, tokenizer: Tokenizer, flags: argparse.Namespace) -> None:
    prefixes = [f"{flags.output_prefix}_{key}_document" for key in corpus.keys]
    workers = min(flags.workers or available_cores(), _MAX_WORKERS)
    if workers < (flags.workers or 0):
        _notice(f"--workers {flags.workers} is above the limit; using {workers}")
    batches = encode_corpus(corpus, tokenizer, append_eod=flags.append_eod, workers=workers)
    records = bad = 0
    with ExitStack() as stack:
        writers = [stack.enter_context(write_documents(p, tokenizer.vocab_size)) for p in prefixes]
        report = stack.enter_context(reporting(corpus, flags.log_interval))
        for batch in stack.enter_context(closing(batches)):
            for writer, documents in zip(writers, batch.documents, strict=True):
                writer.add(*documents)
            for problem in batch.problems[: max(0, _SHOWN_PROBLEMS - bad)]:
                _notice(f"skipped {problem}")
            records, bad = records + batch.records, bad + len(batch.problems)
            report(records, batch.bytes_read)
        for key, writer in zip(corpus.keys, writers, strict=True):
            if writer.documents == 0:
                raise UsageError(
                    f"--input {' '.join(flags.input)} has no documents under {key!r} "
                    f"({records - bad} empty, {bad} bad); nothing was written"
                )
    for prefix, writer in zip(prefixes, writers, strict=True):
        skips = {"empty": records - bad - writer.documents, "bad": bad}
        print(
            f"wrote {prefix}.bin and .idx: {writer.documents:,} documents, {writer.tokens:,} tokens"
            + "".join(f"; skipped {count:,} {kind}" for kind, count in skips.items() if count)
        )


def _notice(message: str) -> None:
    logger.warning(message)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """A scheduler's time limit then removes the partial files, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    sys.exit(cli.main(["preprocess", *sys.argv[1:]]))
