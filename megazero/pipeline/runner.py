"""Executes one rank's program, whatever schedule it came from."""

from collections.abc import Callable, Sequence

from torch import Tensor

from megazero.distributed.group import Group
from megazero.distributed.work import Work
from megazero.pipeline.actions import Action, Compute, Receive, Send


def run_program(
    program: Sequence[Action],
    group: Group,
    compute: Callable[[Compute, Tensor | None], Tensor | None],
    make_buffer: Callable[[int], Tensor],
    *,
    overlap: bool,
) -> None:
    """`compute` takes what a neighbour sent, and gives what to send on.

    `make_buffer(micro)` is an empty tensor of the shape that this micro-batch has between stages.
    """
    arriving: dict[Compute, tuple[Tensor, Work]] = {}
    leaving: dict[int, Work] = {}
    result = None
    for action in program:
        match action:
            case Receive(peer, feeds):
                buffer = make_buffer(feeds.micro)
                transfer = group.start_receive(buffer, peer)
                arriving[feeds] = buffer, transfer
            case Send(peer, _):
                assert result is not None
                leaving.pop(peer, Work()).wait()  # Frees the last message's memory.
                transfer = leaving[peer] = group.start_send(result.contiguous(), peer)
                result = None
            case Compute():
                received, transfer = arriving.pop(action, (None, Work()))
                transfer.wait()
                result = compute(action, received)
        if not overlap:
            transfer.wait()
    for transfer in leaving.values():
        transfer.wait()
