"""A block's Python calls through the CUDA build's own dispatcher and Triton's own driver."""

from benchmarks.block_costs import host_calls, recipe
from tests.cuda.runs import run_function


def calls_of_each():
    return [host_calls(recipe(name)) for name in ("llama3-8b", "gpt3-1.3b")]


def test_a_block_is_light_on_the_host():
    run = run_function(calls_of_each)
    assert run.cards == [0]
    assert all(100 < calls <= 1200 for calls in run.values[0]), run.values[0]
