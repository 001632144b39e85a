"""Choose an implementation of each operation: the fastest that is right on every rank."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from megazero.config.run import KernelBackend
from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.kernels import apex
from megazero.kernels.interface import Kernels
from megazero.kernels.selection import backends
from megazero.kernels.selection.attention_backends import attention_backends
from megazero.kernels.selection.backends import Backend, torch_kernels
from megazero.kernels.selection.fp8_check import check_fp8
from megazero.kernels.selection.probes import probes
from megazero.kernels.selection.timings import Timings
from megazero.kernels.selection.trial import Verdict, describe, try_out
from megazero.kernels.selection.wgrad_check import check_wgrad
from megazero.kernels.selection.workload import Workload

Loaders = Mapping[str, Callable[[], Backend]]


@dataclass(frozen=True)
class Choice:
    kernels: Kernels
    names: dict[str, str]  # The backend of each operation that the run uses.
    notices: tuple[str, ...]


def choose_kernels(
    backend: KernelBackend,
    workload: Workload,
    device: torch.device,
    *,
    deterministic: bool,
    group: Group,
    previous: Mapping[str, str] | None = None,
) -> Choice:
    """Every member of the group calls this, and all get the same names and notices.

    `previous` is the `names` of the run that this one resumes; `auto` keeps them where it can.
    """
    on_gpu = device.type == "cuda"
    if backend == "apex" and not on_gpu:
        raise UsageError("--kernel-backend apex needs a GPU; use auto, torch or triton")
    if on_gpu:
        check_wgrad(workload, device, group)
        if workload.fp8:
            check_fp8(workload.fp8, workload.dtype, device, group)
        _forget_trials(device)
    # PyTorch's kernels are the reference, and on the CPU they repeat: there is nothing to try.
    if (backend != "triton" and not on_gpu) or (backend == "torch" and not deterministic):
        names = dict.fromkeys(workload.operations, "torch")
        return Choice(torch_kernels(), names, _changes(previous or {}, names))
    choice = choose_among(
        candidate_backends(backend, workload, deterministic, device),
        workload,
        device,
        required=None if backend == "auto" else backend,
        deterministic=deterministic,
        group=group,
        previous=previous or {},
    )
    if not on_gpu:
        notice = "kernels: on the CPU Triton is interpreted, which is slow and meant for checking"
        return replace(choice, notices=(*choice.notices, notice))
    _forget_trials(device)
    return choice


def _forget_trials(device: torch.device) -> None:
    """Their memory is no part of the run's."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)


def candidate_backends(
    backend: KernelBackend,
    workload: Workload,
    deterministic: bool,
    device: torch.device | None = None,
) -> Loaders:
    """In the order of preference. Without a `device`, only those that suit any."""
    loaders: dict[str, Callable[[], Backend]] = {
        "triton": backends.triton_backend,
        "apex": backends.apex_backend,
        "torch": backends.torch_backend,
    }
    if backend in ("triton", "torch"):
        return {backend: loaders[backend]}
    if backend == "auto" and not apex.is_installed():
        del loaders["apex"]
    # These can win only by the clock, and most of them sum with atomics.
    if device is not None and device.type == "cuda" and not deterministic:
        capability = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
        loaders |= attention_backends(workload, capability)
    return loaders


def choose_among(
    loaders: Loaders,
    workload: Workload,
    device: torch.device,
    *,
    required: str | None,
    deterministic: bool,
    group: Group,
    previous: Mapping[str, str],
) -> Choice:
    """A `required` backend takes every operation that it has, or the run is refused."""
    loaded, unloaded = _load(loaders, group)
    if required in unloaded:
        raise UsageError(f"--kernel-backend {required} cannot be loaded: {unloaded[required]}")
    notices = [
        f"kernels: {name} is not used, as it cannot be loaded: {why}"
        for name, why in unloaded.items()
    ]
    offers = {op: _offers(op, loaded, required) for op in workload.operations}
    # A deterministic run goes by preference: a clock could decide otherwise the next time.
    contested = [op for op in offers if len(offers[op]) > 1 and not deterministic]
    timings = Timings(workload, device)

    def verdicts_here(op: str) -> dict[str, Verdict]:
        timed, known = op in contested, {}
        for name, backend in offers[op].items():
            if timed and (seconds := timings.get(op, name, backend.version)):
                known[name] = seconds
        new = {name: b.implementations[op] for name, b in offers[op].items() if name not in known}
        inputs = probes(op, workload, device) if new else ()
        return known | try_out(new, inputs, device, timed=timed, deterministic=deterministic)

    everyone = group.all_gather_object({op: verdicts_here(op) for op in offers})
    names, times = {}, {}
    for op in offers:
        verdicts = {name: _worst([rank[op][name] for rank in everyone]) for name in offers[op]}
        times[op] = {name: v for name, v in verdicts.items() if not isinstance(v, str)}
        problems = {name: v for name, v in verdicts.items() if isinstance(v, str)}
        if not times[op]:
            reasons = "; ".join(f"{name}: {why}" for name, why in problems.items())
            remedy = "use --kernel-backend auto" if required else "try a smaller micro-batch"
            raise UsageError(f"no usable kernel for {op} ({reasons}); {remedy}")
        kept = previous.get(op, "")
        names[op] = kept if kept in times[op] else min(times[op], key=times[op].__getitem__)
        notices += [
            f"kernels: {op} uses {names[op]}, not {n}: {why}" for n, why in problems.items()
        ]
    if required and (lacking := [op for op, name in names.items() if name != required]):
        notices.append(
            f"kernels: {required} has no {', '.join(lacking)}; these are chosen as by auto"
        )

    failure = None
    try:
        # The agreed times, not this rank's, so that the next run reaches the same choice.
        for op in contested:
            for name, seconds in times[op].items():
                timings.put(seconds, op, name, loaded[name].version)
    except OSError as error:
        failure = describe(error)
    if contested and (failure := next(filter(None, group.all_gather_object(failure)), None)):
        notices.append(f"kernels: the choice is not cached ({failure}); set XDG_CACHE_HOME")
    chosen = {op: loaded[name].implementations[op] for op, name in names.items()}
    return Choice(replace(torch_kernels(), **chosen), names, (*notices, *_changes(previous, names)))


def _load(loaders: Loaders, group: Group) -> tuple[dict[str, Backend], dict[str, str]]:
    """The backends that every rank has, and why each of the others is missing."""
    loaded: dict[str, Backend] = {}
    here: dict[str, Verdict] = {}
    for name, load in loaders.items():
        try:
            loaded[name], here[name] = load(), 0.0
        except Exception as error:
            here[name] = describe(error)
    everyone = group.all_gather_object(here)
    verdicts = {
        name: _worst([rank.get(name, "it is not installed") for rank in everyone])
        for name in dict.fromkeys(name for rank in everyone for name in rank)
    }
    unloaded = {name: why for name, why in verdicts.items() if isinstance(why, str)}
    return {name: backend for name, backend in loaded.items() if name not in unloaded}, unloaded


def _offers(op: str, loaded: Mapping[str, Backend], required: str | None) -> dict[str, Backend]:
    offers = {name: backend for name, backend in loaded.items() if op in backend.implementations}
    return {required: offers[required]} if required in offers else offers


def _worst(verdicts: list[Verdict]) -> Verdict:
    """Of the ranks' verdicts: the first failure, or else the slowest time."""
    for rank, verdict in enumerate(verdicts):
        if isinstance(verdict, str):
            return verdict if len(verdicts) == 1 else f"on rank {rank}, {verdict}"
    return max(map(float, verdicts))


def _changes(previous: Mapping[str, str], names: Mapping[str, str]) -> tuple[str, ...]:
    moved = defaultdict(list)
    for op, name in names.items():
        if previous.get(op, name) != name:
            moved[previous[op], name].append(op)
    return tuple(
        f"kernels: {new} replaces the checkpoint's {old} for {', '.join(ops)}, so rounding differs"
        for (old, new), ops in moved.items()
    )
