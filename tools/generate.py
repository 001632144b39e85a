"""`megazero generate`: continue a prompt, or chat, with a checkpoint's model."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

if __name__ == "__main__":  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from megazero import cli
from megazero.config.command_line import CommandParser, destination, typed
from megazero.config.environment import unset_harmful_variables
from megazero.config.flag import dashed
from megazero.config.values import COUNT, NON_NEGATIVE, Kind, integer
from megazero.errors import UsageError
from megazero.log import logger

if TYPE_CHECKING:
    from megazero.checkpoint.reader import Checkpoint
    from megazero.data.tokenizers import Tokenizer

Continuation = Callable[[Sequence[int]], list[int]]  # From a prompt to the tokens that follow it.


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    for name in ("top_k", "seed") if flags.temperature == 0 else ():
        if vars(flags)[name] != parser.get_default(name):
            logger.warning(f"{dashed(name)} has no effect with --temperature 0")
    if flags.system is not None and not flags.chat:
        logger.warning("--system has no effect without --chat")
    unset_harmful_variables()
    # Not sooner, so that help and refusals are instant.
    from megazero.checkpoint.series import open_weights
    from megazero.training.run_metadata import stored_tokenizer

    checkpoint = open_weights(flags.load)
    (_chat if flags.chat else _complete)(checkpoint, stored_tokenizer(checkpoint), flags)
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
    add(
        "--chat",
        action="store_true",
        help="print the answer to --prompt; without one, to each line of the input in turn",
    )
    add("--system", metavar="TEXT", help="the chat's system prompt")
    add("--base", metavar="NAME_OR_DIR", help="a LoRA run's base model, if it has moved")

    def number(flag: str, kind: Kind, default: float, meaning: str) -> None:
        meaning += f" (default: {default})"
        add(flag, type=typed(kind), default=default, metavar="N", help=meaning)

    number("--max-new-tokens", COUNT, 100, "stop here, if the document does not end sooner")
    number("--temperature", NON_NEGATIVE, 1.0, "divides the logits; 0 takes the likeliest token")
    number("--top-k", COUNT, 0, "draw from this many of the likeliest tokens; 0 is all")
    number("--seed", integer(0, 2**63 - 1), 1234, "decides the draws")
    return parser


def _complete(checkpoint: "Checkpoint", tokenizer: "Tokenizer", flags: argparse.Namespace) -> None:
    prompt = tokenizer.encode(flags.prompt)
    if not prompt and tokenizer.eod is None:
        raise UsageError("give a --prompt: this tokenizer has no end token to start from")
    continuation = _load(checkpoint, tokenizer, flags)
    print(tokenizer.decode([*prompt, *continuation(prompt or [tokenizer.eod or 0])]))


def _chat(checkpoint: "Checkpoint", tokenizer: "Tokenizer", flags: argparse.Namespace) -> None:
    from megazero.data.chat.template import ChatTemplate
    from megazero.data.tokenizers import HuggingFaceTokenizer
    from megazero.training.exporting import end_of_turn

    if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_templates):
        raise UsageError(f"--chat needs a chat template, and {checkpoint.folder} has none")
    tokenizer.follow_transformers()
    template = ChatTemplate(tokenizer)
    continuation = _load(checkpoint, tokenizer, flags, end_of_turn(tokenizer))
    messages = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    for question in [flags.prompt] if flags.prompt else _questions():
        messages.append({"role": "user", "content": question})
        text = template.render(template.as_text(messages), {}, prompt=True)
        answer = tokenizer.decode(continuation(tokenizer.encode_rendered(text)[0]))
        messages.append({"role": "assistant", "content": answer})
        print(answer, flush=True)


def _questions() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _load(
    checkpoint: "Checkpoint",
    tokenizer: "Tokenizer",
    flags: argparse.Namespace,
    end: int | None = None,
) -> Continuation:
    """It stops at the model's own end tokens, and at `end`."""
    import torch

    from megazero.distributed.devices import use_device
    from megazero.models.generation import Generator, sample
    from megazero.sharding.boxes import Box
    from megazero.training.base_model import whole_weights
    from megazero.training.buffers import load_buffers
    from megazero.training.exporting import end_tokens
    from megazero.training.machine import turn_off_tf32
    from megazero.training.run_metadata import stored_model, stored_record, stored_spec

    config, spec = stored_model(checkpoint), stored_spec(checkpoint, flags.model)
    if flags.base and not config.lora_rank:
        logger.warning(f"--base has no effect: {checkpoint.folder} is not a LoRA run's")
    device, trained_in = use_device(), stored_record(checkpoint)["config"]["precision"]["dtype"]
    dtype = getattr(torch, trained_in) if device.type == "cuda" else torch.float32
    turn_off_tf32()
    model = Generator(config.without_lora(), dtype, device, spec)
    weights = whole_weights(checkpoint, config, spec, model.specs, flags.base)
    for name, sharded in model.sharded_params.items():
        sharded.bind(torch.empty(sharded.spec.shape, dtype=sharded.param.dtype, device=device))
        weights.read_into(sharded.param, name, Box.whole(sharded.spec.shape))
    load_buffers(model.buffers, checkpoint)
    ends = end_tokens(checkpoint, tokenizer) | {end}
    random = torch.Generator().manual_seed(flags.seed)

    def continuation(prompt: Sequence[int]) -> list[int]:
        if len(prompt) > config.max_positions:
            logger.warning(
                f"the model sees only the last {config.max_positions} of the prompt's "
                f"{len(prompt)} tokens"
            )
        tokens = sample(
            model,
            prompt,
            flags.max_new_tokens,
            vocab_size=tokenizer.vocab_size,
            temperature=flags.temperature,
            top_k=flags.top_k,
            random=random,
        )
        return list(takewhile(lambda token: token not in ends, tokens))

    return continuation


if __name__ == "__main__":
    sys.exit(cli.main(["generate", *sys.argv[1:]]))
