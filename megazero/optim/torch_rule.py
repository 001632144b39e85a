"""Any elementwise torch.optim optimizer as an update rule."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from megazero.errors import UsageError
from megazero.optim.rules import Hyperparameters, Update
from megazero.optim.shared_state import changes, copied, emptied, holders, named_state
from megazero.sharding.spec import ParamSpec

_PROBE_SHAPE, _PROBE_CUT, _PROBE_STEPS = (64, 80), 1000, 7
_PLAIN = {"foreach": False, "fused": False, "capturable": False}


class TorchRule:
    """Runs the optimizer's own `step` on this rank's ranges, with its state in the flat buffers.

    Whether that is the same update is found out by trying it. A number that the optimizer keeps
    for a parameter is stored with each element, so that it can be cut anywhere. Unlike the fused
    rules, this one reads from the device.

    `step` runs once for each unit, so each run gets a copy of what the optimizer keeps in its
    groups or in itself, and `advance` changes that once for the whole update.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.state: dict[str, float] = {}
        self.shared: set[str] = set()  # The names of what its steps are known to change there.
        self._name = type(optimizer).__name__
        # Adagrad makes its state when it is built, and not in its first step.
        self._initial = {
            name: (float(value.flatten()[0]) if isinstance(value, Tensor) else value)
            for param, state in optimizer.state.items()
            if isinstance(param, Tensor) and param.numel()
            for name, value in state.items()
        }
        self._examples: dict[str, Any] = {}
        try:
            elementwise = all(self._agrees(optimizer, group) for group in optimizer.param_groups)
        except UsageError:
            raise
        except Exception as error:
            raise self._refusal(f"it cannot update a slice of a parameter ({error})") from error
        if not elementwise:
            raise self._refusal("its update is not elementwise")
        self._optimizer, self._device = optimizer, device

    def apply(self, update: Update) -> None:
        skip, *steps = torch.cat([update.skip[None], update.steps]).tolist()
        if skip:
            return
        optimizer, spans = emptied(self._optimizer), {}
        groups = {id(group): _group(group, []) for group in self._optimizer.param_groups}
        for (start, stop), group, step in zip(update.ranges, update.settings, steps, strict=True):
            if group is not None and start < stop:
                span, param = slice(start, stop), nn.Parameter(update.master[start:stop])
                param.grad = update.grad[span].div_(update.grad_divisor)
                spans[param] = {name: flat[span] for name, flat in update.state.items()}
                groups[id(group)]["params"].append(param)
                optimizer.state[param] = self._state_before(int(step), param, spans[param])
        if spans:
            # All groups, in their order, as a step may tell them apart by their places.
            optimizer.param_groups = list(groups.values())
            for group in optimizer.param_groups:
                group["params"] = group["params"] or [self._stand_in(optimizer, True)]
            optimizer.step()
        for param, stored in spans.items():
            self._store(optimizer.state[param], stored)
        if update.half is not None:
            update.half.copy_(update.master)

    def advance(self, updated: Container[Tensor]) -> None:
        """After the units' updates. One element stands for each group, so all ranks agree."""
        optimizer, scratch = self._optimizer, emptied(self._optimizer)
        for group in optimizer.param_groups:
            param = self._stand_in(scratch, any(own in updated for own in group["params"]))
            scratch.param_groups.append(_group(group, [param]))
        counted = holders(scratch)
        scratch.step()
        pairs: list[tuple[Any, Any]] = [(vars(optimizer), vars(scratch))]
        pairs += [(optimizer.state, named_state(scratch))]
        pairs += [(holder, counted[name]) for name, holder in holders(optimizer).items()]
        pairs += zip(optimizer.param_groups, scratch.param_groups, strict=True)
        for before, after in pairs:
            changed = {name: value for name, value in changes(before, after) if name not in _PLAIN}
            before.update(changed)
            self.shared |= changed.keys()

    def _stand_in(self, optimizer: Optimizer, with_gradient: bool) -> Tensor:
        param = nn.Parameter(torch.ones(1, device=self._device))
        param.grad = torch.ones_like(param) if with_gradient else None
        optimizer.state[param] = self._fresh_state(param)
        return param

    def _state_before(self, step: int, param: Tensor, stored: Mapping[str, Tensor]) -> Any:
        if step == 1:
            return self._fresh_state(param)
        state = {}
        for name, example in self._examples.items():
            if isinstance(example, Tensor) and example.dim():
                state[name] = stored[name]
                continue
            number = step - 1 if name == "step" else stored[name][0].item()
            is_tensor = isinstance(example, Tensor)
            state[name] = example.new_tensor(number) if is_tensor else type(example)(number)
        return state

    def _fresh_state(self, param: Tensor) -> dict[str, Tensor]:
        return {
            name: torch.zeros((), device="cpu") if name == "step" else torch.full_like(param, fill)
            for name, fill in self._initial.items()
        }

    def _store(self, state: Mapping[str, Any], stored: Mapping[str, Tensor]) -> None:
        for name, value in state.items():
            if name == "step" or value is None or value is stored.get(name):
                continue
            if name not in stored:
                raise self._refusal(f"it began to keep {name} after megazero.initialize")
            if isinstance(value, Tensor) and value.dim():
                stored[name].copy_(value)
            else:
                stored[name].fill_(float(value))

    def _agrees(self, optimizer: Optimizer, settings: Hyperparameters) -> bool:
        """Whether a matrix gets the same updates unsharded and in two flat shards."""
        generator = torch.Generator("cpu").manual_seed(0)
        start, *grads = torch.randn(
            (1 + _PROBE_STEPS, *_PROBE_SHAPE), generator=generator, device="cpu"
        ).mul_(torch.linspace(0.1, 3, _PROBE_SHAPE[0], device="cpu")[:, None])
        settings = {**settings, "lr": 0.01}  # A warm-up's rate of 0 would hide everything.
        full, plain = nn.Parameter(start.clone()), emptied(optimizer)
        plain.param_groups = [_group(settings, [full])]
        plain.state[full] = self._fresh_state(full)
        for grad in grads:
            full.grad = grad.clone()
            plain.step()
        self._examples |= {k: v for k, v in plain.state[full].items() if v is not None}
        self.state = {name: 0.0 for name in self._examples if name != "step"}

        self._optimizer, self._device = emptied(optimizer), start.device
        self._optimizer.param_groups = [settings := _group(settings, [full])]
        master, one = start.flatten().clone(), start.new_ones(())
        state = {name: torch.zeros_like(master) for name in self.state}
        specs = [ParamSpec("probe", _PROBE_SHAPE)]
        for step, grad in enumerate(grads, 1):
            for span in ((0, _PROBE_CUT), (_PROBE_CUT, len(master))):
                flat, steps = grad.flatten(), one[None] * step
                self.apply(
                    Update(
                        master, flat, state, None, (span,), [settings], steps, one, 0 * one, specs
                    )
                )
            self.advance({full})
        trained = full.detach().clone()
        if callable(to_evaluation := getattr(plain, "eval", None)):
            to_evaluation()
        if not torch.equal(full, trained):
            raise self._refusal("its eval() changes the weights, from state that would be sharded")
        return bool((master - trained.flatten()).norm() < 1e-4 * (trained - start).norm())

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"the optimizer {self._name} cannot be sharded: {reason}. Use one that treats each "
            "element on its own, such as torch.optim.AdamW, SGD, Adagrad or RMSprop, or else "
            "torch.optim.Muon"
        )


def _group(settings: Hyperparameters, params: list[Tensor]) -> dict[str, Any]:
    plain = {key: value for key, value in _PLAIN.items() if key in settings}
    own = {key: value for key, value in settings.items() if key not in ("params", "param_names")}
    return {**copied(own), **plain, "params": params}
