import itertools
import os
import shutil
import time

import pytest
import torch

from megazero.distributed.group import Group
from megazero.distributed.topology import Topology
from megazero.errors import UsageError
from megazero.kernels import attention, optimizer, rope_triton
from megazero.kernels.selection import timings
from megazero.kernels.selection.backends import (
    Backend,
    torch_backend,
    torch_kernels,
    triton_kernels,
)
from megazero.kernels.selection.choice import candidate_backends, choose_among, choose_kernels
from megazero.kernels.selection.probes import Probe, probes
from megazero.kernels.selection.trial import mismatch, try_out
from megazero.kernels.selection.workload import Workload
from tests.kernels.oracle import DEVICE
from tests.kernels.workloads import workload
from tests.ranks import run_ranks

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "megazero" / "kernels"


def slow(flat, ranges):
    time.sleep(0.02)
    return optimizer.sum_squares(flat, ranges)


def wrong(flat, ranges):
    return 1.001 * optimizer.sum_squares(flat, ranges)


def broken(flat, ranges):
    raise RuntimeError("out of shared memory\nand advice")


def choose(planted, plain=slow, version="", group=None, **settings):
    """Between a planted sum of squares and PyTorch's, which is slowed down."""
    loaders = {
        "planted": lambda: Backend({"sum_squares": planted}, version),
        "torch": lambda: Backend({**torch_backend().implementations, "sum_squares": plain}),
    }
    settings = {"required": None, "deterministic": False, "previous": {}} | settings
    shapes = Workload.optimizer_only()
    return choose_among(loaders, shapes, CPU, group=group or Group.alone(), **settings)


def test_the_faster_kernel_is_taken():
    choice = choose(optimizer.sum_squares)
    assert (choice.names, choice.notices) == ({"sum_squares": "planted", "adamw": "torch"}, ())
    assert choice.kernels.sum_squares is optimizer.sum_squares


def test_the_slower_kernel_is_passed_over():
    assert choose(slow, plain=optimizer.sum_squares).names["sum_squares"] == "torch"


@pytest.mark.parametrize(
    ("planted", "reason"),
    [(wrong, "off the reference by 1.0e-03"), (broken, "RuntimeError: out of shared memory")],
)
def test_a_kernel_that_fails_falls_back_aloud_every_time(planted, reason):
    for _ in range(2):
        choice = choose(planted)
        assert choice.names["sum_squares"] == "torch"
        (notice,) = choice.notices
        assert "sum_squares uses torch, not planted" in notice
        assert reason in notice


def test_a_kernel_that_cannot_be_checked_is_not_used(monkeypatch):
    monkeypatch.setattr(Probe, "expected", lambda self: broken(None, None))
    choice = choose(optimizer.sum_squares)
    assert choice.names["sum_squares"] == "torch"
    assert "could not be checked" in choice.notices[0]


def test_a_backend_asked_for_by_name_is_used_however_slow_or_else_refused():
    choice = choose(slow, plain=optimizer.sum_squares, required="planted")
    assert choice.names["sum_squares"] == "planted"
    assert "planted has no adamw" in choice.notices[0]
    with pytest.raises(UsageError, match=r"sum_squares .*off the reference.*--kernel-backend auto"):
        choose(wrong, required="planted")


def test_a_deterministic_run_takes_only_what_repeats_and_ignores_the_clock():
    calls = itertools.count()

    def unsteady(flat, ranges):
        return optimizer.sum_squares(flat, ranges) * (1 + 1e-6 * (next(calls) % 3))

    choice = choose(unsteady, deterministic=True)
    assert choice.names["sum_squares"] == "torch"
    assert "does not repeat bit for bit" in choice.notices[0]
    choice = choose(slow, plain=optimizer.sum_squares, deterministic=True)
    assert choice.names["sum_squares"] == "planted"


def test_a_resumed_run_keeps_its_kernels_unless_they_fail():
    kept = choose(optimizer.sum_squares, previous={"sum_squares": "torch"})
    assert (kept.names["sum_squares"], kept.notices) == ("torch", ())
    moved = choose(broken, version="2", previous={"sum_squares": "planted"})
    assert "torch replaces the checkpoint's planted for sum_squares" in moved.notices[1]


def test_a_gpu_run_resumed_on_the_cpu_says_that_its_kernels_change():
    previous = {"attention": "cudnn", "norm": "torch"}
    choice = choose_kernels(
        "auto", workload(), CPU, deterministic=False, group=Group.alone(), previous=previous
    )
    assert choice.kernels == torch_kernels()
    (notice,) = choice.notices
    assert "torch replaces the checkpoint's cudnn for attention," in notice


def test_a_cached_choice_runs_nothing_until_a_version_changes(cache):
    choose(optimizer.sum_squares)
    written = {file: file.stat().st_ino for file in cache.iterdir()}
    assert choose(broken, plain=broken).names["sum_squares"] == "planted"
    assert {file: file.stat().st_ino for file in cache.iterdir()} == written
    assert choose(broken, version="2").names["sum_squares"] == "torch"


def test_a_time_that_another_clock_took_is_measured_again(tmp_path, monkeypatch):
    sources = shutil.copytree(timings.SOURCES, tmp_path / "kernels")
    monkeypatch.setattr(timings, "SOURCES", sources)
    choose(optimizer.sum_squares)
    with (sources / "selection" / "clock.py").open("r+") as clock:
        clock.write("# Another method.")
    assert choose(slow, plain=optimizer.sum_squares).names["sum_squares"] == "torch"


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"nan", b"-1"])
def test_what_a_kill_leaves_in_the_cache_is_measured_again(cache, damage):
    choose(optimizer.sum_squares)
    for file in list(cache.iterdir()):
        file.write_bytes(damage)
        file.with_suffix(".partial").write_bytes(damage)
    assert choose(slow, plain=optimizer.sum_squares).names["sum_squares"] == "torch"


def test_a_cache_that_cannot_be_written_costs_only_a_notice(cache):
    cache.parent.write_text("a file in the folder's place")
    choice = choose(optimizer.sum_squares)
    assert choice.names["sum_squares"] == "planted"
    assert "not cached" in choice.notices[0]


def choose_on_unequal_ranks():
    world = Topology().world
    odd = world.rank == 1

    def fast(flat, ranges):
        return optimizer.sum_squares(flat, ranges)

    def slower(flat, ranges):
        time.sleep(0.1)
        return fast(flat, ranges)

    choices = [
        choose(planted if odd else fast, version=planted.__name__, group=world)
        for planted in (fast, slower, wrong)
    ]
    loaders = {"torch": torch_backend} | ({} if odd else {"apex": torch_backend})
    settings = {"required": None, "deterministic": False, "previous": {}, "group": world}
    choices.append(choose_among(loaders, Workload.optimizer_only(), CPU, **settings))
    return [(choice.names["sum_squares"], choice.notices) for choice in choices]


def test_ranks_agree_on_what_suits_the_worst_of_them(cache):
    shared = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
    first, *others = run_ranks(3, choose_on_unequal_ranks, environment=shared)
    assert others == [first, first]
    names, notices = zip(*first, strict=True)
    assert names == ("planted", "torch", "torch", "torch")
    assert "on rank 1, it is off the reference" in notices[2][0]
    assert "apex" in notices[3][0] and "on rank 1, it is not installed" in notices[3][0]
    assert not list(cache.glob("*.partial"))


@pytest.mark.parametrize(
    "style", [{"qk_norm": True}, {"norm": "layernorm", "activation": "gelu", "linear_bias": True}]
)
def test_triton_passes_its_start_up_check(dtype, style):
    shapes = workload(dtype, **style)
    choice = choose_kernels("triton", shapes, DEVICE, deterministic=False, group=Group.alone())
    assert choice.names == dict.fromkeys(shapes.operations, "triton")
    assert choice.kernels.attention is triton_kernels().attention
    assert len(choice.notices) == (DEVICE.type == "cpu")


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_real_candidates_compete_without_a_failure(deterministic):
    shapes = workload(torch.bfloat16, attention_dropout=0.0)
    loaders = candidate_backends("auto", shapes, deterministic, DEVICE)
    settings = {"required": None, "deterministic": deterministic, "previous": {}}
    choice = choose_among(loaders, shapes, DEVICE, group=Group.alone(), **settings)
    assert tuple(choice.names) == shapes.operations
    assert not [notice for notice in choice.notices if "not triton" in notice]
    if deterministic:
        assert set(choice.names.values()) == {"triton"}


@pytest.mark.parametrize(
    ("activation", "operation", "form"),
    [
        ("gelu", "bias_gelu", False),
        ("geglu_tanh", "geglu", "tanh"),
        ("geglu", "geglu", "exact"),
        ("quick_geglu", "geglu", "quick"),
        ("squared_relu", None, None),
    ],
)
def test_a_run_checks_its_own_activation_and_no_other(activation, operation, form):
    shapes = workload(activation=activation)
    assert {"bias_gelu", "swiglu", "geglu"} & set(shapes.operations) == {operation} - {None}
    assert not operation or next(probes(operation, shapes, CPU)).arguments[-1] == form


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_with_post_norms_no_bias_joins_the_stream(dropout):
    shapes = workload(post_norms=True, linear_bias=True, hidden_dropout=dropout)
    forms = [probe.arguments for probe in probes("add_norm", shapes, CPU)]
    assert sorted(form[1] is None for form in forms) == [False, True]
    assert all(form[-2:] == (None, False) for form in forms)


@pytest.mark.parametrize(
    ("pattern", "window", "expected"),
    [
        ((True, True, False), 5, [5, None]),
        ((False, False, True), 5, [None, 5]),
        ((False, True), 5, [5, None]),
        ((True,), 5, [5]),
        ((True, False), 19, [None]),
    ],
)
def test_each_kind_of_layer_is_checked_and_the_most_common_is_timed(pattern, window, expected):
    shapes = workload(num_layers=6, window=window, window_pattern=pattern)
    windows = [probe.arguments[3].window for probe in probes("attention", shapes, CPU)]
    assert list(dict.fromkeys(windows)) == expected


GEMMA = {
    "num_layers": 2,
    "window": 7,
    "window_pattern": (True, False),
    "attention_scale": 0.3,
    "attention_softcap": 50.0,
    "attention_dropout": 0.0,
    "post_norms": True,
    "activation": "geglu_tanh",
}


def test_triton_passes_its_start_up_check_for_gemmas_layers():
    shapes = workload(torch.bfloat16, **GEMMA)
    choice = choose_kernels("triton", shapes, DEVICE, deterministic=False, group=Group.alone())
    assert choice.names == dict.fromkeys(shapes.operations, "triton")


@pytest.mark.parametrize("option", ["window", "scale", "softcap"])
def test_the_check_notices_an_option_that_is_ignored(option):
    def careless(query, key, value, options):
        return attention.attention(query, key, value, options._replace(**{option: None}))

    inputs = probes("attention", workload(torch.bfloat16, **GEMMA), DEVICE)
    verdicts = try_out({"careless": careless}, inputs, DEVICE, timed=False, deterministic=False)
    assert "off the reference" in verdicts["careless"]


def test_the_check_reaches_the_rotation_that_is_done_in_place(monkeypatch):
    def never_in_place(sources, targets, *rest, move=rope_triton._move):
        if targets is not None:
            move(sources, targets, *rest)

    monkeypatch.setattr(rope_triton, "_move", never_in_place)
    inputs, candidates = probes("split_qkv", workload(), DEVICE), {"ours": rope_triton.split_qkv}
    verdicts = try_out(candidates, inputs, DEVICE, timed=False, deterministic=False)
    assert "off the reference" in verdicts["ours"]


def test_triton_by_name_refuses_a_head_that_it_cannot_take():
    shapes = workload(head_size=272)
    with pytest.raises(UsageError, match="up to 256, not 272"):
        choose_kernels("triton", shapes, DEVICE, deterministic=False, group=Group.alone())


def test_checking_leaves_pytorchs_generator_alone():
    before = torch.get_rng_state()
    for operation in workload().operations:
        next(probes(operation, workload(), CPU)).expected()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_one_wrong_element_in_a_million_is_noticed(value):
    expected = torch.ones(1000, 1000)
    actual = expected.bfloat16()
    assert mismatch([actual], [expected]) is None
    actual[-1, -1] = value
    assert "off the reference" in mismatch([actual], [expected])
