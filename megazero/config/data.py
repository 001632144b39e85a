"""Where tokens come from."""

from dataclasses import dataclass
from typing import Literal

from megazero.config.setting import option
from megazero.config.values import SWITCH, path


@dataclass(frozen=True)
class TokenizerConfig:
    kind: Literal["gpt2-bpe", "sentencepiece", "huggingface", "null"]
    model: str | None = None  # A SentencePiece file, or a Hugging Face name, folder or file.
    vocab_file: str | None = None
    merge_file: str | None = None
    vocab_size: int | None = None  # The null tokenizer's size.


@dataclass(frozen=True)
class Blend:
    prefixes: tuple[str, ...]
    weights: tuple[float, ...] | None = None  # None: in proportion to their lengths.


@dataclass(frozen=True)
class ChatConfig:
    """Files or globs. `split` cuts validation and test data out of `train`, if they have none."""

    train: tuple[str, ...]
    valid: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    template: str | None = None  # As --chat-template has it.
    skip_bad_lines: bool = False
    prepacked: bool = False  # Megatron's --sft: a line is a sample, of one or more conversations.


@dataclass(frozen=True)
class DataConfig:
    """One source: `mock`, `custom`, `chats`, `blend` cut by `split`, or a blend for each split."""

    seq_length: int
    mock: bool = option(
        "mock_data", SWITCH, "Megatron's synthetic documents. Needs --vocab-size or a tokenizer."
    )
    blend: Blend | None = None
    split: tuple[float, float, float] = (969.0, 30.0, 1.0)
    train_blend: Blend | None = None
    valid_blend: Blend | None = None
    test_blend: Blend | None = None
    cache_path: str | None = option(
        "data_cache_path",
        path("DIR"),
        "Where sample indices and tokenised chats are kept. Default: beside the data, and "
        "~/.cache/megazero for chats.",
    )
    eod_mask_loss: bool = option(
        "eod_mask_loss",
        SWITCH,
        "No loss where the input is the end-of-document token.",
        resume="free",
    )
    reset_position_ids: bool = option(
        "reset_position_ids", SWITCH, "Restart positions with each document.", resume="free"
    )
    reset_attention_mask: bool = option(
        "reset_attention_mask", SWITCH, "No attention across documents.", resume="free"
    )
    custom: bool = False  # The user's own dataset.
    chats: ChatConfig | None = None

    @property
    def validates(self) -> bool:
        """Whether there may be validation data."""
        if self.chats:
            return bool(self.chats.valid or self.split[1])
        return bool(self.split[1] if self.blend else self.mock or self.custom or self.valid_blend)

    @property
    def tests(self) -> bool:
        if self.chats:
            return bool(self.chats.test or self.split[2])
        return bool(self.split[2] if self.blend else self.mock or self.custom or self.test_blend)
