"""Lets a constructor use `nn.init` on a declared parameter, though that has no memory yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from megazero.errors import UsageError
from megazero.models.context import BuildContext
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import Constant, Normal


class RecordInitialization(TorchFunctionMode):
    """Turns a fill of a whole parameter into its spec's `init`, and refuses any other write."""

    def __init__(self, layer: str, build: BuildContext) -> None:
        super().__init__()
        self._layer, self._build = layer, build

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = _written_by(func)
        sharded = self._declared(target) if name and isinstance(target, Tensor) else None
        if sharded is None:
            return func(*args, **kwargs)
        assert isinstance(target, Tensor)
        init = _distribution(name, [*args[1:]], kwargs)
        if init is None or target.shape != sharded.param.shape:
            raise UsageError(
                f"{self._layer} writes to a parameter of megazero.nn with {name}, but no rank "
                "holds its values yet; initialise the whole of it with nn.init.zeros_, ones_, "
                "constant_ or normal_ (of mean 0), or use a plain nn.Parameter"
            )
        sharded.spec = replace(sharded.spec, init=init)
        return target

    def _declared(self, tensor: Tensor) -> ShardedParam | None:
        """The parameter that `tensor` is, or is a view of."""
        candidates = (*self._build.parallel.declared, *self._build.tables.values())
        storage = tensor.untyped_storage()
        return next((s for s in candidates if s.param.untyped_storage() is storage), None)


def _written_by(func: Callable[..., Any]) -> str:
    """The name of a function that changes a tensor's values in place. Otherwise empty."""
    name = getattr(func, "__name__", "")
    if name == "__set__":
        return "an assignment to .data" if func.__self__.__name__ == "data" else ""  # type: ignore[attr-defined]
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return name if in_place or name == "__setitem__" else ""


def _distribution(
    name: str, args: list[Any], kwargs: Mapping[str, Any]
) -> Constant | Normal | None:
    if name == "zero_":
        return Constant(0.0)
    if name in ("fill_", "constant_"):
        return Constant(float(args[0] if args else kwargs.get("val", kwargs.get("value", 0))))
    given = {"mean": 0.0, "std": 1.0, **dict(zip(("mean", "std"), args, strict=False)), **kwargs}
    return Normal(given["std"]) if name == "normal_" and given["mean"] == 0 else None
