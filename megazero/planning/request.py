"""What a plan is asked for: a run, and those parts of its layout that are already decided."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from megazero.config.axes import AXES
from megazero.config.deepspeed.resolve import apply_deepspeed
from megazero.config.flag import key_of
from megazero.config.flags import LAYOUT
from megazero.config.layout import LayoutConfig
from megazero.config.parse import gather_settings, resolve_run
from megazero.config.resolve_data import reads_chats
from megazero.config.resolve_layout import resolve_layout, resolve_world
from megazero.config.run import RunConfig
from megazero.config.settings import Settings
from megazero.config.values import refusal
from megazero.errors import UsageError

_DEFAULTS = {"lr": 1, "train_tokens": 100 * 10**9}
_GPT2_VOCABULARY = 50257
_DATA = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_VOCABULARY = (
    "vocab_size",
    "init_from_hf",
    "hf_config",
    "tokenizer_type",
    "tokenizer_model",
    "vocab_file",
)


@dataclass(frozen=True)
class Request:
    config: RunConfig  # Its layout means nothing.
    fixed: dict[str, Any]  # The layout flags that were given.
    notices: tuple[str, ...] = ()

    def admits(self, sizes: Mapping[str, int]) -> bool:
        """Whether each stage has a layer, and the fixed sizes within the axes suit them."""
        extra = sum(bool(value) for name, value in self.fixed.items() if "account_for" in name)
        instances = self.fixed.get("num_distributed_optimizer_instances", 1)
        divides = sizes["data"] * sizes["context"] % instances == 0
        divides &= self.fixed.get("expert_tensor_parallel_size", 1) in (1, sizes["tensor"])
        return divides and sizes["pipeline"] <= self.config.model.num_layers + extra

    def layout(self, sizes: Mapping[str, int]) -> LayoutConfig:
        """What the trainer would make of the fixed flags on this grid."""
        settings = Settings()
        flags = {key_of(axis.flag): sizes[axis.name] for axis in AXES}
        settings.settle({"micro_batch_size": 1} | self.fixed | flags)
        if layout := settings.attempt(resolve_layout, self.config.model, sizes["data"]):
            return layout
        raise refusal(settings.problems)


def read_request(argv: Sequence[str], gpus: int) -> Request:
    """`argv` is a training command line, of which the model and the batch are enough."""
    settings = gather_settings(argv, _DEFAULTS)
    settings.attempt(resolve_world, gpus)
    settings.attempt(apply_deepspeed, gpus)
    settings.drop_ineffective(LAYOUT.flags)
    for name in ("compile", "dry_run"):
        settings.ignore(name, "on a plan")
    if settings.attempt(reads_chats):  # They are not read: a plan is for full samples.
        settings.drop("data", "sft", "epochs", "chat_template", "skip_bad_lines")
        settings.settle({"reset_attention_mask": True, "reset_position_ids": True})
    stated = deepcopy(settings)
    settings.drop(
        "deepspeed_config", "nproc", "split", *_DATA, *(flag.name for flag in LAYOUT.flags)
    )
    settings.settle({"micro_batch_size": 1, "mock_data": not settings.given("dataset")})
    if not any(map(settings.given, _VOCABULARY)):
        settings.settle({"vocab_size": _GPT2_VOCABULARY})
        settings.notices.append(f"without --vocab-size the plan takes GPT-2's {_GPT2_VOCABULARY}")
    parsed = resolve_run(settings, None)
    if not (stated["global_batch_size"] or stated["step_batch_size_schedule"]):
        raise UsageError("--global-batch-size is required: layouts are compared on one batch")

    config = parsed.config
    if not config.model.vocab_size:
        from megazero.data.tokenizers import load_tokenizer

        size = load_tokenizer(config.tokenizer).vocab_size
        config = replace(config, model=replace(config.model, vocab_size=size))
    # A DeepSpeed file's values do not count as given, and it always means a stage.
    fixed = {
        flag.name: stated[flag.name]
        for flag in LAYOUT.flags
        if stated.given(flag.name) or stated[flag.name] != flag.fallback
    }
    if stated["use_distributed_optimizer"] or stated["deepspeed_config"]:
        fixed.setdefault("zero_stage", int(stated["use_distributed_optimizer"]))
        fixed.pop("use_distributed_optimizer", None)
    return Request(config, fixed, parsed.notices)
