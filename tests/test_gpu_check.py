"""`make gpu-check` leaves nothing out. tests/cuda/test_gpu_check.py rehearses its parts."""

import math

import pytest

from benchmarks.gpu_check import run_part
from benchmarks.gpu_plan import ROOT, Part, files_with_gpu_tests, layouts, plan


@pytest.mark.parametrize(
    ("command", "seconds", "verdict"),
    [
        ("platform", 60, "pass"),
        ("no_such_module", 60, "FAIL"),
        ("timeit -n 9999999999", 1, "OUT OF TIME"),
    ],
)
def test_each_part_gets_a_verdict(command, seconds, verdict):
    assert run_part(Part("part", command, seconds), seconds)[0] == verdict


SHARED_TESTS = """
import pytest

@pytest.mark.parametrize("number", range(4))
def test_small(number):
    assert number != 3, "a planted failure"
"""


def test_each_test_runs_once_and_any_shares_failure_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_shared.py").write_text(SHARED_TESTS)
    part = Part("part", f"pytest -q --tb=line {tmp_path}", 120, test_processes=2)
    verdict, result = run_part(part, 120)
    assert (verdict, result.splitlines()[0]) == ("FAIL", "3 passed, 1 failed")
    assert "a planted failure" in result


def test_no_test_that_needs_a_gpu_is_left_out(request):
    """Judged by what pytest has collected, which under `make test` is every test."""
    (words,) = (part.command.split() for part in plan(1) if "-m gpu " in part.command)
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    assert marked <= {ROOT / word for word in words}
    assert "tests/kernels/test_large_offsets.py" in words  # Which marks only parameters.


def test_a_marked_test_is_found_in_any_folder(tmp_path):
    (tmp_path / "tests/new").mkdir(parents=True)
    (tmp_path / "tests/new/test_marked.py").write_text("pytestmark = pytest.mark" + ".gpu")
    (tmp_path / "tests/new/test_plain.py").touch()
    assert files_with_gpu_tests(tmp_path) == ["tests/new/test_marked.py"]


@pytest.mark.parametrize("gpus", range(2, 9))
def test_every_axis_is_verified_on_all_gpus(gpus):
    found = layouts(gpus)
    assert {math.prod(layout) for layout in found} == {gpus}
    assert all(max(axis) > 1 for axis in zip(*found, strict=True)) or gpus % 2
    assert sum("megazero verify" in part.command for part in plan(gpus)) == len(found)
    assert sum(part.seconds for part in plan(gpus)) <= 18 * 60


def test_one_gpu_takes_under_thirteen_minutes_and_eight_get_one_3d_layout():
    assert sum(part.seconds for part in plan(1)) < 13 * 60
    assert layouts(8) == [(2, 2, 2)]
