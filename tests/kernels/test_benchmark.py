import pytest
import torch

from benchmarks import kernel_bench
from benchmarks.kernel_bench import Row


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size, by itself")
def test_the_benchmark_times_and_checks_every_kernel(capsys):
    assert kernel_bench.main() == 0
    output = capsys.readouterr().out
    assert "the times mean nothing" in output
    assert output.count(" ms, ") == 19
    assert all(f"target of {target}x is m" in output for target in ("0.9", "2", "0.85"))
    assert "failed" not in output


def test_a_row_says_whether_its_target_is_met():
    met = Row("attention", 0.002, "SDPA", 0.0019, target=0.9)
    assert str(met) == "attention: 2.000 ms, 0.95x SDPA (the H100 target of 0.9x is met)"
    assert str(Row("attention", 0.002, "SDPA", 0.0039, 2.0, "NaN")).endswith("missed); WRONG: NaN")
