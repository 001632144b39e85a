"""Makes a pipeline layer of an nn.Module: finds its parameters, names them, and places it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from megazero.errors import UsageError
from megazero.models.attention import SelfAttention
from megazero.models.block import TransformerBlock
from megazero.models.context import BuildContext
from megazero.models.dropout import Dropout
from megazero.models.embedding import Embedding
from megazero.models.fp8 import use_fp8
from megazero.models.initial_values import RecordInitialization
from megazero.models.lm_head import LMHead
from megazero.models.lora import add_adapters
from megazero.models.mlp import MLP
from megazero.models.router import Router
from megazero.models.spec import ModelSpec
from megazero.pipeline.layers import Layer
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.randomness import digest
from megazero.sharding.spec import MUON_GROUP, ParamSpec, Segment

EMBEDDING = -1  # Layers are numbered as blocks are. The head is number `num_layers`.
_ADOPTED = "megazero_name"  # An attribute that marks a plain parameter as one layer's.


def is_built_in(spec: ModelSpec, number: int, num_layers: int) -> bool:
    own = (
        spec.embedding if number == EMBEDDING else spec.block if number < num_layers else spec.head
    )
    return own is None


def make_layer(
    spec: ModelSpec, build: BuildContext, number: int, seed: int
) -> tuple[Layer, dict[str, Tensor]]:
    """Also gives the values that its plain parameters start from, by name."""
    if number == EMBEDDING:
        module = _construct("embedding", seed, build, spec.embedding or Embedding)
        layer = Layer("embedding", "embedding", module, module, [], type(module) is not Embedding)
    elif number == build.config.num_layers:
        module = _construct("head", seed, build, spec.head or LMHead)
        layer = Layer("head", "head", module, module, [])
    else:
        name = f"layers.{number}"
        module = _construct(name, seed, build, spec.block or TransformerBlock, number)
        layer = Layer(name, "block", module, module, [])
    _check_parts(layer)
    if build.config.lora_rank:
        add_adapters(layer, build)
    initial = _find_parameters(layer, build)
    if build.fp8 and build.fp8.covers(number, build.config.num_layers):
        use_fp8(layer, build)
    if layer.kind == "block" and build.optimizer.kind == "muon":
        _give_matrices_to_muon(layer, build.optimizer.muon_skips_router)
    for path, part in module.named_modules(prefix=layer.name):
        for key, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, key, buffer.to(build.parallel.device))
        if isinstance(part, Dropout):
            part.place(path)
        if isinstance(part, TransformerBlock | SelfAttention | MLP):
            part.fuses = all(_is_stock(getattr(part, name)) for name in part.FUSED_PARTS)
    return layer, initial


def _give_matrices_to_muon(layer: Layer, skip_routers: bool) -> None:
    kinds = (nn.Embedding, Router) if skip_routers else nn.Embedding
    skipped = {id(x.weight) for x in layer.module.modules() if isinstance(x, kinds)}
    for sharded in layer.sharded_params:
        spec = sharded.spec
        if (len(spec.shape) == 2 or spec.own_experts) and id(sharded.param) not in skipped:
            sharded.spec = replace(spec, optimizer_group=MUON_GROUP)


def _is_stock(part: nn.Module) -> bool:
    """A fused path calls neither a part's hooks nor its `forward`, so both must be ours."""
    return all(
        type(module).__module__.startswith("megazero.")
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        for module in part.modules()
    )


def _check_parts(layer: Layer) -> None:
    for path, part in layer.module.named_modules(prefix=layer.name):
        for kind, end in ((Embedding, "embedding"), (LMHead, "head")):
            if isinstance(part, kind) and layer.kind != end:
                raise UsageError(
                    f"{path} is an {kind.__name__}, whose vocabulary table only the model's {end} "
                    "may hold; give this layer parameters of its own"
                )
        if isinstance(part, nn.modules.dropout._DropoutNd) and part.p:
            raise UsageError(
                f"{path} draws from PyTorch's random generator, so its result would depend on "
                "the layout; use megazero.nn.Dropout"
            )


def _construct(
    name: str, seed: int, build: BuildContext, factory: Callable[..., object], *arguments: int
) -> nn.Module:
    """With a generator of the layer's own, so that plain parameters start alike in any layout."""
    build.parallel.declared.clear()
    device = "meta" if build.parallel.device.type == "meta" else "cpu"
    ours = factory in (Embedding, TransformerBlock, LMHead)
    recording = nullcontext() if ours else RecordInitialization(name, build)
    with torch.random.fork_rng(devices=[]), torch.device(device), recording:
        torch.default_generator.manual_seed(digest(seed, name, bits=64))
        module = factory(build, *arguments)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} must be an nn.Module, not a {type(module).__name__}")
    return module


def _find_parameters(layer: Layer, build: BuildContext) -> dict[str, Tensor]:
    parallel, initial = build.parallel, {}
    declared = {
        id(sharded.param): sharded for sharded in (*parallel.declared, *build.tables.values())
    }
    parallel.declared.clear()
    for name, param in list(layer.module.named_parameters(prefix=layer.name)):
        if sharded := declared.get(id(param)):
            sharded.spec = replace(sharded.spec, name=sharded.spec.name or name)
            _check_split(sharded.spec, parallel.group.size)
        elif hasattr(param, _ADOPTED):
            raise UsageError(
                f"{name} was made outside its layer's constructor, and so other layers or stages "
                "may hold it too; layers share nothing but a tied embedding"
            )
        elif not param.is_floating_point():
            raise UsageError(f"{name} is of type {param.dtype}; make it a buffer")
        else:
            initial[name] = param.data
            spec = ParamSpec(name, tuple(param.shape), partial_gradient=True)
            sharded = ShardedParam.adopt(param, spec, parallel.dtype, parallel.device)
            setattr(param, _ADOPTED, name)
        if any(other.spec.name == sharded.spec.name for other in layer.sharded_params):
            raise UsageError(f"two parameters are named {sharded.spec.name}; rename one")
        layer.sharded_params.append(sharded)
    return initial


def _check_split(spec: ParamSpec, ranks: int) -> None:
    if spec.split_dim is None or spec.embedding:  # A vocabulary is padded.
        return
    for segment in spec.segments or (Segment("", spec.shape[spec.split_dim]),):
        pieces, rest = divmod(segment.length, segment.multiple_of)
        # Several ranks may hold one key/value head.
        shared = segment.multiple_of > 1 and pieces and ranks % pieces == 0
        if rest or (pieces % ranks and not shared):
            entries = f"{segment.length / segment.multiple_of:g} x {segment.multiple_of}"
            raise UsageError(
                f"{spec.name} cannot be split over --tensor-model-parallel-size {ranks}: "
                f"{segment.name or f'dimension {spec.split_dim}'} has {entries} entries"
            )
