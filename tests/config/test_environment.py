"""What a process inherits: harmful variables, compile caches and the limit on open files."""

import os
import resource
import socket
import stat
import tempfile
from pathlib import Path

import pytest
import torch

from megazero.config.environment import (
    node_folder,
    raise_open_files_limit,
    use_node_caches,
    variables_in_effect,
)
from tests.metrics.runs import lines_with, run
from tests.ranks import run_ranks

HARMFUL = (
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "NVIDIA_TF32_OVERRIDE",
    "CUDA_DEVICE_MAX_CONNECTIONS",
)


@pytest.fixture
def variables(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path / "home")})
    return os.environ


def test_a_run_names_each_variable_that_it_ignores_once(tmp_path):
    output = run(tmp_path, ranks=2, environment=dict.fromkeys(HARMFUL, "1"))
    assert [line.split()[1] for line in lines_with("is ignored", output)] == [
        f"{name}=1" for name in HARMFUL
    ]


def test_only_variables_that_steer_a_run_are_shown(variables):
    variables |= {"NCCL_ALGO": "Ring", "NCCL_VERSION": "2", "CUDA_LAUNCH_BLOCKING": "1", "A": "b"}
    assert variables_in_effect() == "CUDA_LAUNCH_BLOCKING=1 NCCL_ALGO=Ring"


def test_compile_caches_are_private_to_a_user_and_a_node(variables, tmp_path, monkeypatch):
    variables["TORCHINDUCTOR_CACHE_DIR"] = f"{tmp_path}/torchinductor_me"  # PyTorch's own doing.
    use_node_caches()
    here = node_folder()
    assert Path(variables["TRITON_CACHE_DIR"]).parent == here
    assert Path(variables["TORCHINDUCTOR_CACHE_DIR"]).parent == here
    assert here.parent.parent == tmp_path
    assert stat.S_IMODE(here.parent.stat().st_mode) == 0o700
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    assert node_folder() != here


@pytest.mark.parametrize("name", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_the_users_own_caches_are_kept(variables, name):
    variables |= {name: "/mine", "TORCHINDUCTOR_CACHE_DIR": "/mine/too"}
    before = dict(variables)
    use_node_caches()
    assert variables == before


@pytest.mark.parametrize("spoil", ["open to all", "a link"])
def test_a_folder_that_others_could_fill_is_not_used(variables, tmp_path, spoil):
    folder = node_folder().parent
    if spoil == "a link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        folder.chmod(0o777)
    assert node_folder() == tmp_path / "home/megazero/nodes" / socket.gethostname()


def limits_after_raising():
    seen = []
    for ranks, hard, launcher in (
        (8, 4096, ""),
        (500, 4096, ""),
        (500, 4096, "x"),
        (600, 1100, ""),
    ):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        os.environ.pop("TORCHELASTIC_RUN_ID", None)
        os.environ |= {"TORCHELASTIC_RUN_ID": launcher} if launcher else {}
        shortfall = raise_open_files_limit(ranks)
        seen.append((resource.getrlimit(resource.RLIMIT_NOFILE)[0], shortfall))
    return seen


def test_the_limit_on_open_files_is_raised_or_else_named():
    small, large, under_torchrun, capped = run_ranks(1, limits_after_raising)[0]
    assert (small, large) == ((1024, None), (4096, None))
    assert "torchrun may have 1024; run `ulimit -Sn hard`" in under_torchrun[1]
    assert (
        "600 ranks need about 1328 open files where they meet, and the limit is 1100" in capped[1]
    )


def limit_after_joining():
    import megazero

    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 4096))
    torch.set_float32_matmul_precision("high")
    megazero.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 2})
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0], torch.get_float32_matmul_precision()


def test_a_script_gets_a_higher_limit_and_keeps_its_tf32():
    assert run_ranks(2, limit_after_joining) == [(528, "high")] * 2
