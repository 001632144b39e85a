"""The size of a decoder and the work that it does, from its configuration alone."""

from megazero.config.model import ModelConfig


def block_matrix_elements(config: ModelConfig) -> int:
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_size
    mlp = (3 if config.gated_mlp else 2) * config.ffn_hidden_size
    return config.hidden_size * (attention + mlp)


def keys_seen(window: int | None, seq_length: int) -> float:
    """By the average query. Causal attention counts as half of a full one."""
    reach = min(window or seq_length, seq_length)
    return reach - reach**2 / (2 * seq_length)


def block_flops(config: ModelConfig, seq_length: int) -> float:
    """Of the average block, for a token, forward and backward."""
    windows = map(config.window_of, range(config.num_layers))
    keys = sum(keys_seen(window, seq_length) for window in windows) / config.num_layers
    return 6 * (block_matrix_elements(config) + 2 * config.num_heads * config.head_size * keys)


def output_flops(config: ModelConfig) -> int:
    return 6 * config.hidden_size * config.vocab_size


def flops_per_token(config: ModelConfig, seq_length: int, matrices: int | None = None) -> float:
    """`matrices` counts the elements of all blocks' matrices, which a user's model may change."""
    usual = config.num_layers * block_matrix_elements(config)
    more = 0 if matrices is None else 6 * (matrices - usual)
    if config.lora_rank:  # A frozen matrix has no gradient, which is a third of its work.
        more -= 2 * usual + output_flops(config) // 3
    return config.num_layers * block_flops(config, seq_length) + more + output_flops(config)
