"""How a caller's module tree is divided into layers, like FSDP's auto wrap policy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from megazero.config.deepspeed.parse import EngineConfig
from megazero.errors import UsageError
from megazero.sharding.spec import ParamSpec, Segment

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_AMPLE_BUCKET = 2**23  # Elements. Beside this many, a collective's fixed cost no longer shows.


@dataclass(frozen=True)
class WrappedLayer:
    """Parameters that are used together. `make_units` divides them by kind and into buckets."""

    params: list[nn.Parameter]
    owner: nn.Module | None  # Its call all-gathers them. None: they are persistent.


def sharded_parameters(model: nn.Module) -> dict[nn.Parameter, str]:
    """By their first names. Integer parameters are left out: they are treated as buffers."""
    found = {}
    for name, param in model.named_parameters():
        if isinstance(param, nn.parameter.UninitializedParameter) or param.is_meta:
            raise UsageError(
                f"the parameter {name} has no values yet; run a lazy module once, and build a "
                "large model under megazero.zero.Init() and not on the meta device"
            )
        if hasattr(param, "ds_tensor"):
            raise UsageError(
                f"DeepSpeed itself has sharded the parameter {name}, as transformers has it do at "
                "stage 3. Start the script with `megazero launch`, or call "
                "megazero.replace_deepspeed() before anything imports deepspeed"
            )
        if type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UsageError(
                f"the parameter {name} is a {type(param).__name__}, which cannot lie in a flat "
                "buffer. Use plain tensors; for tensor parallelism, pass topology= and set "
                "tensor_model_parallel and partition_dim on each rank's part"
            )
        if param.is_floating_point() or param.is_complex():
            found[param] = name
    return found


def training_dtype(config: EngineConfig) -> torch.dtype | None:
    """What fp16 or bf16 asks for. Without either, each parameter keeps its own."""
    wanted = config.precision.dtype
    return None if wanted == "float32" else getattr(torch, wanted)


def bucket_size(model: nn.Module, config: EngineConfig) -> int:
    """`reduce_bucket_size`, but a small one is raised towards the model's largest parameter.

    That parameter is a unit in any case. transformers' "auto" is the width squared, which would
    give every matrix of a small model collectives of its own.
    """
    largest = max((param.numel() for param in model.parameters()), default=0)
    return max(config.bucket_size, min(largest, _AMPLE_BUCKET))


def wrap_layers(model: nn.Module, config: EngineConfig) -> list[WrappedLayer]:
    """A layer is a block, or whatever module outside the blocks fits a bucket."""
    left, capacity = sharded_parameters(model), bucket_size(model, config)
    for param, name in left.items():
        if param.is_complex() or (training_dtype(config) or param.dtype) not in _DTYPES:
            raise UsageError(
                f"the parameter {name} is {param.dtype}; use float32, bfloat16 or float16"
            )

    def wrap(params: Iterable[nn.Parameter], owner: nn.Module | None) -> Iterator[WrappedLayer]:
        if unclaimed := [param for param in params if left.pop(param, None) is not None]:
            yield WrappedLayer(unclaimed, owner)

    def visit(module: nn.Module, is_block: bool) -> Iterator[WrappedLayer]:
        size = sum(param.numel() for param in module.parameters() if param in left)
        is_container = isinstance(module, _CONTAINERS)
        has_blocks = any(isinstance(inner, _CONTAINERS) for inner in module.modules())
        # The model itself is divided, or nothing would be sharded during its forward.
        indivisible = module is not model and (not has_blocks or (is_block and not is_container))
        if indivisible and size <= capacity:
            yield from wrap(module.parameters(), module)
            return
        yield from wrap(module.parameters(recurse=False), module)
        for child in module.children():
            yield from visit(child, is_container)

    threshold = max(1, config.persistence_threshold) if config.zero.stage == 3 else 0
    return [*wrap([p for p in left if p.numel() < threshold], None), *visit(model, False)]


def spec_of(param: nn.Parameter, name: str, tensor_size: int) -> ParamSpec:
    """Megatron's attributes say how tensor-parallel ranks split a parameter. Without, they copy."""
    shape = tuple(param.shape)
    if tensor_size == 1 or not getattr(param, "tensor_model_parallel", False) or 0 in shape:
        partial = tensor_size > 1 and bool(getattr(param, "sequence_parallel", False))
        return ParamSpec(name, shape, partial_gradient=partial)
    dim, stride = getattr(param, "partition_dim", -1), getattr(param, "partition_stride", 1)
    if dim not in range(len(shape)) or stride < 1 or shape[dim] % stride:
        raise UsageError(
            f"the parameter {name}, of shape {shape}, is marked tensor_model_parallel, but cannot "
            f"be split by its partition_dim {dim} and partition_stride {stride}"
        )
    length = shape[dim] * tensor_size
    segments = tuple(Segment(f"{name}/{index}", length // stride) for index in range(stride))
    logical = (*shape[:dim], length, *shape[dim + 1 :])
    return ParamSpec(name, logical, split_dim=dim, segments=segments)
