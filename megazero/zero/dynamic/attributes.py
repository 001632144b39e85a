"""The ds_* attributes, by which scripts and libraries recognise a parameter under ZeRO-3."""

from enum import Enum
from functools import partial
from typing import Any

from torch import Tensor

_NAMES = ("ds_id", "ds_shape", "ds_numel", "ds_status", "ds_persist", "ds_active_sub_modules")


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3  # Never seen: a parameter that is being prefetched counts as not available.


def add_attributes(param: Tensor, number: int, *, persistent: bool) -> None:
    """`ds_status` then follows the guard."""
    status = vars(param).get("ds_status", ZeroParamStatus.AVAILABLE)
    values = number, param.shape, param.numel(), status, persistent, set[int]()
    vars(param).update(zip(_NAMES, values, strict=True))
    # A pickled parameter is a plain one, which opens without megazero.
    vars(param)["__getstate__"] = partial(_without_attributes, vars(param))


def remove_attributes(param: Tensor) -> None:
    for name in (*_NAMES, "__getstate__"):
        vars(param).pop(name, None)


def _without_attributes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: kept for name, kept in state.items() if name not in (*_NAMES, "__getstate__")}
