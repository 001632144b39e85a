"""The output layer fused with its cross-entropy, split by vocabulary and cut into chunks of tokens.

A chunk's logits are made, turned into their gradient in place, used and freed. So the full
logits never exist, and nothing is computed twice.
"""

import torch
from torch import Tensor

from megazero.kernels.interface import Kernels
from megazero.kernels.matmul import accumulate_wgrad, matmul
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.context import TensorParallel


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
) -> tuple[Tensor, Tensor | None]:
    """The masked sum of the tokens' losses and, given a `grad_scale`, the gradient of `hidden`.

    The gradients are those of grad_scale * sum; the table's is added to its `main_grad`.
    """
    group, weight = parallel.group, table.param
    (rows,) = table.spec.tp_slices(group.rank, group.size)
    hidden = parallel.gather(hidden)
    targets = labels - rows.start
    losses = torch.empty_like(mask)
    grad = None if grad_scale is None else torch.empty_like(hidden)
    size = chunk_tokens(hidden.device.type)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = matmul(hidden[chunk], weight.T)
        statistics = kernels.logit_statistics(logits, targets[chunk], rows.length)
        log_sum_exp, target_logit = statistics
        if group.size > 1:
            everyone = group.all_gather(statistics)
            log_sum_exp, target_logit = everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
        torch.sub(log_sum_exp, target_logit, out=losses[chunk])
        if grad is not None and grad_scale is not None:
            weights = mask[chunk] * grad_scale
            kernels.logit_gradients(logits, targets[chunk], rows.length, log_sum_exp, weights)
            grad[chunk] = matmul(logits, weight)
            accumulate_wgrad(table, logits.T, hidden[chunk])
        del logits  # Before the next chunk's are made.
    total = (losses * mask).sum(dtype=torch.float64)
    return total, None if grad is None else parallel.reduce(grad)
