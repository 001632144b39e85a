import pytest
import torch

from megazero.kernels.selection.backends import torch_kernels, triton_kernels


@pytest.fixture(params=[torch_kernels, triton_kernels], ids=["torch", "triton"])
def kernels(request):
    return request.param()


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
