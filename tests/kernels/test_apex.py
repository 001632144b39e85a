"""Against NVIDIA's apex where it is installed, and otherwise a stand-in with its signatures."""

import importlib
import sys

import pytest
import torch

from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels import apex
from megazero.kernels.selection.backends import apex_backend
from megazero.kernels.selection.choice import candidate_backends, choose_among, choose_kernels
from tests.kernels import oracle
from tests.kernels.oracle import DEVICE, assert_matches, normal
from tests.kernels.test_optimizer import assert_skips
from tests.kernels.workloads import workload

ADAM = """
import torch

def multi_tensor_adam_capturable(
    chunk_size, noop_flag, tensor_lists, lr, beta1, beta2, epsilon, step, mode, bias_correction,
    weight_decay, inv_scale,
):
    assert noop_flag.dtype == step.dtype == torch.int32 and step.numel() == 1
    assert lr.dtype == inv_scale.dtype == torch.float32
    assert chunk_size == 65536 and mode == bias_correction == 1
    for g, p, m, v in zip(*tensor_lists, strict=True) if noop_flag != 1 else ():
        g *= inv_scale
        m.copy_(beta1 * m + (1 - beta1) * g)
        v.copy_(beta2 * v + (1 - beta2) * g * g)
        root = (v / (1 - beta2 ** int(step))).sqrt() + epsilon
        p -= lr * (m / (1 - beta1 ** int(step)) / root + weight_decay * p)
"""
NORMS = """
import torch.nn.functional as F

def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6):
    assert input.dtype == weight.dtype == bias.dtype
    return F.layer_norm(input, normalized_shape, weight, bias, eps)

def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6):
    assert input.dtype == weight.dtype
    return F.rms_norm(input, normalized_shape, weight, eps)
"""
REAL = apex.is_installed()


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for name in list(sys.modules):
        if not REAL and name.split(".")[0] in ("apex", *apex.EXTENSIONS):
            del sys.modules[name]


@pytest.fixture
def backend(install):
    if not REAL:
        norms = "apex/normalization/fused_layer_norm.py"
        install({"amp_C.py": ADAM, "fused_layer_norm_cuda.py": "", norms: NORMS})
    return apex_backend().implementations


def choose_apex():
    shapes = workload()
    settings = {"required": "apex", "deterministic": True, "previous": {}, "group": Group.alone()}
    loaders = candidate_backends("apex", shapes, True)
    del loaders["triton"]  # Slow on the CPU, and tested elsewhere.
    return choose_among(loaders, shapes, DEVICE, **settings)


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_its_norms_match_their_definitions(backend, rms, biased):
    rest = normal(101), normal(101) if biased else None, 1e-3, rms
    assert_matches(backend["add_norm"], oracle.add_norm, *normal(2, 9, 101), *rest, None, False)


def test_its_adam_skips_without_a_host_read(backend):
    assert_skips(backend["adamw"])


def test_by_name_it_takes_what_it_has_and_says_what_it_lacks(backend, monkeypatch):
    monkeypatch.setattr(apex, "LONGEST_TENSOR", 5000)
    choice = choose_apex()
    taken = [op for op, name in choice.names.items() if name == "apex"]
    assert taken == ["norm", "add_norm", "adamw"]
    assert "apex has no attention, bias_dropout_add" in choice.notices[-1]
    assert "apex" in candidate_backends("auto", workload(), False)


@pytest.mark.skipif(REAL, reason="NVIDIA's apex is installed")
def test_the_apex_on_pypi_is_never_imported(install):
    install({"apex/__init__.py": "raise SystemExit('a toolkit for web applications')"})
    assert "apex" not in candidate_backends("auto", workload(), False)
    with pytest.raises(UsageError, match="the apex on PyPI is an unrelated package"):
        choose_apex()


def test_on_the_cpu_it_is_refused():
    cpu = torch.device("cpu")
    with pytest.raises(UsageError, match="apex needs a GPU"):
        choose_kernels("apex", workload(), cpu, deterministic=False, group=Group.alone())
