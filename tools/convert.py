"""`megazero export`: a checkpoint as a folder that transformers loads."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if __name__ == "__main__":  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from megazero import cli
from megazero.config.command_line import CommandParser, destination
from megazero.errors import RunError, UsageError
from megazero.log import logger
from megazero.models.registry import family_of, model_from_hf

if TYPE_CHECKING:
    from megazero.checkpoint.reader import Checkpoint

_CONFIG = "config.json"


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("megazero export", "Write a checkpoint as a Hugging Face model.")
    add = parser.add_argument
    add(
        "--load",
        required=True,
        type=destination,
        metavar="DIR",
        help="a --save folder, an engine's save_dir, or one checkpoint",
    )
    add("--to", required=True, type=destination, metavar="DIR", help="a new or empty folder")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the weights (default: float32, which loses nothing)",
    )
    add("--model", metavar="FILE.py:NAME", help="the run's own ModelSpec, if it had one")
    flags = parser.parse_args(argv)
    _export(flags.load, flags.to, flags.dtype, flags.model)
    return 0


def _export(source: Path, target: Path, dtype_name: str, reference: str | None) -> None:
    import torch  # Not sooner, so that help and refusals are instant.

    from megazero.checkpoint import series, storage, tagged
    from megazero.checkpoint.export import write_state_dict

    if target.exists() and not (
        target.is_dir() and all(map(storage.is_unfinished, target.iterdir()))
    ):
        raise UsageError(f"--to {target} is not an empty folder; name another, or remove it")
    checkpoint = series.open_weights(source)
    if tagged.from_engine(checkpoint):
        with _staged(target) as staged:
            write_state_dict(checkpoint, getattr(torch, dtype_name), staged)
        kind = "the module's state dict"
    else:
        kind = _export_model(checkpoint, target, dtype_name, reference)
    print(f"exported {checkpoint.folder} to {target}, as {kind}")


def _export_model(
    checkpoint: "Checkpoint", target: Path, dtype_name: str, reference: str | None
) -> str:
    """Returns the name of its architecture."""
    import torch

    from megazero.checkpoint.export import write_weights
    from megazero.checkpoint.huggingface import counterparts
    from megazero.models.generation import Generator
    from megazero.sharding.spec import ParamSpec
    from megazero.training.exporting import export_tokenizer, exported_configs
    from megazero.training.run_metadata import stored_model, stored_spec, stored_tokenizer

    model, tokenizer = stored_model(checkpoint), stored_tokenizer(checkpoint)
    spec = stored_spec(checkpoint, reference)
    documents = exported_configs(checkpoint, spec, tokenizer)
    config = documents[_CONFIG] | {"dtype": dtype_name, "torch_dtype": dtype_name}
    family = spec if spec.to_hf else family_of(config)
    plain_gains = family.from_hf and not model_from_hf(config, family).zero_centered_gain
    dtype = getattr(torch, dtype_name)
    whole = Generator(model, dtype, torch.device("meta"), spec)
    specs = [sharded.spec for sharded in whole.sharded_params.values()]
    # A buffer is exported if the family names it.
    buffers = (ParamSpec(name, tuple(x.shape)) for name, x in whole.buffers.items())
    specs += [buffer for buffer in buffers if counterparts(buffer, family)]

    with _staged(target) as staged:
        if notice := export_tokenizer(checkpoint, tokenizer, staged):
            logger.warning(notice)
        add_one = bool(model.zero_centered_gain and plain_gains)
        write_weights(checkpoint, specs, family, dtype, staged, add_one_to_gains=add_one)
        for name, document in (documents | {_CONFIG: config}).items():
            (staged / name).write_text(json.dumps(document, indent=2) + "\n")
    return (config.get("architectures") or [config["model_type"]])[0]


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """A hidden folder, whose files move into `target` once all are written."""
    from megazero.checkpoint import storage

    staged = storage.unfinished(target / "export")
    try:
        storage.tidy(target)
        staged.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot write to --to {target}: {error.strerror}") from None
    try:
        yield staged
        # Last comes the file without which nothing takes the folder for a model.
        for path in sorted(staged.iterdir(), key=lambda path: path.name == _CONFIG):
            path.rename(target / path.name)
    except OSError as error:
        raise RunError(f"exporting to {target} failed: {error}") from None
    finally:
        storage.remove(staged)


if __name__ == "__main__":
    sys.exit(cli.main(["export", *sys.argv[1:]]))
