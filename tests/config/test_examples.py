from pathlib import Path

import pytest
import torch
import transformers

from megazero.config.parse import parse_run
from megazero.models.registry import hf_from_model
from tests.config.command_lines import EXAMPLES
from tests.config.runs import config, reloaded

FOLDER = Path(__file__).parents[2] / "examples"
RECIPES = sorted((FOLDER / "recipes").iterdir())
TOPOLOGIES = sorted((FOLDER / "topologies").iterdir())
# What the makers state, where the name does not.
STATED = {"qwen3-8b": "8.2b", "mixtral-8x7b": "46.7b", "deepseek-v3-671b": "671b"}
PLANNED = {
    "tp4-pp2": ("llama3-70b", 512),
    "tp4-pp4": ("llama3-70b", 64),
    "tp4-pp16": ("gpt3-175b", 1024),
    "ep8": ("qwen3-30b-a3b", 32),
    "ep8-pp16": ("deepseek-v3-671b", 2048),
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
    size = STATED.get(recipe.stem, size)
    assert hf_from_model(model)["model_type"][:3] == recipe.stem[:3]
    with torch.device("meta"):
        exported = transformers.AutoConfig.for_model(**hf_from_model(model))
        weights = transformers.AutoModelForCausalLM.from_config(exported).num_parameters()
    assert weights == pytest.approx(float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]], rel=0.02)
    assert run.notices == ()


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=lambda file: file.stem)
def test_topology_fits_its_recipe(topology):
    recipe, world = WORLDS.get(topology.stem, ("llama3-8b", 8))
    flags = f"--config {FOLDER}/recipes/{recipe}.yaml --mock-data"
    layout = config(f"{flags} --topology {topology}", world_size=world, defaults=None).layout
    assert layout.world_size == world
    assert layout.zero.stage > 0
