"""`megazero export`: a checkpoint as a folder that transformers loads."""

import argparse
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
from megazero.config.flag import dashed
from megazero.errors import RunError, UsageError
from megazero.log import logger
from megazero.models.registry import family_of, model_from_hf

if TYPE_CHECKING:
    from megazero.checkpoint.reader import Checkpoint

_CONFIG, _PEFT_CONFIG = "config.json", "adapter_config.json"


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
    add("--merge-lora", action="store_true", help="a whole model, in place of PEFT's folder")
    add("--base", metavar="NAME_OR_DIR", help="a LoRA run's base model, if it has moved")
    _export(parser.parse_args(argv))
    return 0


def _export(flags: argparse.Namespace) -> None:
    import torch  # Not sooner, so that help and refusals are instant.

    from megazero.checkpoint import series, storage, tagged
    from megazero.checkpoint.export import write_state_dict
    from megazero.training.run_metadata import stored_model

    target = flags.to
    if target.exists() and not (
        target.is_dir() and all(map(storage.is_unfinished, target.iterdir()))
    ):
        raise UsageError(f"--to {target} is not an empty folder; name another, or remove it")
    checkpoint = series.open_weights(flags.load)
    adapters = not tagged.from_engine(checkpoint) and stored_model(checkpoint).lora_rank
    for name in () if adapters else filter(vars(flags).get, ("merge_lora", "base")):
        logger.warning(f"{dashed(name)} has no effect: {checkpoint.folder} is not a LoRA run's")
    if tagged.from_engine(checkpoint):
        with _staged(target) as staged:
            write_state_dict(checkpoint, getattr(torch, flags.dtype), staged)
        kind = "the module's state dict"
    elif adapters and not flags.merge_lora:
        _export_adapters(checkpoint, flags)
        kind = "PEFT's adapter"
    else:
        kind = _export_model(checkpoint, flags)
    print(f"exported {checkpoint.folder} to {target}, as {kind}")


def _export_adapters(checkpoint: "Checkpoint", flags: argparse.Namespace) -> None:
    import torch

    from megazero.checkpoint.adapters import peft_config, write_peft_weights
    from megazero.models.generation import Generator
    from megazero.training.base_model import stored_base
    from megazero.training.exporting import export_tokenizer, source_config
    from megazero.training.importing import open_weights
    from megazero.training.run_metadata import stored_model, stored_spec, stored_tokenizer

    model, spec = stored_model(checkpoint), stored_spec(checkpoint, flags.model)
    base, source = stored_base(checkpoint), source_config(checkpoint)
    assert base is not None
    family, theirs = family_of(source, spec), model_from_hf(source, spec)
    if (theirs.rotary_base, theirs.rope_scaling) != (model.rotary_base, model.rope_scaling):
        raise UsageError(
            "the run changed its base's rotary positions, which PEFT's folder cannot say; "
            "add --merge-lora"
        )
    if flags.base:
        base.check(flags.base, open_weights(flags.base, spec), checkpoint)
    dtype = getattr(torch, flags.dtype)
    specs = Generator(model.without_lora(), dtype, torch.device("meta"), spec).specs
    name, revision = (flags.base, None) if flags.base else (base.name, base.revision)
    with _staged(flags.to) as staged:
        export_tokenizer(checkpoint, stored_tokenizer(checkpoint), staged)
        write_peft_weights(checkpoint, model, specs, family, dtype, staged)
        config = peft_config(model, family, name, revision)
        (staged / _PEFT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _export_model(checkpoint: "Checkpoint", flags: argparse.Namespace) -> str:
    """Returns the name of its architecture."""
    import torch

    from megazero.checkpoint.export import write_weights
    from megazero.checkpoint.huggingface import counterparts
    from megazero.models.generation import Generator
    from megazero.sharding.spec import ParamSpec
    from megazero.training.base_model import whole_weights
    from megazero.training.exporting import export_tokenizer, exported_configs
    from megazero.training.run_metadata import stored_model, stored_spec, stored_tokenizer

    model, tokenizer = stored_model(checkpoint), stored_tokenizer(checkpoint)
    spec, dtype_name = stored_spec(checkpoint, flags.model), flags.dtype
    documents = exported_configs(checkpoint, spec, tokenizer)
    config = documents[_CONFIG] | {"dtype": dtype_name, "torch_dtype": dtype_name}
    family = spec if spec.to_hf else family_of(config)
    plain_gains = family.from_hf and not model_from_hf(config, family).zero_centered_gain
    dtype = getattr(torch, dtype_name)
    whole = Generator(model.without_lora(), dtype, torch.device("meta"), spec)
    specs = list(whole.specs.values())
    # A buffer is exported if the family names it.
    buffers = (ParamSpec(name, tuple(x.shape)) for name, x in whole.buffers.items())
    specs += [buffer for buffer in buffers if counterparts(buffer, family)]
    weights = whole_weights(
        checkpoint, model, spec, {each.name: each for each in specs}, flags.base
    )

    with _staged(flags.to) as staged:
        if notice := export_tokenizer(checkpoint, tokenizer, staged):
            logger.warning(notice)
        add_one = bool(model.zero_centered_gain and plain_gains)
        write_weights(weights, specs, family, dtype, staged, add_one_to_gains=add_one)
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
        for path in sorted(staged.iterdir(), key=lambda path: path.name in (_CONFIG, _PEFT_CONFIG)):
            path.rename(target / path.name)
    except OSError as error:
        raise RunError(f"exporting to {target} failed: {error}") from None
    finally:
        storage.remove(staged)


if __name__ == "__main__":
    sys.exit(cli.main(["export", *sys.argv[1:]]))
