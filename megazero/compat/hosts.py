"""Which machines and GPUs the deepspeed launcher's flags and host file ask for."""

import argparse
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from megazero.errors import UsageError

_DEFAULT_HOSTFILE = Path("/job/hostfile")  # DeepSpeed reads it unasked.
_HOST_LINE = re.compile(r"(\S+)\s+slots=([1-9][0-9]{0,3})")
_SELECTION = re.compile(r"([^:@\s]+)(?::([0-9]{1,4}(?:,[0-9]{1,4})*))?")

_Hosts = dict[str, list[int] | None]  # Each one's GPUs; None for all that it has.


@dataclass(frozen=True)
class Placement:
    nodes: int
    first_host: str | None
    ranks: int | None  # On this machine. None: one for each GPU.
    devices: str | None  # A new CUDA_VISIBLE_DEVICES.


def place(flags: argparse.Namespace) -> Placement:
    if 0 in (flags.num_gpus, flags.num_nodes):
        raise UsageError("--num_gpus and --num_nodes must be at least 1")
    if flags.include and flags.exclude:
        raise UsageError("give --include or --exclude, not both")
    listed = _read_hostfile(flags.hostfile)
    if flags.num_nodes > len(listed) > 0:
        raise UsageError(f"--num_nodes is {flags.num_nodes}, and the host file lists {len(listed)}")
    hosts = _selected(listed, flags.include, flags.exclude)
    nodes = flags.num_nodes if flags.num_nodes > 0 else len(hosts)
    names = list(hosts)[:nodes]
    if nodes == 1 and not _is_this_machine(names[0]) and flags.node_rank < 0:
        raise UsageError(
            f"megazero launch starts ranks on this machine only; run it on {names[0]}, "
            "with localhost for its name"
        )
    own = hosts[names[min(max(flags.node_rank, 0), len(names) - 1)]]
    ranks = flags.num_gpus if flags.num_gpus > 0 else own and len(own)
    chosen = own if flags.include or flags.exclude else None
    if chosen and ranks != len(chosen):
        raise UsageError(f"--num_gpus is {ranks}, and {len(chosen)} are selected; give one of them")
    first_host = flags.master_addr or (names[0] if len(names) > 1 else None)
    return Placement(nodes, first_host, ranks or None, _devices(chosen) if chosen else None)


def _read_hostfile(path: Path | None) -> _Hosts:
    if path is None and not _DEFAULT_HOSTFILE.is_file():
        return {}
    path = path or _DEFAULT_HOSTFILE
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read the host file {path}: {error}") from None
    hosts: _Hosts = {}
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip():
            if not (match := _HOST_LINE.fullmatch(text)) or match[1] in hosts:
                raise UsageError(f"{path}, line {number}: give each host once, as `HOST slots=N`")
            hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise UsageError(f"the host file {path} lists no machine")
    return hosts


def _selected(listed: _Hosts, include: str, exclude: str) -> _Hosts:
    named: _Hosts = {}
    for part in (include or exclude).split("@") if include or exclude else ():
        if not (match := _SELECTION.fullmatch(part)):
            raise UsageError(f"cannot read {part!r}; select GPUs as in localhost:0,1")
        if listed and match[1] not in listed:
            raise UsageError(f"{match[1]} is not in the host file, which has {', '.join(listed)}")
        named[match[1]] = sorted(set(map(int, match[2].split(",")))) if match[2] else None
    if include:
        return {name: slots or listed.get(name) for name, slots in named.items()}
    if exclude and not listed:
        if others := [name for name in named if not _is_this_machine(name)]:
            raise UsageError(f"--exclude names {others[0]}, and no host file lists it")
        listed = dict.fromkeys(named, _visible() or _all_gpus())
    left = {
        name: [slot for slot in slots or () if slot not in (named.get(name, ()) or ())]
        for name, slots in listed.items()
        if named.get(name, ()) is not None
    }
    hosts: _Hosts = {name: slots for name, slots in left.items() if slots}
    if exclude and not hosts:
        raise UsageError(f"--exclude {exclude} leaves no GPU; without any, use --num_gpus")
    return hosts or {"localhost": None}


def _is_this_machine(name: str) -> bool:
    own = socket.gethostname()
    return name in ("localhost", "127.0.0.1", own, own.partition(".")[0])


def _all_gpus() -> list[int]:
    import torch

    return list(range(torch.cuda.device_count()))


def _visible() -> list[int]:
    """The GPUs that CUDA_VISIBLE_DEVICES lists by number."""
    words = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [int(word) for word in words if word.strip().isdecimal()]


def _devices(chosen: list[int]) -> str | None:
    """A scheduler sets the variable to the job's own GPUs, and the others are somebody else's."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed in ("", "-1"):  # The ranks run on the CPU.
        return None
    if allowed and (outside := set(chosen) - set(_visible())):
        raise UsageError(
            f"GPU {min(outside)} is not in CUDA_VISIBLE_DEVICES={allowed}; select among those, "
            "or use --num_gpus"
        )
    return ",".join(map(str, chosen))
