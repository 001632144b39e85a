"""Which parameters are shards and which are copies, and that the norm and the update know it."""

import math

import pytest
import torch

from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    NO_DROPOUT,
    VOCABULARY,
    assert_agree,
    assert_same_tensors,
    layout,
    make_trainer,
    observed_step,
    own_batches,
    sharded_params,
    train,
    train_each,
    weights,
)
from tests.training.oracle import in_our_names, tiny_model, train_plainly


def train_and_show_local_weights(flags, steps):
    trainer = make_trainer(flags)
    results = [observed_step(trainer, own_batches(trainer, step)) for step in range(steps)]
    whole = weights(trainer)
    return (
        results,
        whole,
        {name: sharded.param.detach() for name, sharded in sharded_params(trainer).items()},
    )


@pytest.mark.parametrize(("kv_heads", "tp"), [(1, 2), (2, 4)])
def test_fewer_key_value_heads_than_ranks_equals_transformers(kv_heads, tp, tmp_path):
    model = tiny_model("llama", layers=2, kv_heads=kv_heads)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} {NO_DROPOUT} --micro-batch-size 6"
    reference = train_plainly(model)
    for runs in run_ranks(4, train_each, f"{flags} {layout(tp, zero=2)}"):
        assert_agree(runs[0], reference)


def test_norms_copied_over_tensor_ranks_stay_identical_and_padding_stays_zero():
    flags = f"{LLAMA} --num-layers 2 --qk-layernorm --micro-batch-size 6"
    ranks = run_ranks(2, train_and_show_local_weights, f"{flags} {layout(tp=2, sp=True)}", 5)
    assert_agree(ranks[0][0], run_ranks(1, train, flags, 5)[0])
    first, second = ({k: v for k, v in rank[2].items() if "norm" in k} for rank in ranks)
    assert "layers.1.attention.k_norm.weight" in first
    assert_same_tensors(first, second)
    table = ranks[0][2]["embedding.weight"]
    assert len(table) == 56
    assert not table[VOCABULARY // 2 :].any()


def test_tied_embeddings_on_two_stages_are_one_parameter_with_one_clip(tmp_path):
    model = tiny_model("gpt2", layers=5)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} {NO_DROPOUT} {layout(pp=2, zero=1)} --clip-grad 0.01"
    ranks = run_ranks(4, train_and_show_local_weights, f"{flags} --micro-batch-size 3", 3)
    reference = train_plainly(model, steps=3, clip=0.01)
    for steps, whole, local in ranks:
        assert_agree(steps, reference)
        assert torch.equal(local["embedding.weight"], ranks[0][2]["embedding.weight"])
        for name, wanted in in_our_names(model, lambda parameter: parameter.detach()).items():
            assert (whole[name] - wanted).norm() <= 1e-5 * wanted.norm(), name


def test_a_rule_for_embeddings_reaches_both_tied_copies():
    flags = f"{GPT} {layout(pp=2)} --micro-batch-size 6 --decoupled-lr 0.2"
    first, last = run_ranks(2, train_and_show_local_weights, flags, 2)
    assert torch.equal(first[2]["embedding.weight"], last[2]["embedding.weight"])


def update_norm(flags):
    trainer = make_trainer(flags)
    before = weights(trainer)
    report = trainer.step(own_batches(trainer, 0))
    moves = [(after - before[name]).flatten() for name, after in weights(trainer).items()]
    return report.grad_norm, torch.cat(moves).norm().item()


def test_clipping_makes_an_sgd_update_as_long_as_the_learning_rate():
    flags = f"{GPT} {layout(tp=2)} --micro-batch-size 6 --init-method-std 1 --optimizer sgd"
    grad_norm, moved = run_ranks(2, update_norm, f"{flags} --weight-decay 0 --lr 0.5")[0]
    assert grad_norm > 5
    assert math.isclose(moved, 0.5, rel_tol=1e-4)


def initial_weights(flags):
    return weights(make_trainer(flags))


def test_initial_weights_are_the_same_bits_in_every_layout_and_no_two_layers_are_alike():
    alone = run_ranks(1, initial_weights, GPT)[0]
    assert_same_tensors(run_ranks(8, initial_weights, f"{GPT} {layout(2, 2, 3)}")[0], alone)
    matrices = [alone[f"layers.{number}.mlp.up.weight"] for number in range(3)]
    assert len({matrix.sum().item() for matrix in matrices}) == 3
    assert matrices[0].std().item() == pytest.approx(0.1, rel=0.05)
    residual = alone["layers.0.mlp.down.weight"]
    assert residual.std().item() == pytest.approx(0.1 / math.sqrt(6), rel=0.05)
