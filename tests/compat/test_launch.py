"""`megazero launch`: real jobs on loopback, and what its flags select."""

import json
import os
import subprocess
import sys

import pytest

from megazero import cli
from megazero.compat import hosts
from megazero.compat.hosts import Placement
from megazero.tools import launch
from tests.ranks import free_port

SCRIPT = """
import json, os, sys
import deepspeed, torch
import neighbour

def version(_):
    return deepspeed.__version__

if __name__ == "__main__":
    assert os.path.dirname(__file__) == sys.path[0] == os.getcwd()
    deepspeed.init_distributed()
    rank = deepspeed.comm.get_rank()
    deepspeed.comm.all_reduce(total := torch.tensor(rank + 1))
    seen = {"argv": sys.argv[1:], "total": int(total), "node": os.environ["CROSS_RANK"]}
    if "--spawn" in sys.argv and rank == 0:
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": version}
        (seen["worker"],) = torch.utils.data.DataLoader([0], **options)
    with open(f"rank{rank}.json", "w") as file:
        json.dump(seen, file)
    deepspeed.comm.barrier()
    sys.exit(7 if "--fail" in sys.argv and rank == 1 else 0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "hosts").write_text("# ours\nalpha slots=4\nbeta slots=4\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hosts, "_DEFAULT_HOSTFILE", tmp_path / "absent")
    return tmp_path


def run_together(*commands):
    """Each one's exit status and errors."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "stderr": subprocess.PIPE, "text": True}
    jobs = [
        subprocess.Popen([sys.executable, "-m", "megazero", "launch", *words], **options)
        for words in commands
    ]
    try:
        errors = [job.communicate(timeout=120)[1] for job in jobs]
    finally:
        for job in jobs:
            job.terminate()  # Not a kill, which would leave its ranks behind.
    return [job.returncode for job in jobs], errors


def seen_by(folder, rank):
    return json.loads((folder / f"rank{rank}.json").read_text())


def test_a_script_gets_its_arguments_as_typed_and_so_does_its_worker_the_alias(folder):
    words = ["--spawn", "--num_gpus", "9", "${local_rank} $$HOME; 'é'", "", "-h", "--", "--module"]
    statuses, (errors,) = run_together(["--include", "localhost:0,1", "train.py", *words])
    assert statuses == [0], errors
    assert [seen_by(folder, r)["argv"] for r in (0, 1)] == [
        [f"--local_rank={rank}", *words] for rank in (0, 1)
    ]
    assert seen_by(folder, 0)["total"] == 3 and "megazero" in seen_by(folder, 0)["worker"]
    (line,) = errors.splitlines()
    assert "`import deepspeed` gives megazero" in line


def test_two_nodes_run_a_module_and_pass_on_a_ranks_exit_status(folder):
    flags = f"--num_nodes 2 --num_gpus 1 --master_addr 127.0.0.1 --master_port {free_port()}"
    commands = (
        f"{flags} --node_rank {node} --no_local_rank --module train --fail".split()
        for node in (0, 1)
    )
    statuses, errors = run_together(*commands)
    assert statuses[1] == 7 and "rank 1 exited with status 7" in errors[1], errors
    for rank in (0, 1):
        assert seen_by(folder, rank) == {"argv": ["--fail"], "total": 3, "node": str(rank)}


@pytest.mark.parametrize(
    ("flags", "visible", "placement"),
    [
        ("", None, Placement(1, None, None, None)),
        ("--num_gpus=4", "4,5,6,7", Placement(1, None, 4, None)),
        ("--include localhost:3,1", None, Placement(1, None, 2, "1,3")),
        ("--exclude localhost:5", "4,5,6", Placement(1, None, 2, "4,6")),
        ("-H hosts --no_ssh --node_rank 1", None, Placement(2, "alpha", 4, None)),
        ("-H hosts -i alpha:0,1@beta:2,3 --node_rank 1", None, Placement(2, "alpha", 2, "2,3")),
    ],
)
def test_flags_select_machines_and_gpus(flags, visible, placement, folder, monkeypatch):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(launch, "_run", lambda _, chosen: chosen)
    assert launch.main([*flags.split(), "train.py"]) == placement


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "-H hosts -i alpha:0,1@beta:2,3 train.py a;b",
            "megazero launch -H hosts -i alpha:0,1@beta:2,3 --node_rank R train.py 'a;b'",
        ),
        ("--num_nodes 2 train.py", "--master_addr FIRST_HOST"),
        ("--include elsewhere:0 train.py", "run it on elsewhere"),
        ("--include localhost:7 train.py", "GPU 7 is not in CUDA_VISIBLE_DEVICES=0,1"),
        ("--include localhost:a train.py", "as in localhost:0,1"),
        ("--include localhost:0 --num_gpus 2 train.py", "1 are selected"),
        ("--node_rank 1 train.py", "needs a --num_nodes above it"),
        ("--hostfile train.py train.py", "line 2: give each host once"),
        ("--hostfile neighbour.py train.py", "lists no machine"),
        ("--hostfile absent train.py", "cannot read the host file"),
        ("--launcher slurm train.py", "`srun` or `mpirun`"),
        ("--no_python train.py", "torchrun --no-python"),
        ("absent.py", "add --module"),
        ("--num_gpus 2", "give the script"),
    ],
)
def test_what_it_cannot_do_is_refused_with_advice(words, message, folder, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(launch, "_run", lambda *_: 0)
    assert cli.main(["launch", *words.split()]) == 2
    assert message in capsys.readouterr().err
