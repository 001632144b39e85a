"""The wheel, installed elsewhere, runs the demo on a machine with no compiler and no extras."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source, built = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("built")
    hidden = shutil.ignore_patterns(".*", "build", "dist", "megazero-demo", "*.egg-info", "venv")
    shutil.copytree(ROOT, source, symlinks=True, ignore=hidden, dirs_exist_ok=True)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", built, source]
    subprocess.run(build, check=True, capture_output=True, timeout=120)
    (path,) = built.glob("megazero-*-py3-none-any.whl")
    return zipfile.ZipFile(path)


def test_the_wheel_has_all_the_source_under_one_name(wheel):
    sources = {
        f"megazero/{p.relative_to(ROOT)}"
        for f in ("models", "kernels", "tools")
        for p in (ROOT / f).glob("*.py")
    }
    assert sources <= set(wheel.namelist())
    assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"megazero"}


def test_the_installed_demo_learns_in_a_3d_layout(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    for extra in ("triton", "transformers", "wandb", "tensorboard", "pyarrow", "zstandard"):
        (tmp_path / "site" / f"{extra}.py").write_text(f"raise ModuleNotFoundError({extra!r})")
    environment = {"PATH": "", "PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "megazero", "demo", "--train-iters", "25"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert "--nproc 8" in done.stdout
    lines = (tmp_path / "megazero-demo/run-1/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["loss"] < json.loads(lines[0])["loss"] - 1
    assert "def " in done.stdout.rpartition("--max-new-tokens")[2]
