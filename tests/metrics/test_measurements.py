"""The time split, the layers' norms and the utilisation."""

import math
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megazero.config.gpus import GPUS, find_gpu
from megazero.distributed.work import Work
from megazero.metrics import reporter as reporter_module
from megazero.metrics import time_split
from megazero.metrics.reporter import Reporter
from megazero.metrics.time_split import Stopwatch, TimeSplit
from tests.metrics.runs import tensorboard_scalars
from tests.ranks import run_ranks
from tests.training.harness import BATCH, GPT, LENGTH, make_trainer, observed_step, own_batches

# Not for the whole file: `make gpu-check` runs a test here, and needs no TensorBoard.
needs_tensorboard = pytest.mark.skipif(not find_spec("tensorboard"), reason="needs TensorBoard")
DELAY = 0.5  # For which the last rank waits for the first.
WORK = 0.3  # Added to the last rank's own compute.


def step_with_a_late_first_rank(folder, flags):
    trainer = make_trainer(f"{GPT} {flags} --global-batch-size 2 --tensorboard-dir {folder}")
    with Reporter(trainer, {}) as reporter:
        batches = own_batches(trainer, 0)
        if trainer.topology.world.rank == 0:
            while not (folder / "started").exists():
                time.sleep(0.01)
            time.sleep(DELAY)
        else:  # Just as it starts to wait, however long it took to get there.
            wait = Work.wait
            Work.wait = lambda self: (self._steps and (folder / "started").touch(), wait(self))
            compute = trainer.engine.compute_gradients
            trainer.engine.compute_gradients = lambda *args: (time.sleep(WORK), compute(*args))[1]
        with reporter.measuring():
            report = trainer.step(batches)
        reporter.step(report, None)


@pytest.mark.parametrize(("flags", "use"), [("--pp 2", "waiting"), ("--tp 2", "communication")])
@needs_tensorboard
def test_time_lost_to_a_late_rank_is_put_down_to_its_cause(tmp_path, flags, use):
    run_ranks(2, step_with_a_late_first_rank, tmp_path, flags)
    numbers = {name: values.get(1) for name, values in tensorboard_scalars(tmp_path).items()}
    assert numbers[f"time/{use}"] > 0.8 * DELAY
    assert (numbers["time/waiting"] == 0) == (use != "waiting")
    assert WORK <= numbers["time/compute"] < numbers["iteration-time"] - 0.8 * DELAY


def test_each_wait_inside_a_step_counts_once_under_its_kind(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time_split, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    stopwatch = Stopwatch(torch.device("cpu"))

    def start(kind, seconds):
        return stopwatch.timed(kind, Work(lambda: clock.append(seconds)))

    with stopwatch.running():
        start("all_reduce", 64.0).wait()
        prefetch = start("all_gather", 1.0)  # It belongs to the step that waits for it.
    with stopwatch.running():
        prefetch.wait()
        message = start("send", 2.0)
        clock.append(8.0)  # Compute, which overlaps the send.
        message.wait()
        start("receive", 4.0).wait()
        late = start("receive", 32.0)
    late.wait()
    assert stopwatch.split(15.0) == TimeSplit(compute=8.0, communication=3.0, waiting=4.0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_streams_wait_is_timed_without_blocking_the_host():
    stopwatch, side = Stopwatch(torch.device("cuda")), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # In clock cycles: half a second or so.
    with stopwatch.running():
        stopwatch.timed(
            "receive", Work(lambda: torch.cuda.current_stream().wait_stream(side))
        ).wait()
    assert not side.query()
    torch.cuda.synchronize()
    assert stopwatch.split(10.0).waiting > 0.1


def norms_and_gradients(folder):
    trainer = make_trainer(f"{GPT} --pp 2 --log-layer-grad-norms --tensorboard-dir {folder}")
    step, reports = trainer.step, []
    trainer.step = lambda batches, **hooks: reports.append(step(batches, **hooks)) or reports[-1]
    with Reporter(trainer, {}) as reporter:
        gradients = observed_step(trainer, own_batches(trainer, 0)).gradients
        reporter.step(reports[0], None)
        reporter.step(trainer.step(own_batches(trainer, 1)), None)
    return gradients


@needs_tensorboard
def test_layer_norms_are_those_of_the_whole_gradients_at_log_iterations(tmp_path):
    gradients, _ = run_ranks(2, norms_and_gradients, tmp_path)
    scalars = tensorboard_scalars(tmp_path)
    layers = ["embedding", "positions", "layers.0", "layers.1", "layers.2", "final_norm"]
    for layer in layers:
        own = [grad.flatten() for name, grad in gradients.items() if name.startswith(layer)]
        norm = pytest.approx(torch.cat(own).norm().item(), rel=1e-5)
        assert scalars[f"grad-norm/{layer}"] == {1: norm}
    total = math.hypot(*(x[1] for name, x in scalars.items() if name.startswith("grad-norm/")))
    assert total == pytest.approx(scalars["grad-norm"][1], rel=1e-5)


def one_second_step(folder):
    trainer = make_trainer(f"{GPT} --tensorboard-dir {folder}")
    report = replace(trainer.step(own_batches(trainer, 0)), seconds=1.0)
    summarize = reporter_module.summarize
    for name in ("CPU", "h100-80gb"):
        reporter_module.summarize = lambda *given, name=name: replace(
            summarize(*given), gpu=find_gpu(name)
        )
        with Reporter(trainer, {}) as reporter:
            reporter.step(report, None)
        Path(folder).rename(f"{folder}-{name}")


@needs_tensorboard
def test_utilisation_is_the_models_work_over_a_known_peak(tmp_path):
    run_ranks(1, one_second_step, tmp_path / "on")
    unknown, known = (tensorboard_scalars(tmp_path / f"on-{n}") for n in ("CPU", "h100-80gb"))
    # Three layers of width 24 with causal attention, and 101 logits.
    flops = BATCH * LENGTH * 6 * (3 * (12 * 24**2 + 24 * LENGTH) + 24 * 101)
    assert known["tokens-per-second"] == {1: BATCH * LENGTH}
    assert known["throughput"][1] == pytest.approx(flops / 1e12, rel=1e-6, abs=0)
    assert known["utilization"][1] == pytest.approx(flops / 989e12, rel=1e-6, abs=0)
    assert known["lm loss vs samples"] == {BATCH: known["lm loss"][1]}
    assert "utilization" not in unknown


def test_a_gpu_is_found_by_its_whole_name():
    assert all(find_gpu(gpu.name) is find_gpu(gpu.device_name) is gpu for gpu in GPUS)
    assert find_gpu("NVIDIA H100 80GB HBM3 MIG 1g.10gb") is None
