"""`megazero demo`: from raw text to a trained model, with nothing to download."""

import itertools
import json
import shlex
import subprocess
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

from megazero.config.command_line import CommandParser, typed
from megazero.config.values import integer
from megazero.distributed.signals import StoppedBySignal, listen
from megazero.errors import RunError, UsageError

_RUN = """
    --num-layers 4 --hidden-size 96 --num-attention-heads 4 --seq-length 64 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --lr 6e-3 --lr-warmup-fraction 0.1 --adam-beta2 0.95
    --split 95,5,0 --eval-iters 2 --log-interval 10 --zero-stage 3 --micro-batch-size 4
"""


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("megazero demo", "Train a small model on the text that Python ships.")
    add = parser.add_argument
    add("--folder", default="megazero-demo", help="each run gets a new folder in this one")
    add(
        "--train-iters",
        type=typed(integer(1, 10**6)),
        default=80,
        metavar="N",
        help="default: %(default)s",
    )
    flags = parser.parse_args(argv)
    folder = _new_folder(Path(flags.folder))
    metrics, saved = folder / "metrics.jsonl", folder / "checkpoints"
    files = *prepare_text(folder), "--metrics-file", metrics, "--save", saved
    run_command("pretrain", *_RUN.split(), *_layout(), "--train-iters", flags.train_iters, *files)
    if listen().received:  # The run has saved, and said so.
        return 0
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    print(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}. All files are in {folder}.")
    run_command("generate", "--load", saved, "--prompt", "def ", "--max-new-tokens", 60)
    return 0


def prepare_text(folder: Path) -> tuple[object, ...]:
    """Make a tokenizer and a dataset, and give the flags that train on them."""
    corpus, model, data = folder / "text.jsonl", folder / "tokenizer.model", folder / "python"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in _documents()))
    tokenizer = "--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model
    run_command("train-tokenizer", "--input", corpus, "--output", model, "--vocab-size", 1024)
    run_command(
        "preprocess", "--input", corpus, *tokenizer, "--append-eod", "--output-prefix", data
    )
    return *tokenizer, "--data-path", f"{data}_text_document"


def _new_folder(parent: Path) -> Path:
    folders = (parent / f"run-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}; give another --folder") from None
    return folder


def _documents() -> Iterator[str]:
    """The language reference, then the standard library's top-level modules."""
    yield from topics.values()
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield source.read_text(encoding="utf-8", errors="replace")


def _layout() -> list[str]:
    """As many axes as the GPUs allow; without any, all three on eight CPU ranks."""
    import torch

    ranks = torch.cuda.device_count() or 8
    tensor, pipeline = 1 if ranks % 2 else 2, 1 if ranks % 4 else 2
    data = ranks // (tensor * pipeline)
    flags = (
        f"--nproc {ranks} --tensor-model-parallel-size {tensor} "
        f"--pipeline-model-parallel-size {pipeline} --global-batch-size {8 * max(2, data)}"
    )
    return flags.split() + ["--sequence-parallel"] * (tensor > 1)


def run_command(*words: object) -> None:
    """Show a command, and run it just as a user would."""
    command, signals = list(map(str, words)), listen()
    _end_if_signalled()
    lines = textwrap.wrap(
        f"$ megazero {shlex.join(command)}", 96, break_on_hyphens=False, break_long_words=False
    )
    print("\n" + " \\\n    ".join(lines), flush=True)
    with subprocess.Popen([sys.executable, "-m", "megazero", *command]) as child:
        # The command decides what a signal means, and may take a while to save.
        signals.on_signal, signals.counts_interrupts = child.send_signal, False
        status = child.wait()
    if status:
        _end_if_signalled()
        raise RunError(f"the demo's `{command[0]}` ended with status {status}")


def _end_if_signalled() -> None:
    if number := listen().received:
        raise StoppedBySignal(f"the demo was stopped by {number.name}", number)
