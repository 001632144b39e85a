from pathlib import Path

import pytest

from megazero.config.parse import parse_run
from megazero.models.registry import hf_from_model
from tests.config.command_lines import EXAMPLES
from tests.config.runs import config, reloaded

FOLDER = Path(__file__).parents[2] / "examples"
RECIPES = sorted((FOLDER / "recipes").iterdir())
TOPOLOGIES = sorted((FOLDER / "topologies").iterdir())
PLANNED = {
    "tp4-pp2": ("llama3-70b", 512),
    "tp4-pp4": ("llama3-70b", 64),
    "tp4-pp16": ("gpt3-175b", 1024),
}
WORLDS = PLANNED | {"tp2-cp4": ("llama3-8b-128k", 8)}
WORLDS |= {"tp8-pp4": ("llama3-70b", 512), "tp8-pp16": ("gpt3-175b", 1024)}


@pytest.mark.parametrize("name", EXAMPLES)
def test_megatron_command_line_parses_and_survives_saving(name, tmp_path):
    example = EXAMPLES[name]
    run = parse_run(example.argv(tmp_path), world_size=example.ranks)
    assert run.config.training.iterations == example.iterations
    assert reloaded(run, tmp_path).config == run.config


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda file: file.stem)
def test_recipe_has_the_size_in_its_name(recipe):
    run = parse_run(["--config", str(recipe), "--mock-data"], world_size=8)
    model, size = run.config.model, recipe.stem.split("-")[1]
    size = {"qwen3-8b": "8.2b"}.get(recipe.stem, size)  # Its makers round it down.
    assert hf_from_model(model)["model_type"][:3] == recipe.stem[:3]
    attention = 2 * (model.num_heads + model.num_kv_heads) * model.head_size
    mlp = (3 if model.activation == "swiglu" else 2) * model.ffn_hidden_size
    vocabulary = (1 if model.tied_embeddings else 2) * model.vocab_size
    weights = model.hidden_size * (model.num_layers * (attention + mlp) + vocabulary)
    assert weights == pytest.approx(float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]], rel=0.02)
    assert run.notices == ()


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=lambda file: file.stem)
def test_topology_fits_its_recipe(topology):
    recipe, world = WORLDS.get(topology.stem, ("llama3-8b", 8))
    flags = f"--config {FOLDER}/recipes/{recipe}.yaml --mock-data"
    layout = config(f"{flags} --topology {topology}", world_size=world, defaults=None).layout
    assert layout.world_size == world
    assert layout.zero.stage > 0
