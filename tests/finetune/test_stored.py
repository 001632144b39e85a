"""A LoRA checkpoint of a run on chats keeps opening. Never regenerate `stored`.

It holds RUN at iteration 2, in the middle of an epoch, and the metrics of the unbroken run. So it
also holds the masks, the packing and the order of the samples to what they were.
"""

import shutil
from pathlib import Path

import pytest

from tests.models.commands import lines_of, run

STORED = Path(__file__).with_name("stored")
RUN = (
    "finetune --init-from-hf base --data chats.jsonl --data-cache-path cache --epochs 2 --lr 0.02 "
    "--global-batch-size 2 --split 9,1,0 --lora-rank 2 --lora-targets q_proj v_proj down_proj "
    "--lora-dropout 0.1"
)


def test_it_resumes_in_another_layout_and_exports(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run(tmp_path, f"{RUN} --load run --tp 2 --metrics-file rest.jsonl", ranks=2)
    rest, whole = (lines_of(tmp_path / f"{name}.jsonl") for name in ("rest", "whole"))
    for key, wanted in (("loss", whole[2:]), ("final_validation_loss", whole[-1:])):
        got = [line[key] for line in rest if key in line]
        assert got == pytest.approx([line[key] for line in wanted], rel=1e-5)
    output = run(
        tmp_path,
        "export --load run --to adapter",
        "export --load run --to merged --merge-lora --base base",
    )
    assert "as PEFT's adapter" in output and "as LlamaForCausalLM" in output
