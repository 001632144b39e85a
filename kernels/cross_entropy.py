"""The two halves of a vocabulary-parallel cross-entropy in PyTorch."""

import math

import torch
from torch import Tensor

# Rows go in blocks of about this many logits. On the CPU a block stays in the cache between its
# passes; elsewhere the blocks only bound the fp32 temporary.
CPU_BLOCK = 2**18
DEVICE_BLOCK = 2**27


def _row_blocks(logits: Tensor, *per_row: Tensor) -> list[tuple[Tensor, ...]]:
    rows = max(1, (CPU_BLOCK if logits.is_cpu else DEVICE_BLOCK) // logits.shape[1])
    return list(zip(*(x.split(rows) for x in (logits, *per_row)), strict=True))


def _exp_(x: Tensor) -> Tensor:
    """PyTorch's exp is MKL's, which on AMD's processors takes several times as long as exp2."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _own_targets(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: a column that exists, and whether it is the target."""
    index = targets.clamp(0, columns - 1)
    return index.long().unsqueeze(1), (index == targets).unsqueeze(1)


def logit_statistics(logits: Tensor, targets: Tensor, columns: int) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    statistics = logits.new_zeros((2, logits.shape[0], 1), dtype=wide)
    log_sum_exp, target_logit = statistics
    if columns <= 0:
        log_sum_exp.fill_(-torch.inf)
        return statistics.squeeze(2)
    logits = logits[:, :columns]
    peaks = torch.empty_like(log_sum_exp)
    for block, peak, total in _row_blocks(logits, peaks, log_sum_exp):
        peak.copy_(block.amax(1, keepdim=True))
        total.copy_(_exp_(block - peak).sum(1, keepdim=True))
    log_sum_exp.log_().add_(peaks)
    index, own = _own_targets(targets, columns)
    target_logit.copy_(torch.where(own, logits.gather(1, index), 0))
    return statistics.squeeze(2)


def logit_gradients(
    logits: Tensor, targets: Tensor, columns: int, log_sum_exp: Tensor, weights: Tensor
) -> None:
    logits[:, max(columns, 0) :].zero_()
    if columns <= 0:
        return
    logits, log_sum_exp, weights = logits[:, :columns], log_sum_exp[:, None], weights[:, None]
    index, own = _own_targets(targets, columns)
    # Taken apart, so that the 1 comes off a likely target's probability before it is rounded.
    at_target = ((logits.gather(1, index) - log_sum_exp).exp() - own.float()) * weights
    for block, shift, weight in _row_blocks(logits, log_sum_exp, weights):
        if block.dtype == shift.dtype:
            _exp_(block.sub_(shift)).mul_(weight)
        else:
            block.copy_(_exp_(block - shift).mul_(weight))
    logits.scatter_(1, index, at_target.to(logits.dtype))
