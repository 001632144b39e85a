"""The real commands, on the CUDA build."""

import json
from pathlib import Path

import pytest

from megazero.tools import demo
from tests.cuda.checks import SANITIZED, assert_quiet, assert_sound
from tests.cuda.runs import run_function, run_python
from tests.data.helpers import random_documents, write_dataset

LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--num-key-value-heads 2 --untie-embeddings-and-output-weights"
)
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
TORCH, TRITON = "--kernel-backend torch", "--kernel-backend triton"
# Between them: each precision, ZeRO stage, kind of offload, schedule and kind of recomputation.
RUNS = {
    "fp32, alone": (None, f"{TORCH} --optimizer sgd --deterministic-mode {DOCUMENTS}"),
    "fp32, ZeRO-0, 1F1B": (4, f"{TORCH} {LLAMA} --pp 2 --recompute-granularity selective"),
    "bf16, ZeRO-1, GPipe": (
        4,
        f"{TORCH} --bf16 --zero-stage 1 --offload-optimizer --pp 2 --pipeline-schedule gpipe",
    ),
    "fp16, ZeRO-2, interleaved": (
        4,
        f"{TORCH} {LLAMA} --fp16 --zero-stage 2 --pp 2 --pipeline-schedule interleaved "
        "--recompute-granularity full",
    ),
    "fp16, ZeRO-3, tensor": (
        4,
        f"{TORCH} --fp16 --zero-stage 3 --offload-param --tp 2 --no-overlap",
    ),
    "bf16, ZeRO-3, zero-bubble, 3D": (
        8,
        f"{TRITON} {DOCUMENTS} --bf16 --zero-stage 3 --offload-optimizer --offload-param "
        "--tp 2 --sequence-parallel --pp 2 --pipeline-schedule zero-bubble",
    ),
}


def pretrain(flags, **options):
    return run_python("pretrain_gpt.py", *flags.split(), **options)


def kernels(run, card):
    return {record["name"] for record in run.trace(card, "kernel")}


@pytest.mark.parametrize("name", RUNS)
def test_a_layout_trains_with_one_sync_a_step_and_no_race(flags, name):
    ranks, layout = RUNS[name]
    run = pretrain(f"{flags} {layout}", ranks=ranks, environment=SANITIZED)
    assert_sound(run, cards=ranks or 1)
    assert all(bool(kernels(run, card)) == (TRITON in layout) for card in run.cards)


def test_compiled_blocks_train_with_inductors_kernels(flags):
    """Not under the sanitizer: PyTorch compiles nothing while it is on."""
    layout = "--bf16 --zero-stage 3 --tp 2 --sequence-parallel"
    run = pretrain(f"{flags} {TRITON} {DOCUMENTS} {layout} --compile", ranks=2)
    assert_sound(run, cards=2)
    assert any(name.startswith("triton_") for name in kernels(run, 0))


def test_the_default_backend_times_its_candidates(flags, tmp_path):
    run = pretrain(f"{flags} {DOCUMENTS} --bf16", environment={"XDG_CACHE_HOME": tmp_path})
    assert_sound(run, cards=1)
    assert any((tmp_path / "megazero/kernels").iterdir())
    assert "kernels: " in run.stdout and ", not " not in run.stdout, "a candidate was turned down"


def test_a_checkpoint_resumes_in_another_layout_and_exports(flags, tmp_path):
    saved, metrics = tmp_path / "run", tmp_path / "metrics.jsonl"
    flags += f" {TORCH} --bf16 --save {saved} --load {saved} --metrics-file {metrics}"
    flags += " --train-iters 5"
    first = "--zero-stage 3 --offload-optimizer --offload-param --async-save --save-interval 1"
    assert_quiet(pretrain(f"{flags} {first} --exit-interval 2", ranks=2, environment=SANITIZED))
    assert_sound(pretrain(f"{flags} --tp 2 --pp 2", ranks=4, environment=SANITIZED), cards=4)
    iterations = [json.loads(line)["iteration"] for line in metrics.read_text().splitlines()]
    assert iterations == [1, 2, 3, 4, 5]
    assert_quiet(run_python("-m", "megazero", "export", "--load", saved, "--to", tmp_path / "hf"))
    assert (tmp_path / "hf/model.safetensors").exists()


def test_a_rollback_skips_an_iteration_and_is_evaluated_in_another_layout(flags, tmp_path):
    saved, metrics = tmp_path / "run", tmp_path / "metrics.jsonl"
    flags += f" {TORCH} --bf16 --save {saved} --load {saved} --metrics-file {metrics}"
    flags += " --train-iters 4 --save-interval 1 --zero-stage 3"
    assert_quiet(pretrain(f"{flags} --exit-interval 2", ranks=2))
    back = "--ckpt-step 1 --iterations-to-skip 3 --keep-checkpoints 1 --offload-optimizer"
    assert_quiet(pretrain(f"{flags} {back}", ranks=2, environment=SANITIZED))
    assert sorted(path.name[-1] for path in saved.glob("iter_*")) == ["1", "4"]
    held_out = write_dataset(tmp_path / "held_out", random_documents(20))
    evaluate = f"evaluate --load {saved} --valid-data-path {held_out} {TORCH} --pp 2"
    words = *evaluate.split(), "--metrics-file", metrics
    assert_quiet(run_python("-m", "megazero", *words, ranks=2, environment=SANITIZED))
    *steps, result = map(json.loads, metrics.read_text().splitlines())
    assert [line["skipped"] for line in steps] == [False, False, True, False]
    assert result["iteration"] == 4 and list(result["validation_losses"]) == [held_out]


def demo_flags(folder):
    return [*demo._RUN.split(), *demo._layout(), *demo.prepare_text(Path(folder))]


def test_the_demos_text_trains_in_a_3d_layout_on_tritons_kernels(tmp_path):
    """As from a shell: a new interpreter, which starts its own eight ranks."""
    (flags,) = run_function(demo_flags, tmp_path).values
    run = run_python("pretrain_gpt.py", *flags, *TRITON.split(), "--train-iters", 3, fresh=True)
    assert_sound(run, cards=8)
    assert "tensor 2 x pipeline 2 x data 2" in run.stdout
    (chosen,) = (line for line in run.stdout.splitlines() if "kernels: " in line)
    assert "triton" in chosen and "torch" not in chosen, chosen
    assert all(step.triton_launches for card in run.cards for step in run.steps(card))
