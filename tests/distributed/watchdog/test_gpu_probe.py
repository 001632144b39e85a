"""What the watchdog makes of a GPU's markers, with a made-up GPU and clock."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megazero.distributed.comm_stats import Operation
from megazero.distributed.watchdog.diagnosis import Evidence
from megazero.distributed.watchdog.flight_recorder import Account, FlightRecorder
from megazero.distributed.watchdog.gpu_probe import GpuProbe
from megazero.distributed.watchdog.observer import Observer
from megazero.distributed.work import Work

TIMEOUT = 20


class Rank:
    """It is its own CUDA runtime, with one queue that has been worked off up to `limit`."""

    device = torch.device("cuda", 0)

    def __init__(self, rank=0, size=2):
        self.queued, self.limit, self.events, self.queries = 0, math.inf, 0, 0
        self.clock, self.answers = 0, True
        self.recorder = FlightRecorder(print)
        self.recorder.probe = GpuProbe(self)
        self.observer = Observer(self.recorder, lambda: self.clock)
        channel = self.recorder.channel("1/0", "data", range(size), on_gpu=True)
        self._account = Account(self.recorder, channel, rank)

    def new_event(self):
        self.events += 1
        return SimpleNamespace(place=0)

    def record(self, event, stream):
        event.place = self.queued = self.queued + 1

    def is_open(self, event):
        self.queries += 1
        return event.place > self.limit

    def current_stream(self, index):
        return 0

    def start(self):
        def launch(_):
            place = self.queued = self.queued + 1
            return Work(receipt=SimpleNamespace(done=lambda: place <= self.limit, value=int))

        place = self._account.place(Operation("data", "all_gather", 8, "torch.float32"))
        return self._account.start(place, launch, None)

    def hang_in_compute(self):
        self.limit = self.queued

    def hang_in_next_operation(self):
        self.limit = self.queued + 1  # It passes the marker.

    def status_after(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            self.clock += 1
            each_second()
            if self.answers:
                self.recorder.probe.poll()
            status = self.observer.look()
        return replace(self.observer.in_detail(status, None), check=1)


@pytest.fixture(autouse=True)
def _no_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def stall(*statuses):
    findings = Evidence(dict(enumerate(statuses)), len(statuses), 1, TIMEOUT).findings()
    return next((finding for finding in findings if finding.due <= 0), None)


def two_ranks(hung, awaited=True):
    ranks = [Rank(0), Rank(1)]
    for number, rank in enumerate(ranks):
        rank.start().wait()
        (rank.hang_in_compute if number == hung else rank.hang_in_next_operation)()
        for _ in range(3):
            work = rank.start()
            if awaited:
                work.wait()
    return ranks


@pytest.mark.parametrize("hung", [0, 1])
def test_the_gpu_that_has_not_arrived_is_named_at_the_timeout(hung):
    ranks = two_ranks(hung)
    assert stall(*(rank.status_after(TIMEOUT) for rank in ranks)) is None
    found = stall(*(rank.status_after(1) for rank in ranks))
    assert found.rank == hung
    assert "GPU that has been stuck for 20 s: a kernel does not end" in found.text


@pytest.mark.parametrize("hung", [0, 1])
def test_a_gpu_that_is_held_up_behind_a_prefetch_in_one_queue_is_not_named(hung):
    ranks = two_ranks(hung, awaited=False)
    statuses = [rank.status_after(2 * TIMEOUT) for rank in ranks]
    assert all(status.computing for status in statuses)
    assert stall(*statuses).rank == hung


def test_a_gpu_that_hangs_beside_an_operation_that_it_has_started_is_named():
    healthy, hung = Rank(0), Rank(1)
    for rank in (healthy, hung):
        rank.hang_in_next_operation()
    healthy.start().wait()
    hung.start()
    found = stall(healthy.status_after(2 * TIMEOUT), hung.status_after(2 * TIMEOUT))
    assert found.rank == 1
    assert "a kernel does not end; rank 0 waits for it" in found.text


def test_a_driver_that_hangs_in_a_wait_does_not_get_its_rank_blamed():
    healthy, hung = two_ranks(hung=1)
    healthy.limit -= 1  # The last thing that it says is that it has not arrived.
    healthy.status_after(1)
    healthy.limit, healthy.answers = healthy.limit + 1, False
    assert stall(healthy.status_after(2 * TIMEOUT), hung.status_after(2 * TIMEOUT)).rank == 1


def test_where_all_seem_to_have_arrived_the_driver_that_hangs_is_named():
    healthy, hung = two_ranks(hung=1)
    hung.answers = False
    found = stall(healthy.status_after(2 * TIMEOUT), hung.status_after(2 * TIMEOUT))
    assert found.rank == 1
    assert found.text.endswith("this rank's driver does not answer")


@pytest.mark.parametrize("answers", [True, False])
def test_a_lone_gpu_may_hang_with_nothing_queued_behind_it(answers):
    rank = Rank(size=1)
    assert stall(rank.status_after(2 * TIMEOUT)) is None
    rank.hang_in_compute()
    rank.answers = answers
    assert stall(rank.status_after(TIMEOUT)) is None
    cause = "a kernel does not end" if answers else "its driver does not answer"
    assert stall(rank.status_after(5)).text.endswith(cause)


def test_a_gpu_that_works_off_a_long_queue_of_steps_is_healthy():
    rank = Rank(size=1)
    rank.hang_in_compute()
    for step in range(5):
        rank.recorder.begin_step(step)
    for _ in range(5):
        assert stall(rank.status_after(TIMEOUT - 1)) is None
        rank.limit += 1


def test_a_host_that_loops_over_healthy_kernels_is_named_and_its_gpu_is_not():
    waiting, looping = Rank(0), Rank(1)
    waiting.hang_in_next_operation()
    waiting.start().wait()

    def run_kernels_of_five_seconds():
        if looping.clock % 5 == 1:
            looping.hang_in_compute()

    status = looping.status_after(TIMEOUT + 4, run_kernels_of_five_seconds)
    assert status.computing
    found = stall(waiting.status_after(TIMEOUT + 4), status)
    assert (found.rank, found.text[:20]) == (1, "has not communicated")


def test_the_timeout_of_a_gpu_starts_when_its_rank_is_no_longer_busy():
    ranks = two_ranks(hung=1)
    ranks[1].observer.labels.append("compiling")
    assert stall(*(rank.status_after(2 * TIMEOUT) for rank in ranks)) is None
    ranks[1].observer.labels.clear()
    assert stall(*(rank.status_after(TIMEOUT - 1) for rank in ranks)) is None
    assert stall(*(rank.status_after(1) for rank in ranks)).rank == 1


def test_what_a_graph_captures_gets_no_marker_and_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    rank = Rank()
    rank.hang_in_compute()
    rank.recorder.begin_step(1)
    rank.start().wait()
    assert (rank.events, rank.observer.look().waits) == (0, [])


def test_a_thousand_markers_take_few_queries_and_their_events_are_used_again():
    rank = Rank()
    for _ in range(3):
        for _ in range(1000):
            rank.start().wait()
        rank.status_after(1)
    assert rank.events == 1000
    assert rank.queries <= 30
