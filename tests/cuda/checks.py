"""What must hold in every healthy run."""

from collections import defaultdict

SANITIZED = {"STAND_IN_SANITIZE": 1}  # A race then fails the run.
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")


def assert_sound(run, *, cards, warm_up=0, syncs=1):
    assert run.cards == list(range(cards))
    assert_steady(run, warm_up, syncs)
    assert_quiet(run)
    assert_matched(run)


def assert_steady(run, warm_up=0, syncs=1):
    """From the end of the first step on, with loading and reporting included."""
    for card in run.cards:
        steps = run.steps(card)[warm_up:]
        assert len(steps) >= 2, f"card {card} has too few steps to judge"
        for step in steps:
            assert step.matmuls, f"card {card} did not compute: {step}"
            assert step.syncs == syncs, f"card {card} made {step.syncs} host syncs in a step"
            # One read is that of the step's sums, and any others are of experts' loads.
            assert step.pageable_reads <= syncs, f"card {card} was read {step.pageable_reads} times"
            assert not step.pageable_copies, f"card {card} got a copy from pageable memory"


def assert_quiet(run):
    """No warning from Python or C++: only megazero's own notices."""
    foreign = [line for line in run.stderr.splitlines() if not line.startswith("megazero: ")]
    assert not foreign, f"a warning on standard error:\n{run.stderr}"


def assert_matched(run):
    """NCCL matches calls by their order alone, and hangs or corrupts where they differ."""
    collectives, messages = defaultdict(lambda: defaultdict(list)), defaultdict(lambda: ([], []))
    for card in run.cards:
        for made in run.trace(card, "communicator"):
            collectives[made["comm"]][made["rank"]] = []
        for call in run.trace(card, *_COLLECTIVES):
            signature = [call[key] for key in ("call", "count", "dtype", "peer")]
            collectives[call["comm"]][call["rank"]].append(signature)
        for call in run.trace(card, "send", "receive"):
            received, ends = call["call"] == "receive", (call["rank"], call["peer"])
            route = call["comm"], *(reversed(ends) if received else ends)
            messages[route][received].append((call["count"], call["dtype"]))
    for members in collectives.values():
        for rank, calls in members.items():
            assert calls == members[0], f"members 0 and {rank} made different collectives"
    for (_, source, target), (sent, received) in messages.items():
        assert sent == received, f"member {target} did not receive what member {source} sent"
