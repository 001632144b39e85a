"""The architecture: everything that decides what a decoder computes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the long rotary wavelengths."""

    factor: float = 8.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 8192


@dataclass(frozen=True)
class ModelConfig:
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    vocab_size: int  # Unpadded. 0 until the tokenizer has been read.
    positions: Literal["learned", "rope", "none"] = "learned"
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    rope_scaling: RopeScaling | None = None
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_epsilon: float = 1e-5
    zero_centered_gain: bool = False  # A norm's gain is 1 + weight.
    qk_norm: bool = False
    activation: Literal["gelu_tanh", "gelu", "swiglu"] = "gelu_tanh"
    linear_bias: bool = True
    qkv_bias: bool = True
    tied_embeddings: bool = True
    attention_dropout: float = 0.1
    hidden_dropout: float = 0.1
    init_std: float = 0.02

    @property
    def rotary_size(self) -> int:
        """How many of a head's channels are rotated."""
        return int(self.head_size * self.rotary_percent)
