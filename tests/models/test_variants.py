"""Changes to the built-in modules take effect, and alike in every layout."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import megazero
import megazero.nn as mz
from tests.models.commands import run
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    NO_DROPOUT,
    assert_agree,
    make_trainer,
    own_batches,
    train_each,
    weights,
)


class Unrotated(nn.Module):
    def forward(self, x, context):
        return x


class Halved(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 0.5 * self.inner(x)


def block(build, layer):
    made = mz.TransformerBlock(build, layer)
    match build.config.options["change"]:
        case "unrotated":
            made.attention.rotary = Unrotated()
        case "idle_hooks":
            for part in made.modules():
                part.register_forward_hook(lambda module, inputs, output: output)
        case "hook_on_mlp":
            made.mlp.register_forward_hook(lambda module, inputs, output: 0.5 * output)
        case "hook_on_down":
            made.mlp.down.register_forward_hook(lambda module, inputs, output: 0.5 * output)
        case "wrapped":
            made.mlp.up, made.attention.qkv = Halved(made.mlp.up), Halved(made.attention.qkv)
        case "initialised":
            nn.init.zeros_(made.mlp.down.weight)
            nn.init.constant_(made.mlp_norm.weight, 0.25)
            made.mlp.up.weight.data.normal_(std=0.2)
        case "scheduled":
            made.iteration = nn.Buffer(torch.zeros(()))
            made.after_step = lambda step: made.iteration.fill_(step.iteration)
    return made


def embedding(build):
    made = mz.Embedding(build)
    made.weight.requires_grad_(build.config.options["change"] != "frozen")
    return made


spec = megazero.ModelSpec(
    model_type="varied", embedding=embedding, block=block, options={"change": "none"}
)


def varied(change, model=GPT):
    return f"{model} {NO_DROPOUT} --model {__name__}:spec --model-options change={change}"


def test_replaced_parts_and_hooks_are_called():
    pairs = [
        (varied("unrotated", LLAMA), f"{LLAMA} {NO_DROPOUT} --position-embedding-type none"),
        (varied("idle_hooks"), f"{GPT} {NO_DROPOUT}"),
        (varied("hook_on_mlp"), varied("hook_on_down")),
    ]
    (results,) = run_ranks(1, train_each, *(flags for pair in pairs for flags in pair))
    for steps, reference in zip(results[::2], results[1::2], strict=True):
        assert_agree(steps, reference)
    assert results[4][0].norm != pytest.approx(results[3][0].norm, rel=1e-3)


def test_hooks_wrappers_and_a_frozen_tied_table_agree_between_layouts():
    runs = [varied(change) for change in ("hook_on_mlp", "wrapped", "frozen")]
    (alone,) = run_ranks(1, train_each, *runs)
    split = run_ranks(4, train_each, *(f"{flags} --tp 2 --pp 2" for flags in runs))[0]
    for steps, reference in zip(split, alone, strict=True):
        assert_agree(steps, reference)
    assert "embedding.weight" not in alone[2][0].gradients


def first_weights():
    return [weights(make_trainer(f"{flags} --tp 2")) for flags in (varied("initialised"), GPT)]


def test_nn_init_sets_how_a_parallel_weight_starts():
    ours, usual = run_ranks(2, first_weights)[0]
    assert not ours["layers.1.mlp.down.weight"].any()
    assert (ours["layers.1.mlp_norm.weight"] == 0.25).all()
    assert torch.equal(ours["layers.1.mlp.up.weight"], 2 * usual["layers.1.mlp.up.weight"])


def iterations_seen():
    trainer, seen = make_trainer(varied("scheduled")), []
    for step in range(2):
        report = trainer.step(own_batches(trainer, step))
        seen.append((report.iteration, trainer.engine.buffers()["layers.0.iteration"].item()))
    return seen


def test_after_step_is_told_the_logs_iteration():
    assert run_ranks(1, iterations_seen) == [[(1, 1), (2, 2)]]


def test_the_guides_snippets_pass_verify_together(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/custom-models.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL))
    code += """
def whole(build, layer):
    made = Block(build, layer)
    made.attention, made.mlp = Attention(build, layer), Feedforward(build)
    return made

spec = megazero.ModelSpec(model_type="guide", block=whole, head=SmoothedHead)
"""
    (tmp_path / "guide.py").write_text(code)
    output = run(tmp_path, f"verify {GPT} --seq-length 12 --model guide.py:spec --tp 2", ranks=2)
    assert "This layout computes what one" in output
