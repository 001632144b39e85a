import pytest
import torch

from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from tests.kernels.compiling import compiling


@pytest.fixture(params=[torch_kernels, triton_kernels], ids=["torch", "triton"])
def kernels(request):
    return request.param()


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="package", autouse=True)
def finish_compiling(request, tmp_path_factory):
    """Compiling takes longer than all the other tests here, so it starts with the first of them."""
    if any("compiled" in item.fixturenames for item in request.session.items):
        with compiling(tmp_path_factory.mktemp("claims")) as finish:
            yield finish
    else:
        yield None


@pytest.fixture(scope="package")
def compiled(finish_compiling):
    return finish_compiling()
