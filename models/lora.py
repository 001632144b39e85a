"""Gives a layer its LoRA adapters, and freezes the rest of it."""

from collections import defaultdict

from megazero.config.lora import split_matrix
from megazero.models.context import BuildContext
from megazero.pipeline.layers import Layer
from megazero.tensor_parallel.linear_function import ParallelLinear
from megazero.tensor_parallel.lora import Adapter


def add_adapters(layer: Layer, build: BuildContext) -> None:
    config = build.config
    assert config.lora_rank and config.lora_alpha
    layer.module.requires_grad_(False)
    segments: dict[str, list[int]] = defaultdict(list)
    for path, segment in map(split_matrix, config.lora_matrices if layer.kind == "block" else ()):
        segments[path] += [] if segment is None else [segment]
    for path, own in segments.items():
        linear = layer.module.get_submodule(path)
        assert isinstance(linear, ParallelLinear)
        linear.lora = Adapter(
            build.parallel,
            f"{layer.name}.{path}",
            linear.sharded_params[0].spec,
            own or None,
            rank=config.lora_rank,
            alpha=config.lora_alpha,
            dropout=config.lora_dropout,
        )
