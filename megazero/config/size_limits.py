"""The limits on a run's size that no single flag decides."""

from collections.abc import Iterator

from megazero.config.limits import MAX_BATCH, MAX_PARAMETERS, MAX_RANKS, MAX_SAMPLES
from megazero.config.model import ModelConfig
from megazero.config.optimization import BatchSchedule
from megazero.config.run import TrainingConfig


def attention_parameters(model: ModelConfig) -> int:
    """Of one block's matrices."""
    hidden, heads, size = model.hidden_size, model.num_heads, model.head_size
    if not (model.kv_lora_rank and model.v_head_dim):
        return 2 * hidden * (heads + model.num_kv_heads) * size
    latent, rotated, values = model.kv_lora_rank, model.rotary_size, model.v_head_dim
    queries = hidden * (model.q_lora_rank or 0) + (model.q_lora_rank or hidden) * heads * size
    keys_and_values = hidden * (latent + rotated) + latent * heads * (size - rotated + values)
    return queries + keys_and_values + heads * values * hidden


def expert_parameters(model: ModelConfig) -> int:
    """Of one routed expert."""
    return (3 if model.gated_mlp else 2) * model.hidden_size * model.expert_ffn_size


def block_parameters(model: ModelConfig, *, active: bool = False) -> int:
    """Of all blocks' matrices. `active` counts only the experts that one token uses."""
    sparse, experts = len(model.expert_layers), model.num_experts or 0
    widths = (model.num_layers - sparse) * model.ffn_hidden_size
    widths += sparse * (model.shared_expert_size or 0)
    routers = sparse * (experts + model.shared_expert_gate)
    routed = sparse * (model.router_topk if active else experts) * expert_parameters(model)
    dense = model.hidden_size * ((3 if model.gated_mlp else 2) * widths + routers)
    return model.num_layers * attention_parameters(model) + dense + routed


def matrix_parameters(model: ModelConfig) -> int:
    """All but the biases and gains."""
    tables = model.vocab_size * (1 if model.tied_embeddings else 2)
    tables += model.max_positions if model.positions == "learned" else 0
    return block_parameters(model) + model.hidden_size * tables


def model_flags(model: ModelConfig) -> str:
    """Those that decide its size."""
    flags = (
        f"--num-layers {model.num_layers} --hidden-size {model.hidden_size} "
        f"--ffn-hidden-size {model.ffn_hidden_size} --num-attention-heads {model.num_heads} "
        f"--kv-channels {model.head_size} --vocab-size {model.vocab_size}"
    )
    if model.num_experts:
        flags += f" --num-experts {model.num_experts} --moe-ffn-hidden-size {model.expert_ffn_size}"
    if model.positions == "learned":
        flags += f" --max-position-embeddings {model.max_positions}"
    return flags


def length_flags(training: TrainingConfig) -> str:
    """Those that decide how many samples a run trains on."""
    budget = training.budget
    if budget.iterations:
        return (
            f"--train-iters {budget.iterations} x --global-batch-size {training.batch.final_size}"
        )
    if budget.samples:
        return f"--train-samples {budget.samples}"
    if budget.epochs:
        return f"--epochs {budget.epochs}"
    return f"--train-tokens {budget.tokens}"


def exceeded_limits(
    world: int | None,
    model: ModelConfig | None,
    batch: BatchSchedule | None,
    training: TrainingConfig | None,
) -> Iterator[str]:
    """Those that no single flag decides. A part that could not be resolved is None."""
    if world and world > MAX_RANKS:
        yield (
            "--tensor-model-parallel-size x --pipeline-model-parallel-size x --data-parallel-size "
            f"x --context-parallel-size is {world:,} ranks, and the limit is {MAX_RANKS:,}"
        )
    if model and (parameters := matrix_parameters(model)) > MAX_PARAMETERS:
        yield (
            f"{model_flags(model)} is a model of {parameters:.3g} parameters, and the limit is "
            f"{MAX_PARAMETERS:.0e}"
        )
    if batch and (size := max(size for _, size in batch.steps)) > MAX_BATCH:
        stepped = training and training.batch_by_tokens
        source = "--step-batch-size-schedule" if stepped else "--global-batch-size"
        yield f"{source} comes to a batch of {size:,} samples, and the limit is {MAX_BATCH:,}"
    elif training and not training.batch.epoch and training.samples > MAX_SAMPLES:
        yield (
            f"{length_flags(training)} is {training.samples:.3g} samples, and the limit of a "
            f"sample index is {MAX_SAMPLES:.0e}; state the run's real length"
        )
