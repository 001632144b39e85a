"""The watchdog covers a script that only calls the engine."""

import threading
from datetime import timedelta

import megazero
from tests.distributed.watchdog.jobs import run_job
from tests.engine.support import Routed, settings, start, train


def _one_rank_is_stuck(rank):
    megazero.init_distributed(timeout=timedelta(seconds=3))
    engine = start(Routed(), settings(3), None)
    train(engine, steps=2)
    if rank == 1:
        threading.Event().wait()
    train(engine, steps=1)


def test_a_stuck_rank_is_named_with_its_step():
    outcome = run_job(2, _one_rank_is_stuck)
    assert outcome.statuses == [3, 3]
    assert "stalled: rank 1 (tensor 0, data 1, pipeline 0)" in outcome.headline
    assert "of the vote group at step 3" in outcome.headline
