"""However a global batch is cut up, it gives one gradient."""

from dataclasses import replace

import pytest
import torch

from megazero.data.loader import load_step
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LENGTH,
    NO_DROPOUT,
    assert_agree,
    global_batch,
    layout,
    make_trainer,
    micro_batch,
    observed_step,
    own_batches,
    sharded_params,
    train_each,
)
from tests.training.oracle import masked_loss, tiny_model, train_plainly


@pytest.fixture
def imported(tmp_path):
    model = tiny_model("gpt2", layers=4)
    model.save_pretrained(tmp_path)
    return model, f"--init-from-hf {tmp_path} {NO_DROPOUT}"


def step_on(flags, pieces):
    """One step in which the data ranks take turns at the (tokens, mask) pieces."""
    trainer = make_trainer(flags)
    data = trainer.topology.data
    return [observed_step(trainer, [micro_batch(*p) for p in pieces[data.rank :: data.size]])]


def reference_on(model, pieces):
    def loss_of(_):
        total = sum(
            masked_loss(model, *piece) * piece[1].sum() for piece in pieces if piece[1].any()
        )
        return total / sum(mask.sum() for _, mask in pieces)

    return train_plainly(model, steps=1, loss_of=loss_of)


def test_micro_batches_of_1_7_0_and_30_tokens_are_weighted_by_their_tokens(imported):
    model, flags = imported
    pieces = [
        (global_batch(count, 3)[0], (torch.arange(3 * LENGTH) < count).float().view(3, -1))
        for count in (1, 7, 0, 30)
    ]
    steps = run_ranks(2, step_on, f"{flags} {layout(zero=2)}", pieces)[0]
    assert_agree(steps, reference_on(model, pieces))


def test_a_batch_with_no_token_at_all_has_a_zero_gradient():
    tokens, mask = global_batch(0)
    (step,) = run_ranks(1, step_on, GPT, [(tokens, 0 * mask)])[0]
    assert (step.loss, step.norm) == (0, 0)


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_micro_batches_of_different_lengths_pass_through_a_pipeline(imported, schedule):
    model, flags = imported
    pieces = [global_batch(length, 2, length) for length in (12, 3, 8, 5, 11)]
    flags += f" {layout(pp=2)} --pipeline-schedule {schedule}"
    assert_agree(run_ranks(2, step_on, flags, pieces)[0], reference_on(model, pieces))


def test_accumulation_does_not_scale_the_gradient():
    runs = [f"{GPT} --global-batch-size 8 --micro-batch-size {size}" for size in (8, 2, 1)]
    whole, *accumulated = run_ranks(1, train_each, *runs)[0]
    for steps in accumulated:
        assert_agree(steps, whole)


def evaluate(flags, samples):
    trainer = make_trainer(flags)
    data = trainer.topology.data
    batches = load_step(
        samples,
        trainer.config.data,
        first=0,
        count=len(samples),
        data_rank=data.rank,
        data_size=data.size,
        micro_batch_size=2,
        seed=0,
        eod=None,
    )
    totals = trainer.engine.evaluate(batches)
    trainer.topology.world.all_reduce(totals)
    return totals.tolist()


def test_seven_evaluation_samples_on_two_ranks_count_once_each_and_drop_nothing(imported):
    model, flags = imported
    tokens, mask = global_batch(0, 7)
    flags += f" {layout(pp=2, zero=3)} --hidden-dropout 0.5"
    for loss, count in run_ranks(4, evaluate, flags, tokens.numpy()):
        assert count == 7 * LENGTH
        wanted = masked_loss(model, tokens, torch.ones_like(mask)).item()
        assert loss / count == pytest.approx(wanted, rel=1e-5)


def train_frozen(flags, prefixes):
    trainer = make_trainer(flags)
    for name, sharded in sharded_params(trainer).items():
        sharded.param.requires_grad_(not name.startswith(prefixes))
    return [observed_step(trainer, own_batches(trainer, step)) for step in range(2)]


@pytest.mark.parametrize("frozen_blocks", [0, 2])
def test_frozen_early_layers_train_under_recomputation(imported, frozen_blocks):
    model, flags = imported
    body = model.transformer
    for module in (body.wte, body.wpe, *body.h[:frozen_blocks]):
        module.requires_grad_(False)
    prefixes = ("embedding", "positions", *(f"layers.{n}." for n in range(frozen_blocks)))
    flags += f" {layout(pp=2)} --recompute-granularity full --micro-batch-size 4"
    assert_agree(run_ranks(2, train_frozen, flags, prefixes)[0], train_plainly(model))


def second_documents_loss(flags, first_document):
    trainer = make_trainer(flags)
    tokens, _ = global_batch(0, 1)
    tokens[0, :5] = first_document
    second = (torch.arange(LENGTH) >= 5)[None]
    batch = replace(micro_batch(tokens, second.float()), document_starts=5 * second.int())
    trained = observed_step(trainer, [batch])
    return trained.loss


def both_first_documents(flags):
    return [second_documents_loss(flags, token) for token in (1, 2)]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_packed_document_does_not_see_the_one_before_it(backend):
    flags = f"{GPT} --num-layers 1 --num-attention-heads 2 --kernel-backend {backend}"
    one, other = run_ranks(1, both_first_documents, f"{flags} --reset-attention-mask")[0]
    assert one == other
