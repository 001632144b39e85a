"""Real training, under torchrun and the local launcher, with a fault from outside."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from megazero.distributed.watchdog.processes import process_state
from tests.ranks import free_port

TIMEOUT = 6
TRAIN = (
    "-m megazero pretrain --mock-data --vocab-size 101 --num-layers 2 --hidden-size 16 "
    "--num-attention-heads 2 --seq-length 64 --micro-batch-size 1 "
    "--global-batch-size 6 --train-iters 100000 --lr 0.001 --eval-iters 0 --log-interval 1 "
    f"--distributed-timeout-minutes {TIMEOUT / 60}"
)
TORCHRUN = f"{sys.executable} -m torch.distributed.run"


def _children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return sorted(int(child) for file in lists for child in file.read_text().split())


def _descendants(pid):
    return [each for child in _children(pid) for each in (child, *_descendants(child))]


@contextmanager
def _started(command, log, interface="lo"):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as file:
        process = subprocess.Popen(command.split(), stdout=file, stderr=file, env=environment)
    try:
        yield process
    finally:
        if process.poll() is None:
            for pid in (process.pid, *_descendants(process.pid)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        process.wait()


def _await_training(process, log):
    deadline = time.monotonic() + 200
    while log.read_text().count("lm loss") < 5:
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


def _seconds_until_gone(ranks):
    """Not counting the launcher's own exit, which takes seconds on a loaded machine."""
    started = time.monotonic()
    while any(process_state(pid) != "gone" for pid in ranks) and time.monotonic() < started + 60:
        time.sleep(0.1)
    return time.monotonic() - started


def _end(process, log):
    return process.wait(60), log.read_text()


def _kill_under_torchrun(folder):
    place = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    log = folder / "torchrun.log"
    command = f"{TORCHRUN} {place} {TRAIN} --save {folder / 'saved'} --save-interval 100000"
    with _started(command, log) as process:
        _await_training(process, log)
        ranks = _children(process.pid)
        os.kill(ranks[0], signal.SIGKILL)
        return _seconds_until_gone(ranks), *_end(process, log)


def _freeze_under_the_launcher(folder):
    log = folder / "launcher.log"
    with _started(f"{sys.executable} {TRAIN} --nproc 3", log) as process:
        _await_training(process, log)
        ranks = [rank for server in _children(process.pid) for rank in _children(server)]
        os.kill(ranks[1], signal.SIGSTOP)
        return _seconds_until_gone(ranks), *_end(process, log)


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@contextmanager
def _two_machines():
    """Network namespaces, joined by one link and to nothing else."""
    names = [f"megazero-{os.getpid()}-{node}" for node in range(2)]
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need iproute2")
    with ExitStack() as cleanup:
        try:
            for name in names:
                _ip(f"netns add {name}")
                cleanup.callback(_ip, f"netns delete {name}")
            _ip(f"-n {names[0]} link add name wire type veth peer name wire netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for node, name in enumerate(names):
            _ip(f"-n {name} address add 192.0.2.{node + 1}/24 dev wire")
            _ip(f"-n {name} link set dev wire up")
            _ip(f"-n {name} link set dev lo up")
        yield names


def _cut_the_link(folder):
    logs = [folder / f"node{node}.log" for node in range(2)]
    place = "--nnodes 2 --nproc-per-node 1 --master-addr 192.0.2.1 --master-port 29500"
    with _two_machines() as names, ExitStack() as stack:
        nodes = []
        for node, name in enumerate(names):
            command = f"ip netns exec {name} {TORCHRUN} {place} --node-rank {node} {TRAIN}"
            nodes.append(stack.enter_context(_started(command, logs[node], "wire")))
        _await_training(nodes[1], logs[1])
        ranks = [rank for node in nodes for rank in _children(node.pid)]
        _ip(f"-n {names[1]} link set dev wire down")
        return _seconds_until_gone(ranks), *map(_end, nodes, logs)


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    """All at once: they spend much of their time waiting."""
    folder = tmp_path_factory.mktemp("launchers")
    with ThreadPoolExecutor() as pool:
        faults = (_kill_under_torchrun, _freeze_under_the_launcher, _cut_the_link)
        return folder, {fault: pool.submit(fault, folder) for fault in faults}


def test_torchruns_sigterm_after_a_death_names_the_rank_and_saves_nothing(ends):
    folder, futures = ends
    seconds, status, output = futures[_kill_under_torchrun].result()
    assert status != 0
    assert "megazero: stalled: rank 0 (tensor 0, data 0, pipeline 0) died" in output
    assert "closing signal SIGTERM" in output
    assert "[rank1]: Traceback" not in output
    assert seconds < 15
    assert not list(folder.glob("saved/*iter_*"))


def test_the_local_launcher_ends_a_frozen_rank_after_the_diagnosis(ends):
    seconds, status, output = ends[1][_freeze_under_the_launcher].result()
    assert status == 1
    assert output.count("megazero: stalled") == 1
    assert "megazero: stalled: rank 1 (tensor 0, data 1, pipeline 0)" in output
    assert "Traceback" not in output
    assert TIMEOUT < seconds < TIMEOUT + 10


def test_two_nodes_train_and_both_report_a_cut_link_in_time(ends):
    seconds, (status, output), (cut_status, cut_output) = ends[1][_cut_the_link].result()
    culprit = "megazero: stalled: rank 1 (tensor 0, data 1, pipeline 0)"
    assert f"{culprit} on " in output
    assert "frozen, dead or cut off; rank 0 waits for it in " in output
    assert f"{culprit} has lost the store's host (192.0.2.1:29500)" in cut_output
    assert status != 0
    assert cut_status != 0
    assert TIMEOUT < seconds < TIMEOUT + 10
