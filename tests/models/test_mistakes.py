"""A mistake in a user's layer is refused by name, or caught by `verify`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megazero
import megazero.nn as mz
from megazero.errors import UsageError
from tests.models.commands import run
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
            case "batch norm":
                x = self.statistics(x)
            case "mean over the micro-batch":
                x = x - x.mean(0)
        return x + self.down(inner)


spec = megazero.ModelSpec(model_type="mistaken", block=Block, options={"mistake": "none"})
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
    "none": None,
}


def refusals(folder):
    found = {}
    for mistake in REFUSALS:
        options = folder / f"{mistake.replace(' ', '-')}.yaml"
        try:
            trainer = make_trainer(f"{MODEL} --tp 2 --config {options}")
            trainer.step(own_batches(trainer, 0))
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
