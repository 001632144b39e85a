"""The gradient norm and AdamW over ranges of flat buffers, in PyTorch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megazero.kernels.interface import AdamSettings, Ranges

# The CPU's norm keeps one running sum a vector lane, which is accurate only over short rows.
NORM_ROW = 1024


def _cpu_sum_squares(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if len(x) <= 16 * NORM_ROW:
        return x.square().sum()
    rows, rest = x.tensor_split([len(x) - len(x) % NORM_ROW])
    return (
        torch.cat([torch.linalg.vector_norm(rows.view(-1, NORM_ROW), dim=1), rest]).square().sum()
    )


def sum_squares(flat: Tensor, ranges: Ranges) -> Tensor:
    if not ranges:
        return flat.new_zeros(0, dtype=torch.float32)
    parts = [flat[start:stop] for start, stop in ranges]
    if flat.is_cpu:
        return torch.stack([_cpu_sum_squares(part) for part in parts])
    wide = torch.promote_types(flat.dtype, torch.float32)
    return torch.stack(torch._foreach_norm(parts, 2, dtype=wide)).square()


def ranges_by_settings(
    ranges: Ranges, settings: Sequence[AdamSettings | None]
) -> dict[AdamSettings, list[int]]:
    """The indices of the ranges that have something to update."""
    groups = defaultdict(list)
    for index, ((start, stop), own) in enumerate(zip(ranges, settings, strict=True)):
        if own is not None and stop > start:
            groups[own].append(index)
    return groups


def views(flat: Tensor, ranges: Ranges, indices: list[int]) -> list[Tensor]:
    return [flat[slice(*ranges[index])] for index in indices]


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    half: Tensor | None,
    ranges: Ranges,
    settings: Sequence[AdamSettings | None],
    steps: Tensor,
    grad_divisor: Tensor,
    skip: Tensor,
) -> None:
    if master.is_cpu and skip.item():  # Here the host is the device, and reading waits for nothing.
        return
    for own, indices in ranges_by_settings(ranges, settings).items():
        weights = views(master, ranges, indices)
        torch._fused_adamw_(
            weights,
            views(grad, ranges, indices),
            views(exp_avg, ranges, indices),
            views(exp_avg_sq, ranges, indices),
            [],
            [steps[index] for index in indices],
            lr=own.learning_rate,
            beta1=own.beta1,
            beta2=own.beta2,
            weight_decay=own.weight_decay,
            eps=own.epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=grad_divisor,
            found_inf=skip,
        )
        if half is not None:
            # After a skipped step on a GPU, this writes the values that are already there.
            torch._foreach_copy_(views(half, ranges, indices), weights)
