"""A checkpoint with the families' model fields keeps opening. Never regenerate `stored`.

It holds RUN at iteration 2, and the metrics of the unbroken run.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.models.commands import lines_of, run

STORED = Path(__file__).with_name("stored")
RUN = (
    "pretrain --hf-config gemma3 --mock-data --seq-length 8 --micro-batch-size 2 --lr 0.01 "
    "--global-batch-size 4 --train-iters 4 --eval-iters 0"
)


def test_it_resumes_in_another_layout_and_exports(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run(tmp_path, f"{RUN} --load run --tp 2 --metrics-file rest.jsonl", ranks=2)
    rest, whole = (lines_of(tmp_path / f"{name}.jsonl") for name in ("rest", "whole"))
    assert [line["loss"] for line in rest] == pytest.approx(
        [line["loss"] for line in whole[2:]], rel=1e-5
    )
    run(tmp_path, "export --load run --to exported")
    source, exported = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("gemma3", "exported")
    )
    assert exported.items() >= source.items()
