"""The contest's clock, on a simulated card that runs its queue in order while the host goes on."""

from types import SimpleNamespace

import pytest
import torch

from megazero.kernels.selection import clock

US = 1e-6


class SimulatedQueue:
    def __init__(self):
        self.host = self.card = 0.0  # The time now, and when the card will have run all it has.

    def now(self):
        return self.host

    def hold(self, seconds):
        self.card = max(self.card, self.host) + seconds

    def launch(self, host, card):
        self.host += host
        self.hold(card)

    def mark(self):
        self.launch(2 * US, 0)
        at = self.card
        return SimpleNamespace(
            at=at,
            query=lambda: self.host >= at,
            synchronize=lambda: setattr(self, "host", max(self.host, at)),
            elapsed_time=lambda later: 1e3 * (later.at - at),
        )


@pytest.fixture
def queue(monkeypatch):
    queue = SimulatedQueue()
    monkeypatch.setattr(clock, "CardQueue", lambda device: queue)
    return queue


def measured(call):
    return clock.seconds_per_call(call, torch.device("cuda", 0))


@pytest.mark.parametrize(("host", "card"), [(540, 55), (300, 200), (20, 80), (100, 50_000)])
def test_a_call_costs_what_it_takes_the_card_however_slow_its_launch(queue, host, card):
    assert measured(lambda: queue.launch(host * US, card * US)) == pytest.approx(card * US)
    assert queue.host < 0.3


def test_a_host_that_falls_behind_gets_a_longer_start(queue):
    launches = iter([100, 100])  # The two calls from which the first hold is sized.
    seconds = measured(lambda: queue.launch(next(launches, 700) * US, 55 * US))
    assert seconds == pytest.approx(55 * US)


def test_a_call_that_waits_for_the_card_pays_for_the_gaps_it_leaves(queue):
    def call():
        queue.mark().synchronize()
        queue.launch(300 * US, 50 * US)

    assert measured(call) > 300 * US
