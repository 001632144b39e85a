"""A resumed run is the run that never stopped."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from megazero.checkpoint.manifest import Manifest
from megazero.checkpoint.reader import Checkpoint
from megazero.config.flags import BY_SPELLING
from megazero.config.model import ModelConfig
from megazero.config.optimization import LearningRateConfig, OptimizerConfig
from megazero.training import changes
from tests.checkpoint.runs import (
    GPT2,
    LLAMA,
    assert_same_state,
    contents,
    keeping,
    latest,
    metrics,
    train,
)

VALIDATING = "--eval-interval 3 --eval-iters 1"
FIXTURE = Path(__file__).with_name("format_1")


@pytest.mark.parametrize(
    "flags",
    [
        f"{GPT2} --num-layers 2 --global-batch-size 4 --bf16 --pp 2 --dp 2 --zero-stage 3 "
        f"--offload-optimizer {VALIDATING}",
        # The scale falls from a start that overflows, and rises again.
        f"{LLAMA} --seq-length 32 --global-batch-size 2 --fp16 --tp 2 --hysteresis 1 "
        "--initial-loss-scale 1048576 --loss-scale-window 2",
    ],
    ids=["bf16", "fp16"],
)
def test_two_resumes_change_no_bit(flags, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(f"{flags} {keeping(whole)}")
    again = f"{flags} {keeping(broken)} --exit-interval 2 --save-interval 1 --async-save"
    outputs = [train(again) for _ in range(3)]
    assert "holds no checkpoint: starting from scratch" in outputs[0]
    assert "stopped at iteration 4 by --exit-interval 2" in outputs[1]
    assert "resumed at iteration 4" in outputs[2] and "checkpoint's" not in outputs[2]
    assert metrics(broken) == metrics(whole)
    assert_same_state(latest(broken), latest(whole))
    assert {line["skipped"] for line in metrics(whole)} == {False, "--fp16" in flags}
    saved = [Checkpoint(folder).metadata for folder in sorted(broken.glob("iter_*"))]
    scales = [each["loss_scale"]["scale"] for each in saved]
    assert any(later > scale for scale, later in pairwise(scales)) == ("--fp16" in flags), scales
    assert len({each["progress"]["run_id"] for each in saved}) == 1


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (GPT2, ["--dp 3 --zero-stage 2", "--tp 2 --pp 2", "--dp 2 --zero-stage 3 --offload-param"]),
        (LLAMA, ["--pp 3", "--tp 4 --sequence-parallel", "--tp 2 --dp 2 --zero-stage 1"]),
    ],
    ids=["gpt2", "llama"],
)
def test_a_run_through_three_layouts_is_the_run_in_one_process(model, layouts, tmp_path):
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    train(f"{model} {keeping(whole)}")
    for layout in layouts:
        train(f"{model} {layout} {keeping(moved)} --exit-interval 2")
    for ours, theirs in zip(metrics(moved), metrics(whole), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = contents(latest(moved)), contents(latest(whole))
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        if key == (key[0], None) and key[0].endswith("qkv.bias"):
            # The keys' bias has no true gradient, and Adam makes full steps of its rounding noise.
            expected[16:32] = ours[key][16:32]
        assert (ours[key] - expected).float().norm() <= 1e-5 * expected.float().norm(), key


def test_loading_and_saving_in_other_layouts_changes_no_bit(tmp_path):
    flags = f"{LLAMA} --bf16 --train-iters 2"
    train(f"{flags} --dp 2 --zero-stage 1 --save {tmp_path}/0")
    for number, layout in enumerate(["--dp 3 --zero-stage 3", "--tp 2 --pp 2", ""]):
        train(f"{flags} {layout} --load {tmp_path}/{number} --save {tmp_path}/{number + 1}")
        assert_same_state(latest(tmp_path / str(number + 1)), latest(tmp_path / "0"))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """Eight ranks in a 3D layout saved it, and went on to write the metrics beside it."""
    settings = FIXTURE / "iter_0000002/settings.json"
    output = train(
        f"--config {settings} --tp 1 --pp 1 {keeping(tmp_path / 'run')} --load {FIXTURE}"
    )
    assert "resumed at iteration 2" in output and "checkpoint's" not in output
    for ours, theirs in zip(metrics(tmp_path / "run"), metrics(FIXTURE)[2:], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Checkpoints of iterations 2 and 4, of 6."""
    folder = tmp_path_factory.mktemp("base") / "run"
    train(f"{GPT2} {keeping(folder)} --save-interval 2 --exit-interval 4")
    return folder


@pytest.fixture
def copied(base, tmp_path):
    shutil.copytree(base.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def test_changes_that_break_the_run_are_refused_together(base):
    output = train(
        f"{GPT2} --load {base} --hidden-size 32 --train-iters 9 --optimizer sgd", fails=True
    )
    assert "exit 2" in output
    assert "--hidden-size is 32; the checkpoint has 16" in output
    assert "--train-iters) is 54; the checkpoint has 36" in output
    assert "--override-opt_param-scheduler" in output and "--no-load-optim" in output


def test_other_changes_are_named_and_followed(copied):
    output = train(
        f"{GPT2} {keeping(copied)} --train-iters 7 --override-opt_param-scheduler --seed 5 "
        "--global-batch-size 3 --hidden-dropout 0 --optimizer sgd --no-load-optim --bf16"
    )
    for named in ("--seed is 5", "sample order", "--global-batch-size is 3", "--hidden-dropout"):
        assert named in output
    assert [line["consumed_samples"] for line in metrics(copied)[3:]] == [24, 27, 30, 33]
    stored = latest(copied).tensors["embedding.weight"]
    assert (stored.state, stored.steps) == (("momentum_buffer",), 3)


def test_a_longer_run_keeps_its_sample_order_where_it_can(base):
    output = train(f"{GPT2} --load {base} --train-iters 7 --override-opt_param-scheduler")
    assert "--train-iters is 7; the checkpoint has 6" in output and "order" not in output


def test_every_setting_of_the_model_and_the_optimizer_has_a_name():
    sections = {
        "model": ModelConfig,
        "learning_rate": LearningRateConfig,
        "optimizer": OptimizerConfig,
    }
    for section, kind in sections.items():
        assert (
            kind.__dataclass_fields__.keys() - {"init_std", "lora_targets", "unit", "stated"}
            == changes.NAMES[section].keys()
        )
    names = " ".join(name for fields in changes.NAMES.values() for name in fields.values())
    flags = [word.strip("(),") for word in names.split() if "--" in word]
    assert all(flag[2:].replace("-", "_") in BY_SPELLING for flag in flags)


def test_a_setting_that_one_release_lacks_is_never_assumed_to_agree(copied):
    folder = copied / "iter_0000004"
    manifest = Manifest.read(folder)
    model = manifest.metadata["config"]["model"]
    del model["zero_centered_gain"]
    (folder / "manifest.json").write_bytes(manifest.encode())
    output = train(f"{GPT2} --load {copied} --apply-layernorm-1p", fails=True)
    assert "--apply-layernorm-1p is on; the checkpoint has off" in output
    assert output.count("the checkpoint has") == 1

    model["telescope"] = 4
    (folder / "manifest.json").write_bytes(manifest.encode())
    output = train(f"{GPT2} --load {copied}", fails=True)
    assert "records telescope" in output and "upgrade megazero" in output


def test_finetuning_takes_the_weights_alone(copied, tmp_path):
    next(copied.glob("iter_0000004/optimizer_*")).unlink()
    tuned = tmp_path / "tuned"
    train(f"{GPT2} {keeping(tuned)} --load {copied} --finetune --lr 0 --exit-interval 1")
    before, after = latest(copied), latest(tuned)
    assert all(torch.equal(before.read(name), after.read(name)) for name in before.tensors)
    assert [line["iteration"] for line in metrics(tuned)] == [1]
    assert after.tensors["embedding.weight"].steps == 1
    assert after.metadata["progress"]["run_id"] != before.metadata["progress"]["run_id"]


def test_damage_falls_back_aloud_and_never_to_fresh_weights(base, copied):
    shard = copied / "iter_0000004/model_00000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    output = train(f"{GPT2} {keeping(copied)} --exit-interval 4")
    assert f"{shard} has" in output and f"falling back to {copied}/iter_0000002" in output
    assert metrics(copied) == metrics(base)
    assert_same_state(latest(copied), latest(base))

    shard.unlink()
    (copied / "iter_0000002/manifest.json").unlink()
    output = train(f"{GPT2} --dp 2 {keeping(copied)}", fails=True)
    assert f"{shard} is missing" in output and "iter_0000002/manifest.json" in output
    assert metrics(copied) == metrics(base)


def test_pruning_spares_the_checkpoints_of_other_runs(copied):
    train(
        f"{GPT2} --load {copied} --finetune --save {copied} --save-interval 3 --keep-checkpoints 1"
    )
    kept = sorted(path.name for path in copied.iterdir() if path.is_dir())
    assert kept == ["iter_0000002", "iter_0000004", "iter_0000006"]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"latest_checkpointed_iteration.txt": "release"}, "--load {}", "not hold an iteration"),
        ({"config.json": "", "model.safetensors": ""}, "--load {}", "use --init-from-hf"),
        ({"release/mp_rank_00/model_optim_rng.pt": ""}, "--load {}/release", "of Megatron-LM"),
        ({"iter_0000006/__0_0.distcp": ""}, "--save {}", "of Megatron-LM"),
        ({}, "--load {} --finetune", "--finetune needs weights"),
        ({"file": ""}, "--save {}/file/run", "cannot write to --save"),
    ],
)
def test_a_wrong_folder_is_refused_before_training(tmp_path, files, flags, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    output = train(f"{GPT2} --log-interval 1 {flags.format(tmp_path)}", fails=True)
    assert "exit 2" in output and message in output and "lm loss" not in output
