"""With --bit-exact, every layout gives the same bits, through resumes from one into another."""

import itertools
from typing import NamedTuple

import pytest

from tests.bit_exact.support import EXACT, GPT, LLAMA, pretrain
from tests.checkpoint.runs import assert_same_state, keeping, latest, metrics
from tests.metrics.runs import write_counting
from tests.training.harness import layout

STEPS = 50
MODELS = {"gpt2": GPT, "llama": LLAMA}  # One has dropout, and the other documents.
# fp16 starts so high that it skips some steps, and keeps trying higher scales.
DTYPES = {
    "fp32": "",
    "bf16": "--bf16",
    "fp16": "--fp16 --initial-loss-scale 1048576 --loss-scale-window 5",
}
OFFLOADS = {"none": "", "optimizer": "--offload-optimizer"}
OFFLOADS["both"] = "--offload-optimizer --offload-param"
ENDS_AS_LAYERS = " --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"


class Layout(NamedTuple):
    model: str
    dtype: str
    tp: int
    sp: bool
    pp: int
    dp: int
    schedule: str
    micro: int
    zero: int
    offload: str
    recompute: str

    def flags(self):
        return (
            f"{layout(self.tp, self.pp, self.zero, self.sp)} --micro-batch-size {self.micro} "
            f"--pipeline-schedule {self.schedule} --recompute-granularity {self.recompute} "
            + OFFLOADS[self.offload]
            + ENDS_AS_LAYERS * (self.schedule == "interleaved")
        )


LAYOUTS = [
    Layout("gpt2", "bf16", 1, False, 1, 2, "zero-bubble", 2, 0, "none", "selective"),
    Layout("gpt2", "bf16", 2, True, 1, 2, "gpipe", 1, 1, "optimizer", "none"),
    Layout("gpt2", "bf16", 4, True, 1, 1, "gpipe", 2, 2, "optimizer", "none"),
    Layout("gpt2", "bf16", 4, True, 2, 1, "1f1b", 2, 0, "none", "full"),
    Layout("gpt2", "fp16", 1, False, 2, 1, "interleaved", 1, 0, "none", "selective"),
    Layout("gpt2", "fp16", 1, False, 2, 2, "1f1b", 1, 2, "optimizer", "selective"),
    Layout("gpt2", "fp16", 4, True, 2, 1, "zero-bubble", 2, 3, "both", "none"),
    Layout("gpt2", "fp32", 1, False, 1, 1, "gpipe", 1, 0, "none", "selective"),
    Layout("gpt2", "fp32", 1, False, 2, 1, "1f1b", 2, 3, "both", "none"),
    Layout("gpt2", "fp32", 2, True, 1, 1, "zero-bubble", 2, 2, "none", "selective"),
    Layout("gpt2", "fp32", 2, True, 2, 2, "gpipe", 2, 3, "both", "full"),
    Layout("gpt2", "fp32", 4, True, 2, 1, "interleaved", 2, 1, "none", "selective"),
    Layout("llama", "bf16", 1, False, 1, 1, "1f1b", 2, 3, "none", "full"),
    Layout("llama", "bf16", 1, False, 2, 1, "interleaved", 1, 3, "optimizer", "none"),
    Layout("llama", "bf16", 2, True, 1, 2, "1f1b", 2, 2, "optimizer", "full"),
    Layout("llama", "bf16", 4, False, 1, 2, "zero-bubble", 1, 3, "both", "selective"),
    Layout("llama", "fp16", 1, False, 1, 1, "1f1b", 2, 1, "none", "selective"),
    Layout("llama", "fp16", 2, False, 1, 1, "gpipe", 2, 0, "none", "none"),
    Layout("llama", "fp16", 2, False, 2, 2, "interleaved", 1, 1, "none", "full"),
    Layout("llama", "fp32", 1, False, 1, 1, "zero-bubble", 2, 1, "optimizer", "full"),
    Layout("llama", "fp32", 1, False, 2, 1, "interleaved", 2, 2, "optimizer", "none"),
    Layout("llama", "fp32", 1, False, 2, 1, "interleaved", 2, 3, "both", "none"),
]


def test_the_layouts_cover_every_pair_of_settings():
    impossible = [{"tp": 1, "sp": True}, {"pp": 1, "schedule": "interleaved"}]
    impossible += [{"zero": 0, "offload": "optimizer"}]
    impossible += [{"zero": stage, "offload": "both"} for stage in range(3)]
    for names in itertools.combinations(Layout._fields, 2):
        covered = {tuple(getattr(row, name) for name in names) for row in LAYOUTS}
        for values in itertools.product(*map(set, zip(*covered, strict=True))):
            assert values in covered or dict(zip(names, values, strict=True)) in impossible


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", MODELS)
def test_fifty_steps_through_several_layouts_end_in_one_processs_checkpoint(model, dtype, tmp_path):
    write_counting(tmp_path)
    run = f"{MODELS[model]} {DTYPES[dtype]} --num-layers 2"
    alone, moved = tmp_path / "alone", tmp_path / "moved"
    pretrain(tmp_path, f"{run} {EXACT} {keeping(alone)}")
    rows = [row for row in LAYOUTS if (row.model, row.dtype) == (model, dtype)]
    assert len(rows) > 1
    for number, row in enumerate(rows, 1):
        # Only the first start says how many slices there are.
        flags = f"{run} {EXACT if number == 1 else '--bit-exact'} {row.flags()} {keeping(moved)}"
        flags += f" --exit-interval {-(-STEPS // len(rows))}"
        assert "exit 1" not in pretrain(tmp_path, flags, row.tp * row.pp * row.dp)

    lines = metrics(moved)
    assert lines == metrics(alone)
    assert len({line["fingerprint"] for line in lines if not line["skipped"]}) > 0.7 * STEPS
    assert any(line["skipped"] for line in lines) == (dtype == "fp16")
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    assert latest(moved).metadata["progress"]["iteration"] == STEPS
    assert_same_state(latest(moved), latest(alone))


def test_without_the_flag_these_sizes_do_round_otherwise(tmp_path):
    write_counting(tmp_path)
    for name, flags, ranks in (("alone", "", 1), ("split", "--tp 2", 2), ("copied", "", 2)):
        pretrain(tmp_path, f"{GPT} {flags} --exit-interval 3 {keeping(tmp_path / name)}", ranks)
    last = [metrics(tmp_path / name)[-1] for name in ("alone", "split", "copied")]
    assert len({line["grad_norm"] for line in last}) == 3
    assert "fingerprint" not in last[0]
