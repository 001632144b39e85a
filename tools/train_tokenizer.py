"""`megazero train-tokenizer`: a SentencePiece tokenizer that loses nothing of the text."""

import argparse
import io
import random
import re
from collections.abc import Iterator, Sequence

import sentencepiece

from megazero.config.command_line import CommandParser, destination, typed
from megazero.config.values import SIZE
from megazero.data.corpus import Corpus, read_batches
from megazero.data.corpus_command import add_corpus_flags, corpus_from_flags, reporting
from megazero.data.staging import staged
from megazero.errors import UsageError

# SentencePiece drops lines of more than 4192 bytes, so longer ones go in as several.
_LINE = re.compile(r"[^\r\n]{1,1000}")
_FIXED_PIECES = 256 + 4  # Every byte, then <unk>, <s>, </s> and the newline.


def main(argv: Sequence[str]) -> int:
    flags = _parser().parse_args(argv)
    if not _FIXED_PIECES < flags.vocab_size < 2**24:
        raise UsageError(
            f"--vocab-size {flags.vocab_size} must be above {_FIXED_PIECES}, which bytes and "
            f"special tokens take, and below {2**24}"
        )
    corpus = corpus_from_flags(flags)
    try:
        with staged(flags.output) as file:  # First, so that a wrong path costs no training.
            lines = _sample(_lines(corpus), flags.max_lines)
            if not lines:
                raise UsageError(f"--input {' '.join(flags.input)} has no text")
            file.write(_train(lines, flags))
    except OSError as error:
        raise UsageError(f"cannot write --output {flags.output}: {error.strerror}") from None
    print(f"wrote {flags.output}: {flags.vocab_size:,} tokens from {len(lines):,} lines")
    return 0


def _parser() -> CommandParser:
    parser = CommandParser("megazero train-tokenizer", "Train a SentencePiece tokenizer.")
    add_corpus_flags(parser)
    add = parser.add_argument_group("tokenizer").add_argument
    add(
        "--output",
        required=True,
        type=destination,
        metavar="FILE",
        help="the model to write, for --tokenizer-model",
    )
    add("--vocab-size", type=typed(SIZE), default=32000, metavar="N", help="default: %(default)s")
    add("--model-type", choices=("bpe", "unigram"), default="bpe", help="default: %(default)s")
    add(
        "--max-lines",
        type=typed(SIZE),
        default=2_000_000,
        metavar="N",
        help="train on a uniform sample of this many lines (default: %(default)s)",
    )
    return parser


def _lines(corpus: Corpus) -> Iterator[str]:
    records = bad = 0
    with reporting(corpus) as report:
        for batch in read_batches(corpus):
            for record in batch.records:
                try:
                    texts = batch.texts(record)
                except UsageError as problem:
                    if not corpus.skip_bad_lines:
                        raise batch.located(record, problem) from None
                    texts, bad = (), bad + 1
                for text in texts:
                    yield from _LINE.findall(text)
            records += len(batch.records)
            report(records, batch.bytes_read)
    if bad:
        print(f"skipped {bad:,} bad documents")


def _sample(lines: Iterator[str], count: int) -> list[str]:
    """Reservoir sampling, with a fixed seed: one corpus always gives one tokenizer."""
    generator = random.Random(0)
    kept: list[str] = []
    for seen, line in enumerate(lines):
        if seen < count:
            kept.append(line)
        elif (place := generator.randrange(seen + 1)) < count:
            kept[place] = line
    return kept


def _train(lines: list[str], flags: argparse.Namespace) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=flags.vocab_size,
            model_type=flags.model_type,
            split_digits=True,
            minloglevel=2,
            # These make decoding give back the very text, indentation and rare characters too.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            user_defined_symbols=["\n"],
            byte_fallback=True,
        )
    except (RuntimeError, ValueError) as error:
        raise UsageError(_explain(str(error), flags.vocab_size)) from None
    return model.getvalue()


def _explain(failure: str, vocab_size: int) -> str:
    if most := re.search(r"value <= (\d+)", failure):
        return f"--vocab-size {vocab_size} is too large for this text; use {most[1]} or fewer"
    if least := re.search(r"required_chars\. \d+ vs (\d+)", failure):
        return f"--vocab-size {vocab_size} is too small for this alphabet; use {least[1]} or more"
    return f"SentencePiece cannot train on this text: {failure}"
