"""Cases that need many ranks, or a broken network, as the coordinator would see them."""

from megazero.distributed.watchdog.diagnosis import Evidence
from megazero.distributed.watchdog.report import details
from megazero.distributed.watchdog.status import Status, Wait

TIMEOUT = 60


def _waiting(members, seconds, **fields):
    wait = Wait("1/0", 9, "data", "all_reduce (sum) of 8 float32", 5, seconds, 8, list(members))
    return Status(check=1, waits=[wait], reached={"1/0": 9}, stack="    train.py:1", **fields)


def test_a_lost_machine_among_1024_ranks_takes_a_few_lines():
    statuses = {rank: _waiting(range(1024), 65) for rank in range(1024)}
    statuses[511] = _waiting(range(1024), 65, silence=(512, 65.0))
    statuses |= dict.fromkeys(range(512, 520), Status(host="node64", step=5, reached={"1/0": 8}))
    evidence = Evidence(statuses, 1024, 1, TIMEOUT)
    first = evidence.findings()[0]
    assert (first.rank, first.due <= 0) == (512, True)
    assert first.text.startswith("on node64 has been silent for 65 s at step 5")
    assert list(details(first.rank, evidence.answers, evidence.silent, evidence.awaited)) == [
        "  ranks 512-519: no answer",
        "  ranks 0-511, 520-1023: in all_reduce (sum) of 8 float32, operation 9 of the data group "
        "at step 5, waiting for ranks 512-519",
        "  stack of ranks 0-511, 520-1023, innermost last:\n    train.py:1",
    ]


def test_an_operation_that_all_have_started_is_timed_from_the_last_to_start():
    def finding(latest):
        statuses = {0: _waiting([0, 1], 100), 1: _waiting([0, 1], latest)}
        (only,) = Evidence(statuses, 2, 1, TIMEOUT).findings()
        return only

    assert finding(1).due == TIMEOUT - 1
    assert finding(TIMEOUT).due == 0
    assert "suspect the network" in finding(TIMEOUT).text


def test_a_rank_that_never_joins_gets_a_minute_however_short_the_timeout():
    def finding(seconds):
        statuses = {0: _waiting([0, 1], seconds, silence=(1, seconds))}
        return Evidence(statuses, 2, 1, 1).findings()[0]

    assert finding(30).due > 0
    assert (finding(60).rank, finding(60).due) == (1, 0)
    assert finding(60).text == "has not joined the job in 60 s"
