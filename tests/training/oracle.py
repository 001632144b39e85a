"""transformers' models, trained in one process of plain PyTorch."""

import copy

import torch
import torch.nn.functional as F

from megazero.diagnostics.verify import Step
from tests.training.harness import LENGTH, VOCABULARY, global_batch

# An original length of 16 puts rotary pairs before, inside and after YaRN's blend.
_YARN = {"rope_type": "yarn", "rope_theta": 30.0, "factor": 8.0, "beta_fast": 1.5, "beta_slow": 0.5}
_YARN |= {"original_max_position_embeddings": 16}
_GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 3, "final_logit_softcapping": 1.5}
# Each has all that sets it apart, at sizes at which that shows. Token 0 pads Gemma's input.
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 5, "hidden_act": "gelu", "pad_token_id": 7}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
        | {"rope_parameters": _YARN | {"truncate": False, "mscale": 1.5, "mscale_all_dim": 0.5}},
    ),
    "qwen3": ("qwen3", {"rope_parameters": _YARN, "hidden_act": "quick_gelu"}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 0.4}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"sliding_window_pattern": 3, "rope_theta": 90.0, "rope_local_base_freq": 20.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
}
# Twelve experts, so that two or three ranks can divide them, in one wave or two.
MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 12, "sliding_window": 5}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
        | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 6}
        | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 1}
        | {"q_lora_rank": 10, "kv_lora_rank": 14, "qk_nope_head_dim": 4, "v_head_dim": 6}
        | {"qk_rope_head_dim": 8, "num_key_value_heads": 12}
        | {"rope_parameters": _YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}},
    ),
}


def tiny_model(style, *, tied=True, layers=7, kv_heads=6, positions=LENGTH + 3):
    import transformers  # Not at the top: the ranks import this module, and it takes seconds.

    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "tie_word_embeddings": tied}
    shared |= {"bos_token_id": None, "eos_token_id": None}
    if style == "gpt2":
        sizes = {"n_layer": layers, "n_embd": 24, "n_head": 12, "n_positions": positions}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **shared))
    elif style != "llama":
        kind, own = (FAMILIES | MIXTURES)[style]
        sizes = {"hidden_size": 24, "intermediate_size": 36, "num_attention_heads": 12}
        sizes |= {"num_key_value_heads": kv_heads, "head_dim": 8, "max_position_embeddings": 128}
        settings = sizes | shared | {"num_hidden_layers": layers} | copy.deepcopy(own)
        config = transformers.AutoConfig.for_model(kind, **settings)
        # The others would leave out Gemma 2's soft cap.
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
    else:
        # An original length of 16 puts rotary pairs in each of the scaling's three bands.
        rope = {"rope_type": "llama3", "rope_theta": 30.0, "factor": 8.0}
        rope |= {"low_freq_factor": 0.5, "high_freq_factor": 2.0}
        config = transformers.LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=24,
            intermediate_size=36,
            num_attention_heads=12,
            num_key_value_heads=kv_heads,
            head_dim=8,
            max_position_embeddings=128,
            rope_parameters=rope | {"original_max_position_embeddings": 16},
            **shared,
        )
        model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():  # No bias is 0, and no gain is 1.
            parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer += 0.1 * torch.randn_like(buffer)
    return model.eval()


_LATENT = {
    "q": "q_proj",
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "q_up": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv_up": "kv_b_proj",
}


def in_our_names(model, value):
    """`value(parameter)` for each, fused and transposed as megazero holds them."""
    found = {}

    def add(name, *modules, transpose=False):
        for kind in ("weight", "bias"):
            if getattr(modules[0], kind, None) is not None:
                tensors = [value(getattr(module, kind)) for module in modules]
                if tensors[0] is not None:
                    found[f"{name}.{kind}"] = torch.cat(
                        [t.t() if transpose else t for t in tensors]
                    )

    add("embedding", model.get_input_embeddings())
    if model.lm_head.weight is not model.get_input_embeddings().weight:
        add("output", model.lm_head)
    if model.config.model_type == "gpt2":
        add("positions", model.transformer.wpe)
        add("final_norm", model.transformer.ln_f)
        for number, block in enumerate(model.transformer.h):
            add(f"layers.{number}.attention_norm", block.ln_1)
            add(f"layers.{number}.attention.qkv", block.attn.c_attn, transpose=True)
            add(f"layers.{number}.attention.out", block.attn.c_proj, transpose=True)
            add(f"layers.{number}.mlp_norm", block.ln_2)
            add(f"layers.{number}.mlp.up", block.mlp.c_fc, transpose=True)
            add(f"layers.{number}.mlp.down", block.mlp.c_proj, transpose=True)
        return found
    add("final_norm", model.model.norm)
    for number, block in enumerate(model.model.layers):
        attention, mlp = block.self_attn, block.mlp
        add(f"layers.{number}.attention_norm", block.input_layernorm)
        if hasattr(attention, "kv_b_proj"):
            for ours, theirs in _LATENT.items():
                add(f"layers.{number}.attention.{ours}", getattr(attention, theirs, None))
        else:
            qkv = attention.q_proj, attention.k_proj, attention.v_proj
            add(f"layers.{number}.attention.qkv", *qkv)
        add(f"layers.{number}.attention.out", attention.o_proj)
        add(f"layers.{number}.attention.q_norm", getattr(attention, "q_norm", None))
        add(f"layers.{number}.attention.k_norm", getattr(attention, "k_norm", None))
        if hasattr(block, "pre_feedforward_layernorm"):
            add(f"layers.{number}.post_attention_norm", block.post_attention_layernorm)
            add(f"layers.{number}.mlp_norm", block.pre_feedforward_layernorm)
            add(f"layers.{number}.post_mlp_norm", block.post_feedforward_layernorm)
        else:
            add(f"layers.{number}.mlp_norm", block.post_attention_layernorm)
        name = f"layers.{number}.mlp"
        if hasattr(mlp, "experts"):
            add(f"{name}.router", mlp.gate)
            found[f"{name}.experts.up"] = value(mlp.experts.gate_up_proj).clone()
            found[f"{name}.experts.down"] = value(mlp.experts.down_proj).clone()
            name, mlp = f"{name}.shared", getattr(mlp, "shared_experts", None)
        if mlp is not None:
            add(f"{name}.up", mlp.gate_proj, mlp.up_proj)
            add(f"{name}.down", mlp.down_proj)
    return found


def masked_loss(model, tokens, mask):
    logits = model(tokens[:, :-1]).logits
    losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return (losses * mask.flatten()).sum() / mask.sum()


def train_plainly(model, optimizer="adam", steps=2, clip=1.0, loss_of=None, named=in_our_names):
    """With the settings of the harness's command line."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    if optimizer == "adam":
        update = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
    elif optimizer == "sgd":
        update = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    else:
        update = optimizer
    results = []
    for step in range(steps):
        loss = loss_of(step) if loss_of else masked_loss(model, *global_batch(step))
        loss.backward()
        gradients = named(model, lambda parameter: parameter.grad)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        update.step()
        update.zero_grad()
        results.append(Step(loss.item(), norm.item(), gradients))
    return results
