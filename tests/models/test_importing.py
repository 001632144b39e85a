"""What is imported computes what transformers does, whatever its files hold."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import megazero
import megazero.nn as mz
from megazero.checkpoint.reader import Checkpoint
from megazero.models.families import llama
from tests.models.commands import STEP, lines_of, run
from tests.training.harness import GPT, VOCABULARY
from tests.training.oracle import tiny_model

DATA = f"--dataset {__name__}:dataset"
TRAIN = f"pretrain --init-from-hf model {DATA} {STEP} --lr 0 --metrics-file metrics.jsonl"
KEPT = "--save run --load run --train-iters 3 --exit-interval 1"
TOKENS = torch.randint(VOCABULARY, (4, 13), generator=torch.Generator().manual_seed(0))


def dataset(about):
    """Every step reads all of it."""
    return TOKENS


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama", layers=2).save_pretrained(tmp_path / "model")
    return tmp_path


def edit_weights(folder, change):
    path = folder / "model/model.safetensors"
    tensors = load_file(path)
    change(tensors)
    save_file({name: x.clone() for name, x in tensors.items()}, path, {"format": "pt"})


def transformers_loss(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return pytest.approx(model(TOKENS, labels=TOKENS).loss.item(), rel=1e-5)


def losses(folder):
    return [line["loss"] for line in lines_of(folder / "metrics.jsonl")]


TABLE = "model.embed_tokens.weight"


def test_a_head_of_its_own_under_a_tied_config_is_kept_through_a_resume_and_an_export(folder):
    tied = transformers_loss(folder / "model")
    edit_weights(folder, lambda x: x.update({"lm_head.weight": x[TABLE].flip(0)}))
    assert "they are not tied" in run(folder, f"{TRAIN} {KEPT} --pp 2", ranks=2)
    again = "pretrain --config run/iter_0000002/settings.json"
    run(folder, f"{TRAIN} {KEPT}", again, "export --load run --to out")
    assert losses(folder) == [transformers_loss(folder / "model")] * 3 != [tied] * 3
    assert losses(folder)[0] == transformers_loss(folder / "out")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.update({"lm_head.weight": x[TABLE]}),
        lambda x: x.update({"lm_head.weight": x.pop(TABLE)}),
    ],
    ids=["both", "head only"],
)
def test_a_tied_table_may_be_stored_under_either_name_or_both(folder, change):
    edit_weights(folder, change)
    output = run(folder, f"{TRAIN} --save run")
    assert "not tied" not in output and "no place" not in output
    assert "output.weight" not in Checkpoint(folder / "run/iter_0000001").tensors
    assert losses(folder) == [transformers_loss(folder / "model")]


def test_a_tied_model_can_be_untied(folder):
    run(folder, f"{TRAIN} --untie-embeddings-and-output-weights --save run")
    assert "output.weight" in Checkpoint(folder / "run/iter_0000001").tensors
    assert losses(folder) == [transformers_loss(folder / "model")]


def test_tensors_that_are_left_over_are_named(folder):
    extra = ["score.weight", "model.layers.2.mlp.up_proj.weight"]
    derived = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(folder, lambda x: x.update({name: torch.ones(3) for name in (*extra, derived)}))
    output = run(folder, f"{TRAIN} --pp 2", ranks=2)
    assert f"no place for these tensors of model: {', '.join(sorted(extra))}\n" in output


def test_a_resume_keeps_the_dropout_that_its_checkpoint_has(folder):
    """As that of a release in which it was 0.1 by default."""
    dropout = "--hidden-dropout 0.1 --attention-dropout 0.1"
    run(folder, f"{TRAIN} {dropout} --train-iters 3")
    unbroken = losses(folder)
    run(folder, f"{TRAIN} {KEPT} {dropout}")
    assert "--hidden-dropout stays the checkpoint's 0.1" in run(folder, f"{TRAIN} {KEPT}")
    run(folder, "pretrain --config run/iter_0000002/settings.json")
    assert losses(folder) == unbroken != [transformers_loss(folder / "model")] * 3


def test_fresh_weights_from_a_config_can_be_evaluated_and_exported(tmp_path):
    tiny_model("gemma3", layers=3).config.save_pretrained(tmp_path / "model")
    evaluate = f"evaluate --load run {DATA} --metrics-file metrics.jsonl"
    flags = f"--hf-config model {DATA} {STEP} --lr 0.1 --save run"
    run(tmp_path, f"pretrain {flags}", "export --load run --to out", evaluate)
    (line,) = lines_of(tmp_path / "metrics.jsonl")
    assert line["validation_loss"] == transformers_loss(tmp_path / "out")


def test_a_shape_that_no_family_holds_gets_a_notice_at_the_start(tmp_path):
    output = run(tmp_path, f"pretrain {GPT} {STEP} --mock-data --lr 0 --qk-layernorm")
    assert "export` will refuse this model" in output
    assert "the nearest, gpt2, differs in --qk-layernorm" in output


class ScaledBlock(mz.TransformerBlock):
    def __init__(self, build, layer):
        super().__init__(build, layer)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, context):
        return self.gain * super().forward(x, context)


scaled = megazero.ModelSpec(model_type="scaled", block=ScaledBlock)
exportable = replace(
    scaled,
    from_hf=llama.from_hf,
    to_hf=llama.to_hf,
    hf_names=llama.NAMES | {"layers.{}.gain": ["model.layers.{}.gain"]},
)


def test_a_users_model_starts_from_a_hub_models_weights_and_makes_its_own_round_trip(folder):
    output = run(folder, f"{TRAIN} --model {__name__}:scaled --save run")
    assert "start afresh: layers.0.gain, layers.1.gain" in output
    assert losses(folder) == [transformers_loss(folder / "model")]

    own = f"--model {__name__}:exportable"
    run(folder, f"export --load run --to out {own}")
    assert json.loads((folder / "out/config.json").read_text())["model_type"] == "scaled"
    assert load_file(folder / "out/model.safetensors")["model.layers.1.gain"] == 1
    assert "afresh" not in run(folder, f"{TRAIN} {own} --init-from-hf out")
    assert losses(folder) == [transformers_loss(folder / "model")]
