"""Where a run ends, given how far it has come."""

from dataclasses import replace

from megazero.config.run import TrainingConfig


def from_progress(
    training: TrainingConfig, seq_length: int, *, iteration: int, samples: int, tokens: int
) -> TrainingConfig:
    """`training`, as its flags gave it, for a run that has consumed this much.

    Earlier iterations may have had another batch size or sequence length, so what is left of the
    budget is counted from here. If nothing is left, the run ends at or before `iteration`.
    """
    batch, budget, ends = training.batch, training.budget, []
    if training.batch_by_tokens and (shift := samples - tokens // seq_length):
        sizes = {max(0, start + shift) if start else 0: size for start, size in batch.steps}
        batch = replace(batch, steps=tuple(sizes.items()))
    if budget.iterations:
        ends.append(budget.iterations)
    if budget.samples and training.batch_by_tokens:
        ends.append(iteration + batch.iterations_to(budget.samples, samples))
    elif budget.samples:  # Except under a step schedule, Megatron drops a last batch that is short.
        ends.append(iteration + max(0, batch.iterations_to(budget.samples + 1, samples) - 1))
    if budget.epochs and batch.epoch:
        ends.append(iteration + batch.iterations_to(budget.epochs * batch.epoch, samples))
    if budget.tokens:
        left = -(-(budget.tokens - tokens) // seq_length)
        ends.append(iteration + batch.iterations_to(samples + left, samples))
    return replace(training, batch=batch, iterations=min(ends, default=training.iterations))
