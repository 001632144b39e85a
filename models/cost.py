"""The size of a decoder and the work that it does, from its configuration alone."""

from megazero.config.model import ModelConfig
from megazero.config.size_limits import block_parameters


def keys_seen(window: int | None, seq_length: int) -> float:
    """By the average query. Causal attention counts as half of a full one."""
    reach = min(window or seq_length, seq_length)
    return reach - reach**2 / (2 * seq_length)


def block_flops(config: ModelConfig, seq_length: int) -> float:
    """Of the average block, for a token, forward and backward. Only its own experts count."""
    windows = map(config.window_of, range(config.num_layers))
    keys = sum(keys_seen(window, seq_length) for window in windows)
    channels = config.num_heads * (config.head_size + (config.v_head_dim or config.head_size))
    return 6 * (block_parameters(config, active=True) + channels * keys) / config.num_layers


def output_flops(config: ModelConfig) -> int:
    return 6 * config.hidden_size * config.vocab_size


def flops_per_token(config: ModelConfig, seq_length: int, matrices: int | None = None) -> float:
    """`matrices` counts the active elements of the blocks' matrices, which a user's may change."""
    usual = block_parameters(config, active=True)
    more = 0 if matrices is None else 6 * (matrices - usual)
    if config.lora_rank:  # A frozen matrix has no gradient, which is a third of its work.
        more -= 2 * usual + output_flops(config) // 3
    return config.num_layers * block_flops(config, seq_length) + more + output_flops(config)
