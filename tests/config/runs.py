"""A small valid run for tests to add flags to."""

import json
import shlex

import pytest

from megazero.config.flag import spelled
from megazero.config.parse import parse_run
from megazero.errors import UsageError

BASE = {
    "num_layers": 12,
    "hidden_size": 96,
    "num_attention_heads": 12,
    "seq_length": 16,
    "micro_batch_size": 2,
    "train_iters": 100,
    "lr": 0.01,
    "mock_data": True,
    "vocab_size": 101,
}
BASE_FLAGS = " ".join(map(spelled, BASE.items()))


def parse(flags="", **options):
    return parse_run(shlex.split(flags), **{"defaults": BASE} | options)


def config(flags="", **options):
    return parse(flags, **options).config


def refusal(flags, **options):
    with pytest.raises(UsageError) as caught:
        parse(flags, **options)
    return str(caught.value)


def reloaded(run, folder):
    """The run that its saved settings give."""
    file = folder / "saved.json"
    file.write_text(json.dumps(run.settings))
    return parse_run(["--config", str(file)], world_size=run.config.layout.world_size)
