"""Where a library relies on more of DeepSpeed than its calls. Each is patched as it is imported."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def count_cpu_ranks(accelerate_state: ModuleType) -> None:
    """Without a GPU, accelerate would count one process, and give each rank all of the data."""
    choose, kinds = accelerate_state.PartialState._prepare_backend, accelerate_state.DistributedType

    @functools.wraps(choose)
    def choose_gloo_too(state: object, *args: Any, **kwargs: Any) -> Any:
        backend, kind = choose(state, *args, **kwargs)
        if kind == kinds.NO and int(os.environ.get("LOCAL_RANK", -1)) >= 0:
            return "gloo", kinds.MULTI_CPU
        return backend, kind

    accelerate_state.PartialState._prepare_backend = choose_gloo_too


def _save_nothing_elsewhere(modeling_utils: ModuleType) -> None:
    """A rank that is given no weights, and writes none, would still read the model's own."""
    save = modeling_utils.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(save).bind(model, *args, **kwargs)
        given = call.arguments
        is_main = given.get("is_main_process", True)
        writes = getattr(model, "should_save_on_this_rank", bool)(is_main)
        if not writes and given.get("state_dict") is None and _is_sharded(model):
            given["state_dict"] = {}
        return save(*call.args, **call.kwargs)

    modeling_utils.PreTrainedModel.save_pretrained = save_pretrained


def _hash_gathered_weights(trl_utils: ModuleType) -> None:
    """TRL names its cache of the reference's log-probabilities after the weights."""
    plain = getattr(trl_utils, "hash_module", None)

    def hash_module(module: Any) -> Any:
        from megazero.zero import GatheredParameters
        from megazero.zero.checksum import checksum

        if plain and not _is_sharded(module):
            return plain(module)
        digest = hashlib.sha256()
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            with GatheredParameters(tensor):
                digest.update(f"{name} {tensor.dtype} {int(checksum(tensor))}".encode())
        return digest.hexdigest()

    vars(trl_utils)["hash_module"] = hash_module


def _parametrize_without_an_edit(_: ModuleType) -> None:
    """PEFT parametrizes experts in each forward, which sets each weight to itself.

    That would count as an edit, which a forward must not make to a sharded parameter.
    """
    from torch.nn.utils import parametrize

    assign = parametrize._maybe_set
    parametrize._maybe_set = lambda dest, src: None if dest is src else assign(dest, src)


def _is_sharded(model: Any) -> bool:
    from megazero.zero.dynamic.guard import Sharded

    return any(isinstance(param, Sharded) for param in model.parameters())


PATCHES: Mapping[str, Callable[[ModuleType], None]] = {
    "accelerate.state": count_cpu_ranks,
    "transformers.modeling_utils": _save_nothing_elsewhere,
    "trl.trainer.utils": _hash_gathered_weights,
    "peft.tuners.lora.layer": _parametrize_without_an_edit,
}
