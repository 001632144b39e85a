"""Each attention backend on packed documents, and what the start-up contest asks of CUDA."""

import cProfile
import functools
import gc
import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels import attention_flash
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.selection.choice import candidate_backends, choose_kernels
from megazero.kernels.selection.clock import seconds_per_call
from megazero.pipeline.batch import MicroBatch
from tests.cuda import card
from tests.cuda.runs import run_function
from tests.kernels.workloads import workload

GPU = torch.device("cuda", 0)
LENGTH, HEADS, SIZE = 8192, [4, 1, 1], 64
SHAPES = workload(torch.bfloat16, head_size=SIZE, attention_dropout=0.0)
FUSED = ["triton", "triton-tma", "varlen", "flex"]


def starts_of(document_length):
    """As the loader delivers them."""
    starts = torch.arange(LENGTH, dtype=torch.int32)[None] // document_length * document_length
    return MicroBatch(*[starts.pin_memory()] * 6).to(GPU).document_starts


def layer(attention, **settings):
    """A function from the starts to one layer's gradients."""
    fused = torch.empty(1, LENGTH, sum(HEADS), SIZE, dtype=torch.bfloat16, device=GPU)
    inputs = [x.requires_grad_() for x in fused.split(HEADS, dim=2)]
    grad = torch.empty_like(inputs[0])
    return lambda starts: torch.autograd.grad(
        attention(*inputs, AttentionOptions(starts, **settings)), inputs, grad
    )


def counted(call, *args):
    before = card.counts()
    call(*args)
    return card.counts() - before


def python_calls(call, *args):
    profile = cProfile.Profile()
    with torch.autograd.set_multithreading_enabled(False):
        profile.runcall(call, *args)
    return sum(entry.callcount for entry in profile.getstats())


def measure(attention, **settings):
    call = layer(attention, **settings)
    call(starts_of(1000))  # Compiles.
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    starts, held = starts_of(700), torch.cuda.memory_allocated()
    return {
        "first": counted(call, starts),
        "second": counted(call, starts),
        "bytes": torch.cuda.max_memory_allocated() - held,
        "calls": python_calls(call, starts) - python_calls(layer(sum_of_three), starts),
        "shapes": [grad.shape[2] for grad in call(starts)],
    }


def measure_unpacked(attention, **settings):
    """A window without documents."""
    call = layer(attention, window=300, **settings)
    call(None)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return {"first": counted(call, None), "bytes": torch.cuda.max_memory_allocated() - held}


def sum_of_three(query, key, value, *_):
    """The calls that autograd itself takes."""
    return query + key + value


def measure_all():
    warnings.simplefilter("error", UserWarning)
    loaders = candidate_backends("auto", SHAPES, False, GPU)
    offered = {name: load().implementations["attention"] for name, load in loaders.items()}
    results = {name: measure(attention) for name, attention in offered.items()}
    varlen = offered["varlen"]
    results["recomputed"] = measure(functools.partial(checkpoint, varlen, use_reentrant=False))
    results["compiled"] = measure(torch.compile(lambda *x: varlen(*x), fullgraph=True))
    results["windowed"] = {name: measure(offered[name], window=300) for name in offered}
    results["unpacked"] = {name: measure_unpacked(offered[name]) for name in offered}
    flex = offered["flex"]
    capped = {"torch": offered["torch"], "flex": torch.compile(lambda *x: flex(*x), fullgraph=True)}
    results["capped"] = {
        name: measure_unpacked(attention, scale=0.1, softcap=50.0)
        for name, attention in capped.items()
    }
    return results


@pytest.fixture(scope="module")
def measured():
    return run_function(measure_all).values[0]


@pytest.mark.parametrize("name", ["torch", *FUSED, "recomputed", "compiled"])
def test_packed_documents_cost_no_sync_and_no_square_tensor(measured, name):
    first = measured[name]["first"]
    assert (first.syncs, first.pageable_copies, first.pageable_reads) == (0, 0, 0)
    assert measured[name]["shapes"] == HEADS
    assert measured[name]["bytes"] < LENGTH**2  # Which a mask of one byte a pair would take.


@pytest.mark.parametrize("name", [*FUSED, "recomputed", "compiled"])
def test_only_a_micro_batchs_first_layer_works_out_its_documents(measured, name):
    assert measured[name]["first"].launches > measured[name]["second"].launches


@pytest.mark.parametrize("kind", ["windowed", "unpacked", "capped"])
def test_a_window_costs_no_sync_and_no_square_tensor(measured, kind):
    for name, result in measured[kind].items():
        first = result["first"]
        assert (first.syncs, first.pageable_copies, first.pageable_reads) == (0, 0, 0), name
        assert result["bytes"] < LENGTH**2, name


@pytest.mark.parametrize("name", FUSED)
def test_a_window_adds_no_launch_to_a_layer(measured, name):
    assert measured["windowed"][name]["second"].launches == measured[name]["second"].launches


def test_tritons_attention_is_light_on_the_host(measured):
    assert measured["triton"]["calls"] <= 270  # Most are Triton's and autograd's own.
    assert measured["triton"]["second"].triton_launches == 3


def scratch_for_one_token_documents():
    call = layer(functools.partial(attention_flash.attention, "varlen"))
    call(None)
    plain = torch.cuda.max_memory_allocated()
    call(starts_of(1))
    return torch.cuda.max_memory_allocated() / plain


def test_a_sample_of_end_tokens_does_not_exhaust_memory():
    assert run_function(scratch_for_one_token_documents).values[0] < 2


def who_competes():
    causal = replace(SHAPES, document_masks=False)
    runs = [(SHAPES, False), (causal, False), (SHAPES, True)]
    return [set(candidate_backends("auto", *run, GPU)) - {"triton", "torch"} for run in runs]


def test_who_competes_on_an_h100():
    expected = [{"triton-tma", "varlen", "flex"}, {"triton-tma", "cudnn"}, set()]
    assert run_function(who_competes).values[0] == expected


def time_a_kernel():
    calls, x = [], torch.empty(8, device=GPU)
    before = card.counts()
    seconds = seconds_per_call(lambda: calls.append(x.neg_()), GPU)
    used = card.counts() - before
    return seconds, used.launches - len(calls), used.syncs


def test_each_timed_batch_is_queued_behind_a_kernel_that_holds_the_card():
    seconds, holds, syncs = run_function(time_a_kernel).values[0]
    assert seconds > 0 and holds == syncs == 4


def start_with_addmm(works):
    def broken(*args, **kwargs):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    if not works:
        torch.addmm = broken
    try:
        return choose_kernels(
            "torch", SHAPES, GPU, deterministic=False, group=Group.alone()
        ).notices
    except UsageError as error:
        return str(error)


def test_even_pytorchs_kernels_start_with_a_check_of_the_weight_gradients_matmul():
    assert run_function(start_with_addmm, True).values == [()]
    (refusal,) = run_function(start_with_addmm, False).values
    assert "torch.addmm" in refusal and "CUBLAS_STATUS_NOT_SUPPORTED" in refusal


def attend_with_a_past():
    loaders = candidate_backends("auto", replace(SHAPES, document_masks=True), False, GPU)
    counts = {}
    for name in FUSED:
        attention = loaders[name]().implementations["attention"]
        inputs = [
            torch.empty(1, length, heads, SIZE, dtype=torch.bfloat16, device=GPU).requires_grad_()
            for length, heads in zip((1000, LENGTH, LENGTH), HEADS, strict=True)
        ]

        def call(starts, attention=attention, inputs=inputs):
            out = attention(*inputs, AttentionOptions(starts))
            torch.autograd.grad(out, inputs, torch.empty_like(out))

        call(starts_of(1000))  # Compiles.
        counts[name] = counted(call, starts_of(700))
    return counts


def test_each_takes_queries_with_a_past_without_a_sync():
    for name, counts in run_function(attend_with_a_past).values[0].items():
        assert counts.syncs == counts.pageable_copies == 0, name
