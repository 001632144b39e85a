"""The output layer fused with its cross-entropy, split by vocabulary and cut into chunks of tokens.

A chunk's logits are made, turned into their gradient in place, used and freed. So the full
logits never exist, and nothing is computed twice.
"""

from dataclasses import replace

import torch
from torch import Tensor

from megazero.kernels.interface import Kernels
from megazero.kernels.matmul import accumulate_wgrad, matmul
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.overlap import gather_matmul


def chunk_tokens(device_type: str) -> int:
    """Enough that the weight's gradient is not bound by memory traffic; on a CPU, few for cache."""
    return 256 if device_type == "cpu" else 2048


@torch.no_grad()
def fused_linear_cross_entropy(
    hidden: Tensor,
    table: ShardedParam,
    labels: Tensor,
    mask: Tensor,
    grad_scale: Tensor | None,
    parallel: TensorParallel,
    kernels: Kernels,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The masked sum of the tokens' losses and, given a `grad_scale`, the gradient of `hidden`.

    The gradients are those of grad_scale * sum; the table's is added to its `main_grad`. With
    a `softcap`, a logit z counts as softcap * tanh(z / softcap).
    """
    group, weight = parallel.group, table.param
    (rows,) = table.spec.tp_slices(group.rank, group.size)
    # A chunk is the same rows of every rank's tokens. So each has collectives of its own, which
    # run beside the matmuls of its neighbours.
    slices = parallel.token_slices
    size = -(-chunk_tokens(hidden.device.type) // slices)
    pieces = hidden.split(size)
    targets = _in_chunks(labels - rows.start, slices, size)
    masks = _in_chunks(mask, slices, size)
    losses, grads = [], []
    logits, x = gather_matmul(parallel, pieces[0], weight.T)
    for index, (target, weights) in enumerate(zip(targets, masks, strict=True)):
        if index:
            logits = matmul(x, weight.T)
        if softcap:
            squashed = logits.div_(softcap).tanh_()
            logits = squashed * softcap
        statistics = kernels.logit_statistics(logits, target, rows.length)
        log_sum_exp, target_logit = statistics
        if group.size > 1:
            everyone = group.all_gather(statistics)
            log_sum_exp, target_logit = everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
        following = parallel.start_gather(pieces[index + 1]) if index + 1 < len(pieces) else None
        losses.append(log_sum_exp - target_logit)
        if grad_scale is not None:
            kernels.logit_gradients(logits, target, rows.length, log_sum_exp, weights * grad_scale)
            if softcap:
                torch.ops.aten.tanh_backward(logits, squashed, grad_input=logits)
            grad, reducing = parallel.start_reduce(matmul(logits, weight))
            grads.append(grad)
            accumulate_wgrad(table, logits.T, x)
            reducing.wait()
        del logits  # Before the next chunk's are made.
        if softcap:
            del squashed
        if following:
            x, gathering = following
            gathering.wait()
    total = (torch.cat(losses) * torch.cat(masks)).sum(dtype=torch.float64)
    return total, torch.cat(grads) if grads else None


@torch.no_grad()
def sparse_linear_cross_entropy(
    scored: Tensor,
    hidden: Tensor,
    table: ShardedParam,
    labels: Tensor,
    mask: Tensor,
    grad_scale: Tensor | None,
    parallel: TensorParallel,
    kernels: Kernels,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The same, with logits only for the tokens that `scored` lists. The others have no loss."""
    # Sequence-parallel ranks would hold unequal shares of those, so each takes all of them.
    whole, unsplit = parallel.gather(hidden), replace(parallel, sequence_parallel=False)
    total, grad = fused_linear_cross_entropy(
        whole[scored], table, labels[scored], mask[scored], grad_scale, unsplit, kernels, softcap
    )
    if grad is None:
        return total, None
    return total, parallel.own_tokens(torch.zeros_like(whole).index_copy_(0, scored, grad))


def _in_chunks(per_token: Tensor, slices: int, size: int) -> list[Tensor]:
    return [chunk.flatten() for chunk in per_token.view(slices, -1).split(size, dim=1)]
