"""The size of a decoder and the work that it does, from its configuration alone."""

from megazero.config.model import ModelConfig


def _block_matrix_elements(config: ModelConfig) -> int:
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_size
    mlp = (3 if config.activation == "swiglu" else 2) * config.ffn_hidden_size
    return config.hidden_size * (attention + mlp)


def block_flops(config: ModelConfig, seq_length: int) -> int:
    """For a token, forward and backward. Causal attention counts as half of a full one."""
    return 6 * (_block_matrix_elements(config) + config.num_heads * config.head_size * seq_length)


def output_flops(config: ModelConfig) -> int:
    return 6 * config.hidden_size * config.vocab_size


def flops_per_token(config: ModelConfig, seq_length: int) -> int:
    return config.num_layers * block_flops(config, seq_length) + output_flops(config)
