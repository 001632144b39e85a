"""Kills, signals, full disks and drifting replicas."""

import itertools
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megazero.checkpoint import series
from megazero.checkpoint.manifest import StoredFile, StoredTensor
from megazero.checkpoint.writer import Contents, _receipt, join_receipts, save_checkpoint
from megazero.sharding.boxes import cut_range
from megazero.training import stopping
from megazero.training.job import prepare_job
from megazero.training.replicas import find_drift
from megazero.training.trainer import Trainer, join_job
from tests.checkpoint import runs
from tests.checkpoint.kills import kill_repeatedly
from tests.checkpoint.runs import GPT2, keeping, latest, metrics
from tests.ranks import free_port, run_ranks

LAYOUT = f"{GPT2} --dp 2 --zero-stage 1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    runs.train(f"{LAYOUT} {keeping(folder)}")
    return folder


def before_step(iteration, rank, action):
    step = Trainer.step

    def hooked(trainer, *arguments):
        if (trainer.progress.iteration + 1, trainer.topology.world.rank) == (iteration, rank):
            action(trainer)
        return step(trainer, *arguments)

    Trainer.step = hooked


def train_with(flags, iteration, rank, action):
    before_step(iteration, rank, action)
    return runs.train_here(flags)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_to_one_rank_makes_all_save_that_step(tmp_path, unbroken):
    folder = tmp_path / "run"
    outputs = run_ranks(2, train_with, f"{LAYOUT} {keeping(folder)}", 3, 0, terminate)
    assert "stopped at iteration 3 by SIGTERM" in outputs[1] and "exit" not in "".join(outputs)
    assert series.iterations_in(folder) == [3]
    runs.train(f"{LAYOUT} {keeping(folder)}")
    runs.assert_same_state(latest(folder), latest(unbroken))


def run_out_of_time(_):
    stopping.time = type("Later", (), {"monotonic": lambda: 1e12})


def test_one_ranks_clock_stops_all(tmp_path):
    flags = f"{LAYOUT} --save {tmp_path} --exit-duration-in-mins 10"
    outputs = run_ranks(2, train_with, flags, 2, 0, run_out_of_time)
    assert "stopped at iteration 2 by --exit-duration-in-mins 10" in outputs[1]
    assert series.iterations_in(tmp_path) == [2]


def limit_files(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def test_a_failed_background_save_stops_all_ranks_and_keeps_the_last_one(tmp_path):
    flags = f"{LAYOUT} --save {tmp_path} --save-interval 2 --async-save --keep-checkpoints 1"
    for output in run_ranks(2, train_with, f"{flags} --train-iters 9", 6, 1, limit_files):
        assert "exit 1: saving" in output and "rank 1" in output and "File too large" in output
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == [
        latest(tmp_path).folder.name
    ]
    latest(tmp_path).verify()


def save_until_killed(folder, flags, fatal_call):
    """Die just before this many changes to names on the disk have been made."""
    calls = itertools.count(1)

    def watch(event, arguments):
        changes = event in ("os.rename", "os.rmdir") and str(folder) in str(arguments[0])
        if changes and next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    return runs.train_here(f"{flags} --save {folder} --async-save --keep-checkpoints 1")


@pytest.mark.parametrize("again", [False, True], ids=["the next", "a new run"])
def test_a_kill_at_each_phase_of_a_save_leaves_a_checkpoint(tmp_path, again):
    flags = f"{GPT2} --num-layers 1 --global-batch-size 1 --save-interval 1 --exit-interval 1"
    runs.train(f"{flags} --save {tmp_path}/0")
    for call in itertools.count(1):
        folder = tmp_path / str(call)
        shutil.copytree(tmp_path / "0", folder)
        try:
            own = flags if again else f"{flags} --load {folder}"
            run_ranks(1, save_until_killed, folder, own, call)
            break
        except AssertionError as failure:
            assert "died" in str(failure)
        # A start without --load sets the first run aside, and may not have saved its own yet.
        root = folder if series.iterations_in(folder) else next(folder.glob("set-aside/*"))
        found = series.open_weights(root)
        found.verify()
        assert again or root == folder
        pointed = 1 if again else int((root / series.POINTER).read_text())
        assert found.metadata["progress"]["iteration"] == pointed
    assert call >= (4 if again else 5)  # A new run has nothing to prune.


def test_a_kill_during_start_up_leaves_nothing_in_the_way(tmp_path):
    flags = f"{GPT2} --exit-interval 1 --data-cache-path {tmp_path}/indices --load {tmp_path}"
    with pytest.raises(AssertionError, match="died"):
        run_ranks(1, save_until_killed, tmp_path, flags, 1)
    assert any(tmp_path.glob("indices/*")) and not series.iterations_in(tmp_path)
    assert "saved iteration 1" in runs.train(f"{flags} --save {tmp_path}")


def save_elsewhere(trainer):
    folder = Path(trainer.config.checkpoint.save).with_name("untrained")
    save_checkpoint(Contents(trainer.engine.state), folder)


def save_first(flags):
    for rank in range(2):
        before_step(1, rank, save_elsewhere)
    return runs.train_here(flags)


def test_saving_before_the_first_step_and_after_each_changes_no_bit(tmp_path, unbroken):
    run_ranks(2, save_first, f"{LAYOUT} {keeping(tmp_path / 'run')} --save-interval 1")
    assert (tmp_path / "untrained/manifest.json").exists()
    runs.assert_same_state(latest(tmp_path / "run"), latest(unbroken))


def test_kills_at_random_moments_lose_no_completed_checkpoint(tmp_path):
    kill_repeatedly(tmp_path, 3)  # It asserts after each kill, and at the end.


KILLED_ONCE = """
import os, signal, sys
from megazero.cli import main
from megazero.training.trainer import Trainer

def step(trainer, *arguments, step=Trainer.step):
    place = trainer.progress.iteration, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    if place == (3, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(trainer, *arguments)

Trainer.step = step
sys.exit(main(["pretrain", *sys.argv[1:]]))
"""


def test_torchrun_restarts_a_killed_job_from_its_checkpoint(tmp_path, unbroken):
    (script := tmp_path / "killed_once.py").write_text(KILLED_ONCE)
    launch = (
        f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    flags = f"{launch} {script} {LAYOUT} {keeping(tmp_path / 'run')} --save-interval 2"
    root = str(Path(__file__).parents[2])
    ended = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *shlex.split(flags)],
        env=os.environ
        | {"PYTHONPATH": root, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert ended.returncode == 0, ended.stderr
    assert "resumed at iteration 2" in ended.stdout
    assert metrics(tmp_path / "run") == metrics(unbroken)
    runs.assert_same_state(latest(tmp_path / "run"), latest(unbroken))


def slip(trainer, name):
    """Two opposite errors in the last bit, which a plain sum would miss."""
    state = trainer.engine.state
    state.synchronize()
    parts = (part for unit in state.units for part in unit.local_chunks(unit.weights))
    values = next(part.view for part in parts if part.spec.name == name)
    bits = values.view(-1).view(torch.int32)
    bits[:2] += torch.tensor([1, -1], dtype=torch.int32)
    return lambda: bits[:2].sub_(torch.tensor([1, -1], dtype=torch.int32))


def drift_in_turn(flags, names):
    config = prepare_job(shlex.split(flags)).config
    trainer = Trainer(config, join_job(config))
    trainer.initialize_weights()
    found = [find_drift(trainer.engine.state)]
    for name in names:
        last = trainer.topology.world.rank == config.layout.world_size - 1
        mend = slip(trainer, name) if last else lambda: None
        found.append(find_drift(trainer.engine.state))
        mend()
    return found


def test_drift_between_tensor_parallel_and_tied_copies_is_named():
    names = ["final_norm.weight", "embedding.weight"]
    everyone = run_ranks(4, drift_in_turn, f"{GPT2} --tp 2 --pp 2", names)
    sound, copied, tied = everyone[0]
    assert all(theirs == everyone[0] for theirs in everyone) and sound is None
    assert copied.startswith("final_norm.weight") and "tensor-parallel copies" in copied
    assert tied.startswith("embedding.weight") and "tied copy" in tied


def shift_a_weight(trainer):
    trainer.engine.state.synchronize()
    sharded_params = (
        sharded for unit in trainer.engine.state.units for sharded in unit.sharded_params
    )
    next(s for s in sharded_params if s.spec.name == "layers.1.mlp.up.weight").param.data[0, 0] += (
        1e-3
    )


def test_a_drifting_replica_stops_the_run_and_is_not_saved(tmp_path):
    flags = (
        f"{GPT2} --dp 3 --replica-check-interval 1 --save {tmp_path} --save-interval 1 --async-save"
    )
    for output in run_ranks(3, train_with, flags, 3, 1, shift_a_weight):
        assert "exit 1: stopped at iteration 3" in output
        assert "layers.1.mlp.up.weight differs between rank 1 " in output
    assert series.iterations_in(tmp_path) == [2, 1]


def test_the_manifest_of_a_thousand_ranks_stays_small():
    """80 blocks of seven 8192 x 8000 matrices, cut by ZeRO over 1,024 ranks."""
    ranks, shape, size = 1024, (8192, 8000), 8192 * 8000
    stored = StoredTensor(shape, torch.float32, True, 0)
    tensors = {f"layers.{block}.{matrix}": stored for block in range(80) for matrix in range(7)}
    receipts = []
    for rank in range(ranks):
        start, stop = (7 * size * at // ranks + 64 * (0 < at < ranks) for at in (rank, rank + 1))
        spans = [(max(start - m * size, 0), min(stop - m * size, size)) for m in range(7)]
        own = [[[*box.start, *box.shape] for box in cut_range(shape, *span)] for span in spans]
        files = {f"model_{rank:05d}.safetensors": StoredFile(1, [2**32 - 1])}
        receipts.append(_receipt(dict(zip(tensors, own * 80, strict=True)), files))
    assert len(join_receipts(receipts, tensors, None).encode()) < 300_000
