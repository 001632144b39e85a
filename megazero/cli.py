"""The `megazero` command: picks a tool, and turns its known failures into short messages."""

import difflib
import importlib
import sys
from collections.abc import Callable, Sequence

from megazero import __version__
from megazero.errors import RunError, UsageError
from megazero.log import escape_unencodable_output, prefixed

# Name -> (module with a `main(argv)`, summary). Imported on use, so that help is instant.
_COMMANDS = {
    "pretrain": ("megazero.tools.pretrain", "train a model"),
    "finetune": ("megazero.tools.finetune", "fine-tune a model on chats, in full or with LoRA"),
    "evaluate": ("megazero.tools.evaluate", "measure a checkpoint's loss on whole datasets"),
    "replay": ("megazero.tools.replay", "run a --bit-exact run's steps again, and compare them"),
    "samples": ("megazero.tools.samples", "show the text that an iteration reads"),
    "demo": ("megazero.tools.demo", "train a small model on the text that ships with Python"),
    "plan": ("megazero.tools.plan", "choose a layout for a model, a batch and a cluster"),
    "preprocess": ("megazero.tools.preprocess_data", "turn text into a .bin/.idx dataset"),
    "train-tokenizer": ("megazero.tools.train_tokenizer", "train a SentencePiece tokenizer"),
    "export": ("megazero.tools.convert", "turn a checkpoint into a Hugging Face folder"),
    "generate": (
        "megazero.tools.generate",
        "continue a prompt, or chat, with a checkpoint's model",
    ),
    "launch": ("megazero.tools.launch", "run a DeepSpeed script, unchanged, on megazero"),
    "verify": ("megazero.tools.verify", "check a layout against one process"),
    "doctor": ("megazero.tools.doctor", "check this machine, or a job's machines"),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def run(command: Callable[[], int]) -> int:
    """The command's exit status."""
    escape_unencodable_output()
    try:
        return command()
    except (UsageError, RunError) as error:
        print(prefixed(error), file=sys.stderr, flush=True)
        return error.exit_status
    except KeyboardInterrupt:
        return 130


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: megazero COMMAND [--help]\n")
        for name, (_, summary) in _COMMANDS.items():
            print(f"  {name:<17}{summary}")
        return 0
    if argv[0] == "--version":
        print(__version__)
        return 0
    if argv[0] not in _COMMANDS:
        choices = difflib.get_close_matches(argv[0], _COMMANDS) or _COMMANDS
        raise UsageError(f"unknown command {argv[0]!r}; use {' or '.join(choices)}")
    return importlib.import_module(_COMMANDS[argv[0]][0]).main(argv[1:])
