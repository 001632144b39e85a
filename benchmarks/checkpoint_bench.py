"""Time saving, loading in another layout and exporting, at two sizes ten times apart.

    python -m benchmarks.checkpoint_bench [--folder DIR] [--layers 2 20] [--hidden-size 768]

Linux only. Each figure is the highest over the ranks. Extra is the peak resident size less what
the rank held before.
"""

import argparse
import ctypes
import io
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from megazero.checkpoint import series
from megazero.checkpoint.reader import load_state, open_checkpoint
from megazero.distributed.group import Group
from megazero.distributed.launcher import launch
from megazero.distributed.rendezvous import leave
from megazero.tools import convert
from megazero.training.job import Job, prepare_job
from megazero.training.resuming import Run, start_run
from megazero.training.save_folder import SaveFolder
from megazero.training.saving import Saver
from megazero.training.trainer import join_job

RANKS = 2


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


@contextmanager
def _measured(label: str, world: Group) -> Iterator[None]:
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide new use.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    world.barrier()
    held, started, worked = _resident("VmRSS"), time.perf_counter(), time.process_time()
    yield
    peak = _resident("VmHWM") / 1e6
    ours = time.perf_counter() - started, time.process_time() - worked, peak, peak - held / 1e6
    seconds, cpu, peak, extra = map(max, zip(*world.all_gather_object(ours), strict=True))
    if world.rank == 0:
        print(f"| {label} | {seconds:.2f} | {cpu:.2f} | {peak:,.0f} | {extra:.0f} |", flush=True)


def _trained(job: Job) -> Run:
    """With all the memory that a run has after its first step, without the wait for one."""
    run = start_run(job, join_job(job.config))
    trainer = run.trainer
    trainer.engine.state.fill(lambda part: part.view.uniform_())
    for unit in trainer.engine.state.units:
        trainer.optimizer.add_state(unit)
        unit.steps += 1
    return run


def _save(job: Job, root: Path) -> None:
    run = _trained(job)
    trainer, world = run.trainer, run.trainer.topology.world
    saver = Saver(run, SaveFolder(run, root), lambda _: None)
    with _measured("Save", world):
        saver.save()
    trainer.progress.iteration += 1
    with _measured("Save with `--async-save`: the pause", world):
        saver.save(background=True)
    saver.finish()
    size = sum(path.stat().st_size for path in series.folder_of(root, 0).glob("*.safetensors"))
    piece = os.urandom(2**20)
    with (
        _measured(f"For scale: `write` and `fsync` of the same {size / 1e6:,.0f} MB", world),
        (root / f"plain_{world.rank}").open("wb") as file,
    ):
        file.writelines(piece for _ in range(size // RANKS // len(piece)))
        file.flush()
        os.fsync(file.fileno())
    leave()


def _load(job: Job, root: Path) -> None:
    trainer, folder = _trained(job).trainer, series.folder_of(root, 1)
    topology = trainer.topology
    for path in folder.glob("*.safetensors"):  # Out of the page cache.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with _measured("Check and load, at TP=2", topology.world):
        checkpoint = open_checkpoint(folder, topology)
        load_state(checkpoint, trainer.engine.state, trainer.optimizer.rule.state)
    leave()


def _export(root: Path) -> None:
    with (
        _measured("Export", Group.alone()),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        convert.main(["--load", str(root), "--to", str(root / "exported")])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the file system to measure")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--hidden-size", type=int, default=768)
    flags = parser.parse_args()
    for layers in flags.layers:
        print(f"\n{layers} layers, at a load average of {os.getloadavg()[0]:.1f}\n")
        print("| | Seconds | CPU seconds | Peak MB | Extra MB |", "| --- " * 5 + "|", sep="\n")
        with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
            run = (
                f"--num-layers {layers} --hidden-size {flags.hidden_size} --num-attention-heads 4 "
                "--seq-length 16 --mock-data --vocab-size 128 --micro-batch-size 1 --train-iters 2 "
                "--lr 1e-3 --eval-iters 0 --bf16"
            )
            for function, layout in ((_save, "--dp 2 --zero-stage 3"), (_load, "--tp 2")):
                job = prepare_job([*f"{run} {layout}".split(), "--save", folder])
                if status := launch(RANKS, function, job, Path(folder)):
                    return status
            _export(Path(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
