"""torch.optim.Muon and the JSON's Muon, beside torch.optim in one process."""

import copy

import pytest
import torch
from torch import nn

import megazero
from megazero.errors import UsageError
from megazero.optim.muon import Muon
from tests.engine.support import (
    CLIP,
    OFFLOAD_OPTIMIZER,
    STAGES,
    Routed,
    assert_same,
    inputs,
    on_ranks,
    same_route,
    settings,
    start,
    train,
)

MUON = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.8}


def matrices(model):
    return [param for param in model.parameters() if param.dim() == 2]


def assert_follows(engine, plain, optimizers, loss_of, tolerance):
    """`tolerance` is a share of how far a parameter has moved."""
    first, ranks = copy.deepcopy(plain.state_dict()), engine.topology.data.size
    got = train(engine, loss_of)
    for step in range(3):
        losses = [loss_of(plain, step, micro, rank) for micro in range(2) for rank in range(ranks)]
        (sum(losses) / len(losses)).backward()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        nn.utils.clip_grad_norm_([param for group in groups for param in group["params"]], CLIP)
        for optimizer in optimizers:
            optimizer.step()
        plain.zero_grad()
    for name, want in plain.state_dict().items():
        assert (got[name] - want).norm() <= tolerance * (want - first[name]).norm(), name


def some_unused(model, step, micro, rank):
    return model(inputs(step, micro, rank), [[0, 1, 2], [1, 0], [2, 0, 1][rank % 2 :]][step])


@on_ranks(3)
def test_pytorchs_muon_runs_at_every_stage(topology):
    # Both iterate in fp32 here. These gradients have a low rank, where bf16 gives mostly noise.
    torch.Tensor.bfloat16, Muon.__init__.__defaults__ = torch.Tensor.clone, (torch.float32,)

    def make(model):
        first, *rest = matrices(model)
        own = {
            "params": [first],
            "nesterov": False,
            "adjust_lr_fn": "match_rms_adamw",
            "ns_steps": 3,
        }
        return torch.optim.Muon([own, {"params": rest}], **MUON)

    for stage in STAGES:
        model, plain = Routed(), Routed()
        config = settings(stage, zero=OFFLOAD_OPTIMIZER if stage == 2 else None)
        engine = start(model, config, topology, optimizer=make(model))
        assert_follows(engine, plain, [make(plain)], some_unused, 1e-4)


class Embedded(Routed):
    def __init__(self):
        super().__init__()
        self.embed_shift = nn.Parameter(torch.ones(1, 12))

    def forward(self, x):
        return super().forward(x + self.embed_shift)


JSON = {"type": "Muon", "params": MUON | {"adam_lr": 0.003, "eps": 1e-3, "ns_method": "gram"}}


@on_ranks(2)
def test_the_jsons_muon_leaves_vectors_and_embeddings_to_adamw(topology):
    for stage in STAGES:
        plain = Embedded()
        rest = [plain.embed_shift, *(param for param in plain.parameters() if param.dim() == 1)]
        optimizers = [
            torch.optim.Muon(matrices(plain)[1:], **MUON),
            torch.optim.AdamW(rest, 0.003, (0.9, 0.95), 1e-3, 0.1),
        ]
        engine = start(Embedded(), settings(stage, optimizer=JSON), topology)
        assert_follows(engine, plain, optimizers, same_route, 0.05)  # As bf16 rounds.


@on_ranks(1)
def test_the_jsons_muon_takes_parameters_in_every_form_and_schedulers_can_read_it(topology):
    model, config = Routed(), settings(1, optimizer=JSON)
    groups = [
        {"params": model.first.weight},
        {"params": model.branches.named_parameters()},
        {"params": [model.last.weight], "use_muon": False},
    ]
    engine = start(model, config, topology, model_parameters=groups)
    found = [(len(group["params"]), group["use_muon"]) for group in engine.optimizer.param_groups]
    assert found == [(1, True), (3, True), (3, False), (1, False)]
    assert engine.optimizer.defaults["lr"] == 0.003
    engine.optimizer.add_param_group({"params": [model.last.bias]})
    before = engine.full_state_dict()["last.bias"].clone()
    assert not torch.equal(train(engine, steps=1)["last.bias"], before)


@on_ranks(2)
def test_a_model_that_was_sharded_as_it_was_made_trains_alike(topology):
    with megazero.zero.Init(topology=topology):
        sharded = Embedded()
    first, second = (start(x, settings(3, optimizer=JSON), topology) for x in (Embedded(), sharded))
    assert_same(train(second), train(first))


@on_ranks(1)
def test_a_matrix_that_comes_after_initialize_is_refused(topology):
    model = Routed()
    engine = start(model, settings(1), topology, optimizer=torch.optim.Muon([model.first.weight]))
    engine.optimizer.add_param_group({"params": [model.last.weight]})
    with pytest.raises(UsageError, match=r"last\.weight was added to Muon after initialize"):
        train(engine)


@on_ranks(2)
def test_it_resumes_bit_for_bit(topology, tmp_path):
    first, second = (start(Embedded(), settings(3, optimizer=JSON), topology) for _ in range(2))
    train(first)
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    assert_same(train(second), train(first))
