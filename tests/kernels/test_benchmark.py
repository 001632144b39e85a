import pytest
import torch

from benchmarks import gpu_check, kernel_bench
from benchmarks.kernel_bench import Row


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size, by itself")
def test_the_benchmark_times_and_checks_every_kernel(capsys):
    assert kernel_bench.main() == 0
    output = capsys.readouterr().out
    assert "the times mean nothing" in output
    assert output.count(" ms, ") == 16
    assert all(f"target of {target}x is m" in output for target in ("0.9", "2", "0.85"))
    assert "failed" not in output


def test_a_row_says_whether_its_target_is_met():
    met = Row("attention", 0.002, "SDPA", 0.0019, target=0.9)
    assert str(met) == "attention: 2.000 ms, 0.95x SDPA (the H100 target of 0.9x is met)"
    assert str(Row("attention", 0.002, "SDPA", 0.0039, 2.0, "NaN")).endswith("missed); WRONG: NaN")


SHARED_TESTS = """
import pytest

@pytest.mark.parametrize("number", range(4))
def test_small(number):
    assert number != 3, "a planted failure"

@pytest.mark.gpu
@pytest.mark.parametrize("number", range(2))
def test_large(number, request):
    assert request.config.getoption("--share") == "0/2"
"""


def test_the_gpu_check_runs_each_test_once_and_reports_any_shares_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_shared.py").write_text(SHARED_TESTS)
    part = gpu_check.LocalChunk("part", f"pytest -q --tb=line {tmp_path}", 1, test_processes=2)
    verdict, result = gpu_check.run_part(part, 120)
    assert (verdict, result.splitlines()[0]) == ("FAIL", "5 passed, 1 failed")
    assert "a planted failure" in result
