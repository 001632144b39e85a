"""As with NCCL, the host runs ahead of its device and blocks later, outside any operation."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from megazero.distributed.rendezvous import init_distributed
from megazero.distributed.topology import Topology
from megazero.distributed.transport import Transport
from megazero.distributed.watchdog.diagnosis import Evidence
from megazero.distributed.watchdog.flight_recorder import FlightRecorder
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.work import Work
from tests.distributed.watchdog.jobs import run_job
from tests.ranks import run_ranks


def _run_ahead(rank):
    stream = ThreadPoolExecutor(1)
    all_reduce = Transport.all_reduce

    def enqueue(*args):
        kernel = stream.submit(lambda: all_reduce(*args).wait())
        return Work(receipt=SimpleNamespace(done=kernel.done, value=lambda: 0))

    Transport.all_reduce = enqueue
    topology = Topology(tensor=2)
    for step in range(1, 4):
        topology.watchdog.step = step
        if step == 2:  # Only now, as the start-up may be slow on a loaded machine.
            init_distributed(timeout=timedelta(seconds=1))
        if (rank, step) == (3, 2):
            time.sleep(600)
        topology.tensor.all_reduce(torch.ones(4))
        topology.data.all_reduce(torch.ones(8))
        stream.submit(int).result()  # The step's one read.


def test_waits_are_judged_by_what_the_device_has_finished():
    outcome = run_job(4, _run_ahead)
    assert outcome.headline.startswith("megazero: stalled: rank 3 (tensor 1, data 1, pipeline 0)")
    # Rank 2's host has started this operation; its device has not got that far.
    assert (
        "rank 0: in all_reduce (sum) of 8 float32, operation 2 of the data group at step 2, "
        "waiting for rank 2"
    ) in outcome.output


def _queue_on_the_device(*groups):
    recorder = FlightRecorder(print)
    for group in groups:
        entry = recorder.open(recorder.channel(group, group, (0, 1)), "all_reduce")
        entry.receipt = SimpleNamespace(done=lambda: False)
        recorder.wait(entry, Work())
    return Observer(recorder)


@pytest.mark.parametrize(("queued", "blamed"), [(["tensor", "data"], False), (["tensor"], True)])
def test_a_script_may_end_while_its_device_works_on(queued, blamed):
    ended, waiting = _queue_on_the_device(*queued), _queue_on_the_device("data")
    statuses = {
        0: replace(ended.look(last=True), left=True),
        1: replace(waiting.in_detail(waiting.look(), None), check=1),
    }
    findings = Evidence(statuses, 2, 1, timeout=600).findings()
    assert any(finding.due <= 0 for finding in findings) == blamed


def _receipt_of_an_operation():
    world = Topology().world
    receipt = world._transport.all_reduce(torch.ones(4, device="cuda"), "sum").receipt
    torch.cuda.synchronize()
    time.sleep(1)
    return receipt.done(), receipt.value()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_gives_a_receipt():
    receipts = run_ranks(2, _receipt_of_an_operation, environment={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert receipts == [(True, 0)] * 2
