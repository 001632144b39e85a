"""GPT-2: learned positions, LayerNorm, biases and GELU."""

from typing import Any

from megazero.config.huggingface import HfConfig
from megazero.config.model import Activation, ModelConfig
from megazero.config.values import POSITIVE, PROBABILITY, SIZE, SWITCH
from megazero.errors import UsageError
from megazero.models.spec import ModelSpec

_ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "relu2": "squared_relu",
}
_ALIASES = {  # transformers takes Llama's keys too, and prefers them.
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}


def from_hf(config: HfConfig) -> ModelConfig:
    config.update({own: config[alias] for alias, own in _ALIASES.items() if alias in config})
    config.expect("scale_attn_weights", True)
    config.expect("scale_attn_by_inverse_layer_idx", False)
    config.expect("add_cross_attention", False)
    config.expect("pruned_heads", {})
    hidden, heads = config.read("n_embd", SIZE, 768), config.read("n_head", SIZE, 12)
    if hidden % heads:
        raise UsageError(f"config.json: n_embd {hidden} is not divisible by n_head {heads}")
    dropout = config.read("resid_pdrop", PROBABILITY, 0.1)
    if config.read("embd_pdrop", PROBABILITY, 0.1) != dropout:
        config.notices.append("embd_pdrop has no effect: the embeddings get --hidden-dropout")
    return ModelConfig(
        num_layers=config.read("n_layer", SIZE, 12),
        hidden_size=hidden,
        ffn_hidden_size=config.read("n_inner", SIZE, 4 * hidden),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
        max_positions=config.read("n_positions", SIZE, 1024),
        vocab_size=config.read("vocab_size", SIZE, 50257),
        norm_epsilon=config.read("layer_norm_epsilon", POSITIVE, 1e-5),
        activation=_ACTIVATIONS[config.expect("activation_function", *_ACTIVATIONS)],
        tied_embeddings=config.read("tie_word_embeddings", SWITCH, True),
        attention_dropout=config.read("attn_pdrop", PROBABILITY, 0.1),
        hidden_dropout=dropout,
        init_std=config.read("initializer_range", POSITIVE, 0.02),
    )


def to_hf(model: ModelConfig) -> dict[str, Any]:
    names = (name for name, ours in _ACTIVATIONS.items() if ours == model.activation)
    return {
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_inner": model.ffn_hidden_size,
        "n_head": model.num_heads,
        "n_positions": model.max_positions,
        "vocab_size": model.vocab_size,
        "layer_norm_epsilon": model.norm_epsilon,
        "activation_function": next(names, "gelu_new"),
        "tie_word_embeddings": model.tied_embeddings,
        "attn_pdrop": model.attention_dropout,
        "resid_pdrop": model.hidden_dropout,
        "embd_pdrop": model.hidden_dropout,
        "initializer_range": model.init_std,
    }


NAMES = {
    "embedding": ["transformer.wte"],
    "positions": ["transformer.wpe"],
    "layers.{}.attention_norm": ["transformer.h.{}.ln_1"],
    "layers.{}.attention.qkv": ["transformer.h.{}.attn.c_attn"],
    "layers.{}.attention.out": ["transformer.h.{}.attn.c_proj"],
    "layers.{}.mlp_norm": ["transformer.h.{}.ln_2"],
    "layers.{}.mlp.up": ["transformer.h.{}.mlp.c_fc"],
    "layers.{}.mlp.down": ["transformer.h.{}.mlp.c_proj"],
    "final_norm": ["transformer.ln_f"],
    "output": ["lm_head"],
}
SPEC = ModelSpec(
    model_type="gpt2", from_hf=from_hf, to_hf=to_hf, hf_names=NAMES, hf_transposed=True
)
