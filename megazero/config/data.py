"""Where tokens come from."""

from dataclasses import dataclass
from typing import Literal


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
class DataConfig:
    """Exactly one source: `mock`, `custom`, `blend` cut by `split`, or a blend for each split."""

    seq_length: int
    mock: bool = False
    blend: Blend | None = None
    split: tuple[float, float, float] = (969.0, 30.0, 1.0)
    train_blend: Blend | None = None
    valid_blend: Blend | None = None
    test_blend: Blend | None = None
    cache_path: str | None = None
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    custom: bool = False  # The user's own dataset.

    @property
    def validates(self) -> bool:
        """Whether there may be validation data."""
        return bool(self.split[1] if self.blend else self.mock or self.custom or self.valid_blend)

    @property
    def tests(self) -> bool:
        return bool(self.split[2] if self.blend else self.mock or self.custom or self.test_blend)
