"""`megazero launch`: the deepspeed launcher's flags, over torchrun."""

import argparse
import os
import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from megazero import cli
from megazero.compat.hosts import Placement, place
from megazero.config.command_line import CommandParser, typed
from megazero.config.values import integer
from megazero.errors import UsageError
from megazero.log import logger, prefixed

_LOOPBACK, _DEEPSPEED_PORT = "127.0.0.1", 29500
# DeepSpeed's flags that change nothing here, and whether each takes a value.
_IGNORED = {
    **dict.fromkeys(("--no_ssh", "--no_ssh_check", "--force_multi", "--save_pid"), False),
    **dict.fromkeys(("--bind_cores_to_rank", "--quiet"), False),
    **dict.fromkeys(("--bind_core_list", "--ssh_port", "--log_level", "--launcher_args"), True),
}
_REFUSED = {
    "--no_python": "it could not replace DeepSpeed there. Give the Python script itself, or call "
    "megazero.replace_deepspeed() in it and use `torchrun --no-python`",
    "--autotuning": "`megazero plan` chooses a layout",
    "--elastic_training": "call megazero.replace_deepspeed() in the script, and use torchrun",
    "--venv_script": "activate the environment before `megazero launch`",
    "--launcher": "run `megazero launch --num_nodes N --node_rank R --master_addr HOST` on each "
    "machine, as `srun` or `mpirun` can with one task for each",
}


def _parser() -> CommandParser:
    parser = CommandParser(
        "megazero launch", "Start a script on this machine's ranks, with megazero as DeepSpeed."
    )

    def add(name: str, *others: str, **options: object) -> None:
        spellings = dict.fromkeys([name, name.replace("_", "-"), *others])
        parser.add_argument(*spellings, **options)  # type: ignore[arg-type]

    count = {"type": typed(integer(-1)), "default": -1, "metavar": "N"}
    add("--num_gpus", "--num_accelerators", **count, help="ranks here (default: all GPUs, or 1)")
    add("--include", "-i", default="", metavar="localhost:0,1", help="the GPUs to use")
    add("--exclude", "-e", default="", metavar="localhost:2", help="the GPUs to leave alone")
    add("--num_nodes", **count, help="machines; run the command on each")
    add("--node_rank", **count, help="which of them this is, from 0")
    add("--hostfile", "-H", type=Path, metavar="FILE", help="lines of `HOST slots=N`")
    add("--master_addr", default="", metavar="HOST", help="the first machine")
    add("--master_port", type=typed(integer(1, 65535)), metavar="PORT", help="a free port there")
    add("--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--enable_each_rank_log", metavar="DIR", help="put each rank's output in files there")
    for name, takes_value in _IGNORED.items():
        action = "store" if takes_value else "store_true"
        add(name, *(["-q"] if name == "--quiet" else []), action=action, help=argparse.SUPPRESS)
    for name in _REFUSED:
        add(name, nargs="?", const=True, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    return parser


def main(argv: Sequence[str]) -> int:
    flags = _parser().parse_args(argv)
    for name, advice in _REFUSED.items():
        if getattr(flags, name[2:]):
            raise UsageError(f"megazero launch does not take {name}; {advice}")
    if not flags.command:
        raise UsageError("give the script to run; see `megazero launch --help`")
    if not flags.module and not Path(flags.command[0]).is_file():
        raise UsageError(f"the script {flags.command[0]} is not a file; for a module, add --module")
    placement = place(flags)
    if placement.nodes > 1 and (flags.node_rank < 0 or not placement.first_host):
        raise _one_command_each(argv, flags, placement)
    if flags.node_rank >= placement.nodes:
        raise UsageError(
            f"--node_rank {flags.node_rank} needs a --num_nodes above it, not {placement.nodes}"
        )
    for name in _IGNORED:
        if getattr(flags, name[2:]) and name not in ("--no_ssh", "--quiet"):
            logger.warning(f"{name} has no effect")
    return _run(flags, placement)


def _one_command_each(
    argv: Sequence[str], flags: argparse.Namespace, placement: Placement
) -> UsageError:
    words = ["megazero", "launch", *argv[: -len(flags.command)], "--node_rank", "R"]
    words += [] if placement.first_host else ["--master_addr", "FIRST_HOST"]
    return UsageError(
        "megazero launch starts ranks on this machine only. On each machine, with R from 0 to "
        f"{placement.nodes - 1}, run:\n  {shlex.join([*words, *flags.command])}"
    )


def _run(flags: argparse.Namespace, placement: Placement) -> int:
    if placement.devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.devices
    import torch  # Not sooner, so that help and refusals are instant.

    from megazero.distributed.devices import check_devices
    from megazero.distributed.torchrun import torchrun

    ranks = placement.ranks or torch.cuda.device_count() or 1
    check_devices(ranks, None)
    if ranks < torch.cuda.device_count():  # Scripts take the number of GPUs for that of the ranks.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(ranks)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:ranks])
    port = flags.master_port or (_DEEPSPEED_PORT if placement.nodes > 1 else _free_port())
    options = {"nproc-per-node": ranks, "nnodes": placement.nodes, "master-port": port}
    options |= {"master-addr": placement.first_host or _LOOPBACK}
    options |= {"node-rank": max(0, flags.node_rank)}
    if flags.enable_each_rank_log not in (None, "None"):
        options |= {"log-dir": flags.enable_each_rank_log, "redirects": 3}
    # torchrun would give each rank one thread, and a warning.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # torchrun fills in ${local_rank}, and reads $$ as one dollar sign.
    script, *rest = (word.replace("$", "$$") for word in flags.command)
    local_rank = [] if flags.no_local_rank else ["--local_rank=${local_rank}"]
    kind = "module" if flags.module else "script"
    status, ending = torchrun(options, "megazero.compat.rank", [kind, script, *local_rank, *rest])
    if ending:
        print(prefixed(ending), file=sys.stderr, flush=True)
    return status


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


if __name__ == "__main__":
    sys.exit(cli.main(["launch", *sys.argv[1:]]))
