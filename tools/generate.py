"""`megazero generate`: continue a prompt with a checkpoint's model."""

import argparse
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

if __name__ == "__main__":  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from megazero import cli
from megazero.config.command_line import CommandParser, destination, typed
from megazero.config.environment import unset_harmful_variables
from megazero.config.flag import dashed
from megazero.config.values import COUNT, NON_NEGATIVE, Kind, integer
from megazero.errors import UsageError
from megazero.log import logger


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    for name in ("top_k", "seed") if flags.temperature == 0 else ():
        if vars(flags)[name] != parser.get_default(name):
            logger.warning(f"{dashed(name)} has no effect with --temperature 0")
    print(_generate(flags))
    return 0


def _parser() -> CommandParser:
    parser = CommandParser("megazero generate", "Print a prompt and the model's continuation.")
    add = parser.add_argument
    add(
        "--load",
        required=True,
        type=destination,
        metavar="DIR",
        help="a --save folder, or one checkpoint",
    )
    add("--model", metavar="FILE.py:NAME", help="the run's own ModelSpec, if it had one")
    add("--prompt", default="", metavar="TEXT", help="default: the start of a document")

    def number(flag: str, kind: Kind, default: float, meaning: str) -> None:
        meaning += f" (default: {default})"
        add(flag, type=typed(kind), default=default, metavar="N", help=meaning)

    number("--max-new-tokens", COUNT, 100, "stop here, if the document does not end sooner")
    number("--temperature", NON_NEGATIVE, 1.0, "divides the logits; 0 takes the likeliest token")
    number("--top-k", COUNT, 0, "draw from this many of the likeliest tokens; 0 is all")
    number("--seed", integer(0, 2**63 - 1), 1234, "decides the draws")
    return parser


def _generate(flags: argparse.Namespace) -> str:
    unset_harmful_variables()
    import torch  # Not sooner, so that help and refusals are instant.

    from megazero.checkpoint.series import open_weights
    from megazero.distributed.devices import use_device
    from megazero.models.generation import Generator, sample
    from megazero.sharding.boxes import Box
    from megazero.training.buffers import load_buffers
    from megazero.training.exporting import end_tokens
    from megazero.training.machine import turn_off_tf32
    from megazero.training.run_metadata import (
        stored_model,
        stored_record,
        stored_spec,
        stored_tokenizer,
    )

    checkpoint = open_weights(flags.load)
    config, tokenizer = stored_model(checkpoint), stored_tokenizer(checkpoint)
    prompt = tokenizer.encode(flags.prompt)
    if not prompt and tokenizer.eod is None:
        raise UsageError("give a --prompt: this tokenizer has no end token to start from")
    if len(prompt) > config.max_positions:
        logger.warning(
            f"the model sees only the last {config.max_positions} of the prompt's "
            f"{len(prompt)} tokens"
        )

    device, trained_in = use_device(), stored_record(checkpoint)["config"]["precision"]["dtype"]
    dtype = getattr(torch, trained_in) if device.type == "cuda" else torch.float32
    turn_off_tf32()
    model = Generator(config, dtype, device, stored_spec(checkpoint, flags.model))
    for name, sharded in model.sharded_params.items():
        sharded.bind(torch.empty(sharded.spec.shape, dtype=sharded.param.dtype, device=device))
        checkpoint.read_into(sharded.param, name, Box.whole(sharded.spec.shape))
    load_buffers(model.buffers, checkpoint)
    ends = end_tokens(checkpoint, tokenizer)
    tokens = sample(
        model,
        prompt or [tokenizer.eod or 0],
        flags.max_new_tokens,
        vocab_size=tokenizer.vocab_size,
        temperature=flags.temperature,
        top_k=flags.top_k,
        random=torch.Generator().manual_seed(flags.seed),
    )
    return tokenizer.decode([*prompt, *takewhile(lambda token: token not in ends, tokens)])


if __name__ == "__main__":
    sys.exit(cli.main(["generate", *sys.argv[1:]]))
