"""A mistake in a user's layer is refused by name, or caught by `verify`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import megazero
import megazero.nn as mz
from megazero.errors import UsageError
from tests.models.commands import STEP, run
from tests.ranks import run_ranks
from tests.training.harness import GPT, NO_DROPOUT, make_trainer, own_batches

OUTSIDE = nn.Linear(24, 24)


class Block(nn.Module):
    """A parallel MLP with the mistake that its option names."""

    def __init__(self, build, layer):
        super().__init__()
        self.mistake, hidden = build.config.options["mistake"], build.config.hidden_size
        inner = hidden + (self.mistake == "odd width")
        self.up = mz.ColumnParallelLinear(build, hidden, inner)
        self.down = mz.RowParallelLinear(build, inner, hidden)
        self.gain, self.loss = nn.Parameter(torch.ones(1)), mz.AuxLoss("extra")
        if self.mistake == "undeclared split":
            self.own = nn.Parameter(torch.ones(inner // build.tp_size))
        if self.mistake == "shared module":
            self.shared = OUTSIDE
        if self.mistake == "batch norm":
            self.statistics = nn.BatchNorm1d(hidden)
        if self.mistake == "head in a block":
            self.early_exit = mz.LMHead(build)
        if self.mistake == "dropout module":
            self.dropout = nn.Dropout(0.1)
        if self.mistake == "dropout in the region":
            self.dropout = mz.Dropout(build, 0.1)
        if self.mistake == "part initialised":
            nn.init.zeros_(self.up.weight[:1])
        if self.mistake == "other distribution":
            nn.init.kaiming_uniform_(self.up.weight)
        if self.mistake == "values assigned":
            self.up.weight.data = torch.zeros_like(self.up.weight)
        if self.mistake == "local fan":
            nn.init.kaiming_normal_(self.down.weight)
        self.core = mz.DotProductAttention(build, layer)
        self.shut = nn.Parameter(torch.zeros(1))
        self.unregistered = [nn.Linear(hidden, hidden)]

    def forward(self, x, context):
        inner = self.up(x)
        match self.mistake:
            case "other shape":
                return x[:, 1:]
            case "other type":
                return x.double()
            case "plain list":
                x = self.unregistered[0](x)
            case "plain dropout":
                x = F.dropout(x, 0.5)
            case "input in the region":
                inner = inner * x[:, :1]
            case "share taken for whole":
                self.loss(inner.sum(1), context)
            case "both regions":
                inner, x = inner * self.gain, x * self.gain
            case "loss by sample":
                self.loss(x.sum(1)[:1], context)
            case "dropout in the region":
                inner = self.dropout(inner, context)
            case "hidden dropout":
                x = x + self.shut * F.dropout(x, 0.5)
            case "share in a loss":
                self.loss(self.up.weight.square().mean(), context)
            case "reentrant checkpoint":
                x = checkpoint(lambda y: y * self.gain, x, use_reentrant=True)
            case "token shift":
                x = x + self.shut * x.roll(1, 0)
            case "capacity":
                x = x * ((x[:, :1] > 0).cumsum(0) <= 2)
            case "register tokens":
                longer = x.new_zeros(2, 9, 1, 4)
                self.core(longer, longer, longer, context)
            case "batch norm":
                x = self.statistics(x)
            case "mean over the micro-batch":
                x = x - x.mean(0)
        return x + self.down(inner)

    def after_step(self, step):
        assert self.gain.shape == (1,)
        if self.mistake == "clamp after the step":
            self.gain.data.clamp_(max=0.5)


class Head(mz.LMHead):
    def forward(self, x, context):
        loss = super().forward(x, context)
        return x.sum(1) if self.build.config.options["mistake"] == "dropped loss" else loss


def embedding(build):
    plain = build.config.options["mistake"] == "one end of a tie"
    return nn.Embedding(3, 3) if plain else mz.Embedding(build)


spec = megazero.ModelSpec(
    model_type="mistaken", embedding=embedding, block=Block, head=Head, options={"mistake": "none"}
)
MODEL = f"{GPT} {NO_DROPOUT} --model {__name__}:spec"
REFUSALS = {
    "undeclared split": "layers.0.own has the shape (12,) with --tensor-model-parallel-size 2",
    "odd width": "layers.0.up.weight cannot be split over --tensor-model-parallel-size 2",
    "shared module": "layers.0.shared.weight was made outside its layer's constructor",
    "other shape": "layers.0 returned torch.float32 (12, 23), and must return",
    "other type": "layers.0 returned torch.float64 (12, 24), and must return",
    "plain list": "that is not among its modules' parameters",
    "plain dropout": "layers.0 draws from PyTorch's random generator",
    "input in the region": "layers.0 mixes its input with a rank's own heads or channels",
    "share taken for whole": "layers.0 treats the result of layers.0.up as whole",
    "both regions": "layers.0.gain is used both on a rank's own heads or channels and on whole",
    "loss by sample": "extra needs a value for each of this rank's 12 tokens",
    "head in a block": "layers.0.early_exit is an LMHead",
    "dropout module": "layers.0.dropout draws from PyTorch's random generator",
    "hidden dropout": "layers.0 draws from PyTorch's random generator",
    "dropout in the region": "layers.0.dropout needs whole rows",
    "part initialised": "layers.0 writes to a parameter of megazero.nn with zero_",
    "other distribution": "megazero.nn with kaiming_uniform_",
    "values assigned": "megazero.nn with an assignment to .data",
    "local fan": "layers.0.down.weight is initialised from the shape of one rank's share",
    "share in a loss": "layers.0 treats layers.0.up.weight as whole",
    "reentrant checkpoint": "pass use_reentrant=False",
    "clamp after the step": "layers.0.after_step uses a parameter",
    "dropped loss": "head calls LMHead.forward without returning its result",
    "one end of a tie": "embedding has no megazero.nn.Embedding; add --untie",
    "none": None,
}


def refusals(folder):
    found = {}
    for mistake in REFUSALS:
        options = folder / f"{mistake.replace(' ', '-')}.yaml"
        try:
            trainer = make_trainer(f"{MODEL} --tp 2 --config {options}")
            for step in range(2):
                trainer.step(own_batches(trainer, step))
            found[mistake] = None
        except UsageError as error:
            found[mistake] = str(error)
    return found


def write_options(folder, mistake):
    path = folder / f"{mistake.replace(' ', '-')}.yaml"
    path.write_text(f"model_options:\n  mistake: {mistake}\n")
    return path


def test_each_is_refused_by_name_on_every_rank(tmp_path):
    for mistake in REFUSALS:
        write_options(tmp_path, mistake)
    for found in run_ranks(2, refusals, tmp_path):
        assert found.pop("none") is None
        for mistake, message in found.items():
            assert REFUSALS[mistake] in (message or ""), mistake


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("batch norm", "the buffer layers.0.statistics.running_mean differs between the ranks"),
        ("mean over the micro-batch", "differs from one process's"),
    ],
)
def test_verify_catches_what_depends_on_the_micro_batch(mistake, named, tmp_path):
    flags = f"{MODEL} --seq-length 12 --config {write_options(tmp_path, mistake)}"
    assert named in run(tmp_path, f"verify {flags}", ranks=2, status=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("token shift", "layers.0 mixes tokens outside"),  # Its gate opens after the first step.
        ("capacity", "layers.0 mixes tokens outside"),
        ("register tokens", "attention takes this rank's (2, 6) tokens as they are"),
    ],
)
def test_what_context_parallelism_would_change_is_refused(tmp_path, mistake, message):
    flags = f"pretrain {MODEL} {STEP} --mock-data --lr 0.1 --train-iters 3 --cp 2"
    flags += f" --config {write_options(tmp_path, mistake)}"
    assert message in run(tmp_path, flags, ranks=2, status=2)


def test_a_buffer_that_differs_stops_the_run_before_it_is_saved(tmp_path):
    flags = f"{MODEL} {STEP} --lr 1e-3 --mock-data --save run"
    flags += f" --config {write_options(tmp_path, 'batch norm')}"
    assert "running_mean differs" in run(tmp_path, f"pretrain {flags}", ranks=2, status=1)
    assert not list(tmp_path.glob("run/iter_*"))
