"""Refuses a run that this machine cannot possibly hold, before it tries and fills the memory.

Each figure is a lower bound, so no run that fits is refused. `megazero plan` has the estimates.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megazero.config.run import RunConfig
from megazero.config.size_limits import (
    expert_parameters,
    length_flags,
    matrix_parameters,
    model_flags,
)
from megazero.errors import UsageError

_GIB = 2**30
_LARGEST_GPU = 1024 * _GIB  # Asking the device would start CUDA in the launcher.
_RANK_BYTES = 100 * 2**20  # A process that has loaded torch.
_SAMPLE_BYTES = 12  # In the index: a sample's place in the order, its document and its offset.
_TOKEN_BYTES = 28  # In a batch: a token, its label, its position and its mask.
_MICRO_BATCH_BYTES = 2**11  # Its tensors' headers, and its entries in the step's schedule.


def check_capacity(config: RunConfig, *, launched: bool) -> None:
    """`launched`: another launcher has started the ranks, perhaps on many machines."""
    ranks = 1 if launched else config.layout.world_size
    check_local_ranks(ranks)
    if problem := next(_shortfalls(config, ranks, host_memory()), None):
        raise UsageError(problem)


def check_local_ranks(ranks: int) -> None:
    if ranks > (most := host_memory() // _RANK_BYTES):
        raise UsageError(
            f"--nproc, or the product of the parallel sizes, is {ranks} ranks, and the limit that "
            f"this machine's memory sets is {most}; use fewer, or a launcher on several machines"
        )


def host_memory() -> int:
    """With swap, where the system tells."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, IndexError):
        total += 1024 * int(Path("/proc/meminfo").read_text().split("SwapTotal:")[1].split()[0])
    return total


def _shortfalls(config: RunConfig, ranks: int, memory: int) -> Iterator[str]:
    layout, training, length = config.layout, config.training, config.data.seq_length
    batch, limit = training.batch.final_size, f"this machine's {memory / _GIB:,.0f} GiB"

    def excess(size: int, limit: str = limit) -> str:
        return f"at least {size / _GIB:,.0f} GiB, and the limit is {limit}"

    sample = (
        layout.own_length(length) * _TOKEN_BYTES + _MICRO_BATCH_BYTES // layout.micro_batch_size
    )
    if (size := ranks * batch // layout.data * sample) > memory:
        yield (
            f"a batch of --global-batch-size {batch} x --seq-length {length} tokens takes "
            f"{excess(size)}; lower either"
        )
    for flags, samples in _indexed_samples(config):
        if (size := samples * _SAMPLE_BYTES) > memory:
            yield f"{flags} is {samples:,} samples, whose index takes {excess(size)}; use fewer"

    state, activations = _state_bytes(config), _activation_bytes(config)
    if ranks * (state + activations) <= memory:
        return
    import torch  # Only now: a run that is clear of every limit never waits for it.

    if torch.cuda.device_count():
        ranks, memory, limit = 1, _LARGEST_GPU, f"{_LARGEST_GPU // _GIB:,} GiB per GPU"
    if (size := ranks * (state + activations)) > memory:
        what = f"the model ({model_flags(config.model)})"
        if activations > state:
            what = f"--micro-batch-size {layout.micro_batch_size} x --seq-length {length}"
        yield (
            f"training {what} takes {excess(size, limit)}; make it smaller, or see "
            "`megazero plan` for a layout on more GPUs"
        )


def _indexed_samples(config: RunConfig) -> Iterator[tuple[str, int]]:
    data, training = config.data, config.training
    if data.custom or data.chats:  # They have no index of the whole run.
        return
    # Each dataset of a blend has its own index, which is cached before the next is built.
    blends = data.blend or data.train_blend, data.blend or data.valid_blend
    train_sets, valid_sets = (len(blend.prefixes) if blend else 1 for blend in blends)
    if not training.skip_train:
        yield length_flags(training), training.samples // train_sets
    if data.validates and not training.full_validation:
        interval = None if training.skip_train else training.eval_interval
        rounds = 1 + (training.iterations // interval if interval else 0)
        samples = rounds * training.eval_iterations * training.batch.final_size
        flags = f"--eval-iters {training.eval_iterations}, in each of {rounds} evaluations,"
        yield flags, samples // valid_sets


def _state_bytes(config: RunConfig) -> int:
    """The weights, gradients and optimizer state on an average rank's device."""
    model, layout = config.model, config.layout
    rows = max(model.vocab_size, layout.vocab_multiple * layout.tensor)
    routed = len(model.expert_layers) * (model.num_experts or 0) * expert_parameters(model)
    dense = matrix_parameters(replace(model, vocab_size=rows)) - routed
    size = dense * _parameter_bytes(config, layout.zero_size) / layout.tensor
    holders = layout.expert * (layout.tensor if layout.split_experts else 1)
    size += routed * _parameter_bytes(config, max(1, layout.expert_zero_size)) / holders
    return int(size) // layout.pipeline


def _parameter_bytes(config: RunConfig, ranks: int) -> float:
    """On each of the `ranks` that hold a parameter."""
    zero, optimizer = config.layout.zero, config.optimizer
    element, shards = _element_bytes(config), zero.shards_among(ranks)
    copies = optimizer.state_copies(optimizer.kind == "muon") + (element < 4)
    size = 0.0 if zero.offload_param else element / (shards if zero.stage == 3 else 1)
    if not (config.training.skip_train or config.model.lora_rank):
        size += 4 / (shards if zero.stage >= 2 else 1)
        size += 0 if zero.offload_optimizer else 4 * copies / shards
    return size


def _activation_bytes(config: RunConfig) -> int:
    """Of one micro-batch: what one block holds, and what the others keep for backward."""
    model, layout = config.model, config.layout
    block = 4 * model.hidden_size + 2 * model.num_heads * model.head_size
    block += min(model.ffn_hidden_size, model.expert_ffn_size or model.ffn_hidden_size)
    keeps = layout.recompute.granularity != "full" and not config.training.skip_train
    blocks = max(1, model.num_layers // layout.pipeline) if keeps else 1
    tokens = layout.micro_batch_size * layout.own_length(config.data.seq_length)
    return tokens * blocks * block * _element_bytes(config) // layout.tensor


def _element_bytes(config: RunConfig) -> int:
    return 4 if config.precision.dtype == "float32" else 2
