"""`megazero export`: a checkpoint as a folder that transformers loads."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from megazero import cli
from megazero.config.command_line import CommandParser, destination
from megazero.errors import RunError, UsageError
from megazero.models.registry import hf_from_model

_CONFIG = "config.json"


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("megazero export", "Write a checkpoint as a Hugging Face model.")
    add = parser.add_argument
    add(
        "--load",
        required=True,
        type=destination,
        metavar="DIR",
        help="a --save folder, or one checkpoint",
    )
    add("--to", required=True, type=destination, metavar="DIR", help="a new or empty folder")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the weights (default: float32, which loses nothing)",
    )
    flags = parser.parse_args(argv)
    _export(flags.load, flags.to, flags.dtype)
    return 0


def _export(source: Path, target: Path, dtype_name: str) -> None:
    import torch  # Not sooner, so that help and refusals are instant.

    from megazero.checkpoint import series, storage
    from megazero.checkpoint.export import write_weights
    from megazero.checkpoint.export_tokenizer import complete_tokenizer
    from megazero.models.generation import Generator
    from megazero.training.run_metadata import stored_model, stored_tokenizer

    if target.exists() and not (
        target.is_dir() and all(map(storage.is_unfinished, target.iterdir()))
    ):
        raise UsageError(f"--to {target} is not an empty folder; name another, or remove it")
    checkpoint = series.open_weights(source)
    model, tokenizer = stored_model(checkpoint), stored_tokenizer(checkpoint)
    config = hf_from_model(model) | {"dtype": dtype_name, "torch_dtype": dtype_name}
    config |= dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eod)
    dtype = getattr(torch, dtype_name)
    specs = [
        sharded.spec
        for sharded in Generator(model, dtype, torch.device("cpu")).sharded_params.values()
    ]

    staged = storage.unfinished(target / "export")
    try:
        storage.tidy(target)
        staged.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot write to --to {target}: {error.strerror}") from None
    try:
        if notice := complete_tokenizer(tokenizer.save(staged), staged, tokenizer.eod):
            print(f"megazero: {notice}", file=sys.stderr)
        write_weights(checkpoint, specs, model, dtype, staged)
        (staged / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        # Last comes the file without which nothing takes the folder for a model.
        for path in sorted(staged.iterdir(), key=lambda path: path.name == _CONFIG):
            path.rename(target / path.name)
    except OSError as error:
        raise RunError(f"exporting to {target} failed: {error}") from None
    finally:
        storage.remove(staged)
    print(f"exported {checkpoint.folder} to {target}, as {config['architectures'][0]}")


if __name__ == "__main__":
    sys.exit(cli.main(["export", *sys.argv[1:]]))
