"""Check the matmuls that have no rival to fall back on.

One adds 16-bit operands' product to an fp32 weight gradient, and the other runs the experts. A
fault in either would not crash a run, only spoil it.
"""

from collections.abc import Callable

import torch

from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels import matmul
from megazero.kernels.grouped_matmul import Groups, grouped_matmul, write_grouped_wgrad
from megazero.kernels.selection import trial
from megazero.kernels.selection.workload import Workload
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec

# Products of whole numbers this small sum exactly in fp32, in any order, but not in 16 bits.
LARGEST = 64
TOKENS = 1024


def check_wgrad(workload: Workload, device: torch.device, group: Group) -> None:
    """Every member of the group calls this, and all refuse the run if it is wrong on any."""
    if workload.model is None or workload.dtype == torch.float32:
        return
    width, dtype = workload.model.hidden_size, workload.dtype
    name = str(dtype).removeprefix("torch.")
    _require(
        lambda: _problem((-(-width // workload.tensor_size), width), dtype, device),
        f"torch.addmm with {name} inputs and an fp32 output, which makes every weight gradient,",
        group,
    )
    if workload.model.num_experts:
        what = "the grouped matmul, which runs the experts,"
        _require(lambda: _grouped_problem(width, dtype, device), what, group)


def _require(problem_of: Callable[[], str | None], what: str, group: Group) -> None:
    try:
        problem = problem_of()
    except Exception as error:
        problem = trial.describe(error)
    for rank, found in enumerate(group.all_gather_object(problem)):
        if found is not None:
            raise UsageError(
                f"{what} fails its check on rank {rank} with torch {torch.__version__}: "
                f"{found}; use another build of PyTorch or another card, or train in fp32"
            )


def _grouped_problem(width: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Its three forms, on groups that are empty or lie off the edges of tiles."""
    generator, sizes = torch.Generator(device).manual_seed(0), [0, 131, 1, 0, 380, 0]
    x, grad, matrices = (
        torch.randint(-1, 2, shape, generator=generator, device=device).to(dtype)
        for shape in ((sum(sizes), width), (sum(sizes), 128), (len(sizes), 128, width))
    )
    groups = Groups(torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32), sizes)
    pieces = list(
        zip(x.float().split(sizes), grad.float().split(sizes), matrices.float(), strict=True)
    )
    expected = [
        torch.cat([rows @ matrix.T for rows, _, matrix in pieces]),
        torch.cat([rows @ matrix for _, rows, matrix in pieces]),
        torch.stack([left.T @ right for right, left, _ in pieces]),
    ]
    results = [grouped_matmul(x, matrices.mT, groups), grouped_matmul(grad, matrices, groups)]
    results.append(torch.full_like(expected[2], torch.nan))
    write_grouped_wgrad(grad, x, groups, results[2], False)
    return trial.mismatch(results, expected)


def _problem(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> str | None:
    generator = torch.Generator(device).manual_seed(0)
    weight = ShardedParam.declare(ParamSpec("check", shape), 1, dtype, device)
    # A step's first write must replace what the buffer holds, even NaN.
    weight.main_grad = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
    expected = torch.zeros_like(weight.main_grad)
    for write in ("replacing a gradient (beta=0)", "adding to a gradient (beta=1)"):
        grad, x = (
            torch.randint(-LARGEST, LARGEST + 1, (TOKENS, n), generator=generator, device=device)
            for n in shape
        )
        matmul.accumulate_wgrad(weight, grad.to(dtype).T, x.to(dtype))
        expected += grad.float().T @ x.float()
        if problem := trial.mismatch([weight.main_grad], [expected]):
            return f"when {write}, {problem}"
    return None
