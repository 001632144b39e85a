"""Packed chats give the loss and gradients of transformers and PEFT on the same chats unpacked."""

import functools

import pytest
import torch

from megazero.tensor_parallel import loss
from tests.finetune.support import (
    CHATS,
    NO_DROPOUT,
    answer_loss,
    chat_model,
    peft_gradients,
    train_each,
    with_adapters,
)
from tests.ranks import run_ranks
from tests.training.harness import assert_agree, gradient_error, layout
from tests.training.oracle import train_plainly

# By style: our flags, and PEFT's. Gemma's leave out parts of the fused linears.
LORA = {
    "llama": ("--lora-rank 3 --lora-alpha 5", {"lora_alpha": 5, "target_modules": "all-linear"}),
    "gpt2": ("--lora-rank 3", {"lora_alpha": 3, "target_modules": "all-linear"}),
    "gemma2": (
        "--lora-rank 3 --lora-targets q_proj,v_proj up_proj",
        {"lora_alpha": 3, "target_modules": ["q_proj", "v_proj", "up_proj"]},
    ),
}
DROPOUT = "--lora-dropout 0.3 --hidden-dropout 0.1"
LAYOUTS = [
    ("llama", 1, "--micro-batch-size 3"),
    ("gpt2", 3, f"{layout(zero=1)} --offload-optimizer --recompute-granularity selective"),
    # With two key/value heads, each is shared by two of the four ranks.
    ("llama", 4, f"{layout(tp=4, sp=True)} --tp-comm-overlap --micro-batch-size 2"),
    ("gpt2", 4, f"{layout(2, 2)} --pipeline-schedule zero-bubble --micro-batch-size 2"),
    ("gemma2", 4, f"{layout(pp=2, zero=2)} --pipeline-schedule interleaved"),
    (
        "gemma2",
        8,
        f"{layout(2, 2, 3, sp=True)} --offload-param --recompute-granularity full "
        "--micro-batch-size 4",
    ),
]


def command(shelf, style):
    return f"--init-from-hf {shelf / style} --data {shelf}/chats.jsonl --data-cache-path {shelf}"


@functools.cache
def alone(flags):
    return run_ranks(1, train_each, f"{flags} --micro-batch-size 8")[0][0][0]


@pytest.mark.parametrize(("style", "ranks", "flags"), LAYOUTS)
def test_a_layout_equals_transformers_and_peft_and_with_dropout_one_process(
    shelf, style, ranks, flags
):
    ours, theirs = LORA[style]
    full = f"{command(shelf, style)} {NO_DROPOUT}"
    runs = (full, f"{full} {ours}", f"{full} {ours} {DROPOUT}")
    results = run_ranks(ranks, train_each, *(f"{run} {flags}" for run in runs))[-1]
    (whole, _), (adapted, first), (dropped, _) = results

    model = chat_model(style)
    assert_agree(whole, train_plainly(model, loss_of=lambda _: answer_loss(model, CHATS)))
    model = with_adapters(chat_model(style), first, r=3, **theirs).eval()
    wanted = train_plainly(model, loss_of=lambda _: answer_loss(model, CHATS), named=peft_gradients)
    assert_agree(adapted, wanted)
    assert all(grad.any() for grad in adapted[-1].gradients.values())
    assert_agree(dropped, alone(runs[2]))


def compiled_and_eager(flags):
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    return [steps for steps, _ in train_each(f"{flags} --compile", flags)]


def test_compiled_adapters_equal_eager_ones_with_a_split_backward(shelf):
    flags = f"{command(shelf, 'llama')} {LORA['llama'][0]} --lora-dropout 0.3 --micro-batch-size 4"
    flags += f" {layout(tp=2, sp=True)} --pipeline-schedule zero-bubble"
    assert_agree(*run_ranks(2, compiled_and_eager, flags)[0])


def test_in_bf16_a_layout_errs_no_more_than_twice_one_process(shelf):
    flags = f"{command(shelf, 'llama')} {LORA['llama'][0]}"
    split = f"{flags} --bf16 {layout(tp=2, sp=True)} --micro-batch-size 8"
    ((steps, _),) = run_ranks(2, train_each, split)[0]
    exact = alone(flags)
    assert gradient_error(steps, exact) < 2 * gradient_error(alone(f"{flags} --bf16"), exact)
    assert gradient_error(steps, exact) < 0.1 * exact[-1].norm


def rows_with_logits(flags):
    rows, fused = [], loss.fused_linear_cross_entropy

    def counting(hidden, *rest):
        rows.append(len(hidden))
        return fused(hidden, *rest)

    loss.fused_linear_cross_entropy = counting
    train_each(flags)
    return sum(rows)


def test_only_the_answers_tokens_get_logits(shelf):
    answers = [turn["content"] for chat in CHATS for turn in chat if turn["role"] == "assistant"]
    (rows,) = run_ranks(1, rows_with_logits, f"{command(shelf, 'llama')} --epochs 1")
    assert rows == sum(len(answer) + 1 for answer in answers)
