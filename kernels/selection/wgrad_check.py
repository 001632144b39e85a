"""Check the matmul that adds 16-bit operands' product to an fp32 weight gradient.

It has no rival to fall back on, and a fault in it would not crash a run, only spoil it.
"""

import torch

from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels import matmul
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
    width = workload.model.hidden_size
    try:
        problem = _problem((-(-width // workload.tensor_size), width), workload.dtype, device)
    except Exception as error:
        problem = trial.describe(error)
    for rank, found in enumerate(group.all_gather_object(problem)):
        if found is not None:
            dtype = str(workload.dtype).removeprefix("torch.")
            raise UsageError(
                f"torch.addmm with {dtype} inputs and an fp32 output, which makes every weight "
                f"gradient, fails its check on rank {rank} with torch {torch.__version__}: "
                f"{found}; use another build of PyTorch or another card, or train in fp32"
            )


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
