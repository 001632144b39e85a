import pytest
import torch

from benchmarks import kernel_bench
from benchmarks.kernel_bench import HEADINGS, Row


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size, by itself")
def test_the_benchmark_times_and_checks_every_kernel(capsys):
    assert kernel_bench.main() == 0
    table = capsys.readouterr().out
    assert "the times mean nothing" in table
    assert table.count("right") == 16
    assert all(f"{target}x, m" in table for target in ("0.9", "2", "0.85"))
    assert "failed" not in table


def test_a_row_says_whether_its_target_is_met():
    cells = Row("attention", 0.002, "SDPA", 0.0019, target=0.9).cells()
    assert cells == ("attention", "2.000", "SDPA", "1.900", "0.95x", "0.9x, met", "right")
    assert len(cells) == len(HEADINGS)
    assert Row("attention", 0.002, "SDPA", 0.0039, 2.0, "wrong").cells()[-2:] == (
        "2x, missed",
        "wrong",
    )
