import pytest
import torch

from megazero.distributed.group import Group
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.kernels import matmul
from megazero.kernels.selection.wgrad_check import check_wgrad
from tests.kernels.oracle import DEVICE
from tests.kernels.workloads import workload
from tests.ranks import run_ranks


def rounds_to_16_bits(weight, left, right):
    weight.add_gradient((left.float() @ right.float()).bfloat16())


def reads_what_it_should_replace(weight, left, right):
    weight.write(lambda grad, written: grad.mul_(written).add_(left.float() @ right.float()))


def never_adds(weight, left, right):
    weight.main_grad.copy_(left.float() @ right.float())


def is_missing(weight, left, right):
    raise NotImplementedError("no addmm.dtype_out here")


def test_a_sound_matmul_passes(dtype):
    check_wgrad(workload(dtype), DEVICE, Group.alone())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (rounds_to_16_bits, r"beta=0\), it is off the reference by 1\.\de-03"),
        (reads_what_it_should_replace, r"beta=0\), it is off the reference by nan"),
        (never_adds, r"beta=1\), it is off"),
        (is_missing, "NotImplementedError: no addmm"),
    ],
)
def test_a_wrong_one_refuses_the_run_by_name(monkeypatch, fault, reason):
    monkeypatch.setattr(matmul, "accumulate_wgrad", fault)
    with pytest.raises(UsageError, match=f"torch.addmm with bfloat16 inputs.*{reason}"):
        check_wgrad(workload(torch.bfloat16), DEVICE, Group.alone())


def check_with_a_fault_on_rank_one():
    world = Topology().world
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError) as refusal:
        if world.rank == 1:
            patch.setattr(matmul, "accumulate_wgrad", never_adds)
        check_wgrad(workload(torch.bfloat16), torch.device("cpu"), world)
    return str(refusal.value)


def test_a_fault_on_one_rank_stops_them_all():
    first, second = run_ranks(2, check_with_a_fault_on_rank_one)
    assert first == second and "on rank 1" in first
