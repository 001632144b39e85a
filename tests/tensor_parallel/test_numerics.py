import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megazero.config.optimization import LossScaleConfig
from megazero.distributed.group import Group
from megazero.kernels.matmul import accumulate_wgrad, matmul
from megazero.kernels.selection.backends import torch_kernels
from megazero.models.rotary import rotary_table
from megazero.optim.loss_scaler import LossScaler
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec
from megazero.tensor_parallel.context import TensorParallel
from megazero.tensor_parallel.loss import fused_linear_cross_entropy
from megazero.training.job import prepare_job
from megazero.zero.buffer_pool import BufferPool
from tests.training.harness import LLAMA, RUN


def with_main_grad(values):
    sharded = ShardedParam(
        ParamSpec("weight", values.shape, split_dim=0), torch.nn.Parameter(values)
    )
    sharded.main_grad = torch.full(values.shape, torch.nan)
    return sharded


def test_bf16_gradients_accumulate_in_fp32():
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    sharded = with_main_grad(one.clone())
    for _ in range(512):
        accumulate_wgrad(sharded, one, one)
        sharded.add_gradient(one)
        sharded.add_rows(torch.tensor([0]), one)
    assert sharded.main_grad.item() == 3 * 512  # bf16 would stick at 256.


@pytest.mark.parametrize("onednn", [False, True])
def test_both_cpu_libraries_give_the_products(onednn, monkeypatch):
    monkeypatch.setattr("megazero.kernels.matmul._mkl_lags", lambda: onednn)
    x, weight, grad, bias = map(torch.randn, [(130, 257), (301, 257), (130, 301), (301,)])
    sharded = with_main_grad(weight)
    for _ in range(2):
        accumulate_wgrad(sharded, grad.T, x)
    found = matmul(x, weight.T, bias), matmul(grad, weight), sharded.main_grad
    x, weight, grad = x.double(), weight.double(), grad.double()
    for got, want in zip(found, (x @ weight.T + bias, grad @ weight, 2 * grad.T @ x), strict=True):
        assert got.is_contiguous()
        assert (got - want).norm() < 1e-6 * want.norm()


def test_a_bf16_model_rotates_late_positions_by_their_exact_angles():
    model = prepare_job(f"{RUN} {LLAMA} --kv-channels 64".split()).config.model
    angles = torch.arange(2048.0).double()[:, None] / 10000 ** (torch.arange(32.0).double() / 32)
    x = torch.cat([torch.ones(1, 2048, 1, 32), torch.zeros(1, 2048, 1, 32)], -1).bfloat16()
    cos, sin = rotary_table(model.rotary_size, model.rotary_base, None, 2048)
    rotated = torch_kernels().rope(x, cos[None], sin[None], False)[0, :, 0]
    assert (rotated - torch.cat([angles.cos(), angles.sin()], -1)).abs().max() <= 2**-9 + 1e-7
    assert not torch.equal(rotated[256], rotated[257])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_fused_output_layer_equals_cross_entropy_and_never_has_all_logits():
    torch.manual_seed(0)
    tokens, vocabulary = 1100, 101
    hidden, table = (
        torch.randn(tokens, 8, requires_grad=True),
        with_main_grad(torch.randn(vocabulary, 8)),
    )
    labels, mask = torch.randint(vocabulary, (tokens,)), (torch.rand(tokens) < 0.7).float()
    parallel = TensorParallel(Group.alone(), False, torch.float32, torch.device("cpu"))
    with LargestTensor() as largest:
        loss, grad = fused_linear_cross_entropy(
            hidden, table, labels, mask, torch.tensor(0.25), parallel, torch_kernels()
        )
    wanted = (F.cross_entropy(hidden @ table.param.T, labels, reduction="none") * mask).sum()
    (0.25 * wanted).backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-6)
    assert (grad - hidden.grad).norm() < 1e-5 * hidden.grad.norm()
    assert (table.main_grad - table.param.grad).norm() < 1e-5 * table.param.grad.norm()
    assert largest.elements < tokens * vocabulary / 4


def test_borrowed_memory_is_reused_only_after_its_last_view_has_gone():
    pool = BufferPool(torch.device("cpu"))
    first = pool.empty(2**20, torch.float32)
    address, view = first.data_ptr(), first[:4].fill_(7)
    del first
    second = pool.empty(2**20, torch.float32).fill_(0)
    assert view.tolist() == [7] * 4
    del view
    assert pool.empty(2**21, torch.bfloat16).data_ptr() == address != second.data_ptr()
    assert address % 64 == 0


def test_the_loss_scale_follows_megatrons_hysteresis():
    scaler = LossScaler(LossScaleConfig(initial=16, minimum=4, window=2, hysteresis=2))
    scales = []
    for overflowed in (True, True, False, True, True, False, False, True, True):
        scaler.update(overflowed)
        scales.append(scaler.scale)
    assert scales == [16, 8, 8, 4, 4, 4, 8, 8, 4]
