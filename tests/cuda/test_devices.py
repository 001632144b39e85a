"""Which GPU a rank takes, and the state in which CUDA starts."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist  # noqa: TID251

import megazero
from megazero.config.environment import node_folder
from megazero.distributed.devices import local_device
from megazero.training.job import prepare_job
from megazero.training.loop import train
from tests.cuda import card
from tests.cuda.runs import run_function, run_python

MODEL = "--num-layers 1 --hidden-size 32 --num-attention-heads 2 --kernel-backend torch"
RUN = (
    f"{MODEL} --seq-length 512 --micro-batch-size 1 --train-iters 1 --lr 1 --eval-iters 0 "
    "--mock-data --vocab-size 128"
)
OLD_DRIVER = {"STAND_IN_OLD_DRIVER": 1}
NO_LOCAL_RANK = {"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None}


@pytest.mark.parametrize(
    ("words", "ranks"), [(f"pretrain {RUN}", None), (f"verify {MODEL}", 1), ("doctor", None)]
)
def test_a_command_refuses_gpus_on_which_cuda_does_not_start(words, ranks):
    command = "-m", "megazero", *words.split()
    run = run_python(*command, ranks=ranks, environment=OLD_DRIVER, check=False)
    assert run.statuses == [2]
    assert run.stderr.count("driver on your system is too old") == 1
    assert "set CUDA_VISIBLE_DEVICES= to run on the CPU" in run.stderr


@pytest.mark.parametrize("more", [{}, {"PYTORCH_NVML_BASED_CUDA_CHECK": 1}])
def test_a_script_is_refused_too(more):
    run = run_function(megazero.init_distributed, environment=OLD_DRIVER | more, check=False)
    assert "UsageError: CUDA does not start" in run.stderr


@pytest.mark.parametrize(
    "machine", [OLD_DRIVER | {"CUDA_VISIBLE_DEVICES": ""}, {"STAND_IN_GPUS": 0}]
)
def test_the_cpu_is_used_when_asked_for_or_alone(machine):
    assert run_function(local_device, environment=machine).values == [torch.device("cpu")]


def join(chosen=(), backend=None, own_group=False):
    if chosen:
        torch.cuda.set_device(chosen[int(os.environ["RANK"])])
    if own_group:
        dist.init_process_group(backend)
    megazero.init_distributed(backend)
    topology = megazero.Topology()
    topology.world.all_gather_object(None)  # Nobody ends before all have joined.
    return topology.device.index, card.current_device()


@pytest.mark.parametrize(
    ("chosen", "variables", "own_group"), [((3, 0), NO_LOCAL_RANK, True), ((5, 4), {}, False)]
)
def test_a_script_keeps_the_gpu_that_it_chose(chosen, variables, own_group):
    run = run_function(join, chosen, "nccl", own_group, ranks=2, environment=variables)
    assert run.values == [(index, index) for index in chosen]
    assert run.cards == sorted(chosen)


def join_bound_to(chosen):
    dist.init_process_group(device_id=torch.device("cuda", chosen[int(os.environ["RANK"])]))
    return join()


def test_a_script_keeps_the_gpu_that_it_bound_its_group_to():
    run = run_function(join_bound_to, (3, 2), ranks=2, environment=NO_LOCAL_RANK)
    assert run.values == [(3, 3), (2, 2)]


@pytest.mark.parametrize("own_gpu", [False, True])
def test_each_task_of_srun_takes_a_gpu_whether_it_sees_all_or_only_its_own(own_gpu):
    def task(rank):
        return dict.fromkeys(("RANK", "WORLD_SIZE", *NO_LOCAL_RANK)) | {
            **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), rank),
            **dict.fromkeys(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), 2),
            "SLURM_NODEID": 0,
            "CUDA_VISIBLE_DEVICES": 6 + rank if own_gpu else "6,7",
        }

    run = run_function(join, ranks=2, environment=task)
    assert run.cards == [6, 7]
    assert [record["size"] for record in run.trace(7, "communicator")] == [2]


@pytest.mark.parametrize(
    ("variables", "own_group"), [(NO_LOCAL_RANK, True), ({"CUDA_VISIBLE_DEVICES": 4}, False)]
)
def test_two_ranks_on_one_gpu_are_refused_under_nccl(variables, own_group):
    run = run_function(join, (), None, own_group, ranks=2, environment=variables, check=False)
    assert all(run.statuses)
    assert run.stderr.count("UsageError: ranks 0 and 1 share one GPU") == 1


def test_two_ranks_on_one_gpu_get_a_notice_under_gloo():
    run = run_function(join, (), "gloo", ranks=2, environment={"STAND_IN_GPUS": 1})
    assert run.values == [(0, 0)] * 2
    assert run.stderr.count("megazero: ranks 0 and 1 share one GPU") == 1


def train_in_a_container():
    torch.backends.cuda.matmul.allow_tf32 = True  # As the variable does, when torch loads.
    job = prepare_job(RUN.split())
    left = [name for name in os.environ if "TF32" in name or "MAX_CONNECTIONS" in name]
    in_time = not card.cuda_has_started()
    train(job)
    from triton import knobs

    return left, in_time, torch.backends.cuda.matmul.allow_tf32, Path(knobs.cache.dir)


def test_a_run_has_no_tf32_all_hardware_queues_and_its_nodes_cache():
    variables = {
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": 1,
        "NVIDIA_TF32_OVERRIDE": 1,
        "CUDA_DEVICE_MAX_CONNECTIONS": 1,
        "NCCL_P2P_DISABLE": 1,
        "TRITON_CACHE_DIR": None,
    }
    run = run_function(train_in_a_container, environment=variables)
    assert run.values == [([], True, False, node_folder() / "triton")]
    (shown,) = (line for line in run.stdout.splitlines() if "environment:" in line)
    assert "NCCL_P2P_DISABLE=1" in shown


def wrap_a_model():
    torch.backends.cuda.matmul.allow_tf32 = True
    megazero.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 2})
    return torch.backends.cuda.matmul.allow_tf32, os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]


def test_a_script_keeps_its_settings_and_is_told_of_the_single_queue():
    run = run_function(wrap_a_model, ranks=2, environment={"CUDA_DEVICE_MAX_CONNECTIONS": 1})
    assert run.values == [(True, "1")] * 2
    assert (run.stdout + run.stderr).count("unset CUDA_DEVICE_MAX_CONNECTIONS=1") == 1
