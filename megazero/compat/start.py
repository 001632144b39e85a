"""deepspeed.initialize and zero.Init: megazero's, with what libraries expect around them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megazero import zero
from megazero.compat.comm import init_distributed
from megazero.engine.initialize import initialize as initialize_engine
from megazero.zero.dynamic.attributes import ZeroParamStatus


class Init(zero.Init):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("mem_efficient_linear", None)  # Backward never keeps a gathered weight.
        if "config" in kwargs:  # Its older name.
            kwargs["config_dict_or_path"] = kwargs.pop("config")
        if kwargs.get("enabled", True):
            init_distributed()  # transformers goes on to ask torch.distributed for its rank.
        super().__init__(*args, **kwargs)


@dataclass
class _Hooks:
    """TRL takes DeepSpeed's hooks off a gathered model, to generate without collectives.

    A gathered model issues none here, so there is nothing to take off or to put back.
    """

    module: nn.Module
    forward_hooks: list[object] = field(default_factory=list)
    backward_hooks: list[object] = field(default_factory=list)

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass


class _SavedStatus:
    """TRL's backward asks a saved weight for its `ds_status`.

    Autograd hands back a plain tensor, which is gathered, and not the parameter with its own.
    """

    def __get__(self, tensor: Tensor | None, kind: type) -> ZeroParamStatus:
        if torch._C._current_autograd_node() is None:
            raise AttributeError(f"{kind.__name__!r} object has no attribute 'ds_status'")
        return ZeroParamStatus.AVAILABLE


def initialize(*args: Any, distributed_port: int | None = None, **kwargs: Any) -> Any:
    init_distributed(distributed_port=distributed_port)
    engine, optimizer, *rest = initialize_engine(*args, **kwargs)
    # Under megazero's own name, a module's `config` goes before the engine's.
    vars(engine)["config"] = engine._config.document
    if optimizer is not None and engine.zero_optimization_partition_weights():
        vars(optimizer)["parameter_offload"] = _Hooks(engine.module)
        vars(engine.module)["ds_external_parameters"] = tuple
        Tensor.ds_status = _SavedStatus()  # type: ignore[attr-defined]
    return engine, optimizer, *rest
