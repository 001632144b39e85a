"""Tensor, pipeline and ZeRO data parallelism with the same result in every layout."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from argparse import ArgumentParser

    from megazero import nn, zero
    from megazero.api import pretrain
    from megazero.compat.alias import replace_deepspeed
    from megazero.config.model import ModelConfig
    from megazero.data.custom import DatasetContext
    from megazero.distributed.rendezvous import init_distributed
    from megazero.distributed.topology import Topology
    from megazero.engine.initialize import initialize
    from megazero.models.spec import ModelSpec

__version__ = "0.1.0"
__all__ = [
    "DatasetContext",
    "ModelConfig",
    "ModelSpec",
    "Topology",
    "add_config_arguments",
    "init_distributed",
    "initialize",
    "nn",
    "pretrain",
    "replace_deepspeed",
    "zero",
]

_HOMES = {
    "DatasetContext": "megazero.data.custom",
    "ModelConfig": "megazero.config.model",
    "ModelSpec": "megazero.models.spec",
    "pretrain": "megazero.api",
    "replace_deepspeed": "megazero.compat.alias",
    "Topology": "megazero.distributed.topology",
    "init_distributed": "megazero.distributed.rendezvous",
    "initialize": "megazero.engine.initialize",
}


def add_config_arguments(parser: "ArgumentParser") -> "ArgumentParser":
    """DeepSpeed's two flags, for a script that passes its `args` to `initialize`."""
    parser.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed JSON file")
    return parser


def __getattr__(name: str) -> object:
    """Load on first use: help and refusals should not wait for torch."""
    if name in ("nn", "zero"):
        return import_module(f"megazero.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(
        f"module 'megazero' has no attribute {name!r}; it has {', '.join(__all__)}, and "
        "after replace_deepspeed(), `import deepspeed` gives more of DeepSpeed's names"
    )
