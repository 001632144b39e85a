"""Context parallelism changes nothing that is computed, beside any other setting."""

import functools
import itertools
from typing import NamedTuple

import pytest
import torch

from megazero.diagnostics.dry_run import dry_run
from megazero.diagnostics.verify import observed_step
from tests.finetune.support import train_each as train_on_chats
from tests.finetune.test_training import LORA, alone, command
from tests.models.commands import lines_of, run
from tests.planning.support import LLAMA, configured
from tests.ranks import run_ranks
from tests.training import harness
from tests.training.harness import NO_DROPOUT, assert_agree, layout, train
from tests.training.oracle import masked_loss, tiny_model, train_plainly


class Layout(NamedTuple):
    cp: int
    kind: str
    style: str
    tp: int
    sp: bool
    pp: int
    dp: int
    zero: int
    tied: bool
    recompute: str
    micro: int
    schedule: str
    optimizer: str
    lora: bool


LAYOUTS = [
    Layout(2, "all_gather", "llama", 1, False, 1, 2, 3, False, "none", 2, "1f1b", "adam", True),
    Layout(2, "all_gather", "gpt2", 2, True, 1, 1, 0, True, "full", 1, "zero-bubble", "sgd", False),
    Layout(2, "a2a", "gemma2", 1, False, 2, 1, 1, True, "selective", 2, "gpipe", "sgd", False),
    Layout(2, "a2a", "llama", 1, False, 2, 2, 2, False, "none", 2, "interleaved", "adam", True),
    Layout(
        3,
        "all_gather",
        "gemma2",
        1,
        False,
        2,
        1,
        1,
        True,
        "selective",
        2,
        "interleaved",
        "sgd",
        True,
    ),
    Layout(3, "all_gather", "llama", 1, False, 1, 1, 2, False, "none", 1, "gpipe", "adam", False),
    Layout(3, "a2a", "gpt2", 1, False, 1, 2, 3, False, "none", 1, "zero-bubble", "adam", False),
    Layout(3, "a2a", "llama", 2, True, 1, 1, 0, True, "full", 2, "1f1b", "sgd", True),
]


@pytest.mark.parametrize("own", ["cp", "kind"])
def test_each_size_and_each_kind_meets_every_value_of_every_other_setting(own):
    for other in set(Layout._fields) - {own}:
        covered = {(getattr(row, own), getattr(row, other)) for row in LAYOUTS}
        assert covered == set(itertools.product(*map(set, zip(*covered, strict=True)))), other


def imported_then_chats(imported, chats):
    return train(imported), train_on_chats(chats)[0][0]


@pytest.mark.parametrize("row", LAYOUTS, ids=lambda row: "-".join(map(str, row)))
def test_it_equals_transformers_and_with_dropout_and_documents_one_process(row, shelf, tmp_path):
    model = tiny_model(row.style, tied=row.tied, layers=4)
    model.save_pretrained(tmp_path)
    flags = f"{layout(row.tp, row.pp, row.zero, row.sp)} --cp {row.cp} --cp-comm-type {row.kind}"
    flags += f" --micro-batch-size {row.micro} --pipeline-schedule {row.schedule}"
    flags += f" --recompute-granularity {row.recompute}"
    imported = f"--init-from-hf {tmp_path} {NO_DROPOUT} --optimizer {row.optimizer}"
    # No size divides this length, so the samples are padded.
    chats = f"{command(shelf, row.style)} --seq-length 127 --epochs 1 --attention-dropout 0.2"
    chats += " --hidden-dropout 0.1" + f" {LORA[row.style][0]} --lora-dropout 0.1" * row.lora

    size = row.cp * row.tp * row.pp * row.dp
    ranks = run_ranks(size, imported_then_chats, f"{imported} {flags}", f"{chats} {flags}")

    reference = train_plainly(model, row.optimizer)
    for from_transformers, on_chats in ranks:
        assert_agree(from_transformers, reference)
        assert_agree(on_chats, alone(chats))


def only_one_token(step, *_):
    """All other ranks' tokens are masked, and so are all other micro-batches."""
    tokens = torch.randint(101, (12, 13), generator=torch.Generator().manual_seed(step))
    mask = torch.zeros(12, 12)
    mask[5, (11, 4)[step]] = 1
    return tokens, mask


def train_on_one_token(flags):
    harness.global_batch = only_one_token
    trainer = harness.make_trainer(flags)
    return [observed_step(trainer, harness.own_batches(trainer, step)) for step in range(2)]


def test_one_unmasked_token_gives_its_whole_gradient_and_masked_shards_no_nan(tmp_path):
    model = tiny_model("llama", layers=2)
    model.save_pretrained(tmp_path)
    steps = run_ranks(
        3, train_on_one_token, f"--init-from-hf {tmp_path} --cp 3 --micro-batch-size 6"
    )
    wanted = train_plainly(model, loss_of=lambda step: masked_loss(model, *only_one_token(step)))
    assert_agree(steps[0], wanted)


def variants(flags):
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    same_bits = "--no-overlap --offload-param --recompute-granularity full"
    return [train(f"{flags} {more}", steps=1) for more in ("", same_bits, "--compile")]


@pytest.mark.parametrize("kind", ["all_gather", "a2a"])
def test_overlap_offload_and_recomputation_change_no_bit_and_compiling_only_rounding(kind):
    flags = f"{harness.LLAMA} --num-layers 2 --cp 2 --cp-comm-type {kind} --zero-stage 3"
    plain, same, compiled = run_ranks(2, variants, f"{flags} --micro-batch-size 12")[0]
    harness.assert_identical(same, plain)
    assert_agree(compiled, plain)


def test_tritons_kernels_agree_with_windows_and_dropout():
    flags = f"{harness.LLAMA} --num-layers 1 --num-attention-heads 2 --num-query-groups 1"
    flags += " --window-size 4,0 --global-batch-size 1 --kv-channels 16"
    (steps, _) = run_ranks(2, train, f"{flags} --cp 2 --kernel-backend triton", 1)
    assert_agree(steps, run_ranks(1, train, flags, 1)[0], 1e-4)  # As `verify` allows them.


def test_a_run_resumes_and_evaluates_at_another_size(tmp_path):
    flags = f"pretrain {LLAMA} --hidden-size 32 --seq-length 110 --num-layers 2 --train-iters 4"
    flags += " --reset-attention-mask --vocab-size 50 --eval-iters 1 --attention-dropout 0.1"
    run(tmp_path, f"{flags} --metrics-file whole")
    flags += " --save out --load out --metrics-file parts"
    run(tmp_path, f"{flags} --cp 3 --zero-stage 2 --exit-interval 2", ranks=3)
    run(tmp_path, f"{flags} --cp 2 --cp-comm-type a2a --zero-stage 3", ranks=2)
    whole, parts = (lines_of(tmp_path / name) for name in ("whole", "parts"))
    assert [x["loss"] for x in parts] == pytest.approx([x["loss"] for x in whole], rel=1e-5)
    assert parts[-1]["test_loss"] == pytest.approx(whole[-1]["test_loss"], rel=1e-5)


def test_verify_passes_a_users_layers_and_data_in_16_bits(tmp_path):
    example = "examples.custom_model"
    flags = f"{LLAMA.replace('--mock-data', '')} --model {example}:spec --dataset {example}:dataset"
    output = run(tmp_path, f"verify {flags} --seq-length 16 --cp 2 --bf16 --save .", ranks=2)
    assert "context 2" in output and "computes what one process does" in output


@pytest.mark.parametrize("kind", ["all_gather", "a2a"])
def test_a_ranks_activations_are_its_share(kind):
    def activations(size):
        flags = f"{LLAMA} --num-layers 16 --hidden-size 1024 --num-attention-heads 16 --bf16"
        flags += " --num-key-value-heads 4 --ffn-hidden-size 3584 --seq-length 32768"
        config = configured(
            f"{flags} --global-batch-size 1 --cp {size} --cp-comm-type {kind}", size
        )
        found = dry_run(config, 0)
        return found.peak_bytes - found.state_bytes

    whole, keys_and_values = activations(1), 32768 * 2 * 256 * 2
    for size in (2, 4):
        assert whole / size < activations(size) < 1.15 * whole / size + keys_and_values
