"""The buffers of a user's layers, into and out of checkpoints."""

import torch
from torch import Tensor

from megazero.checkpoint.errors import together
from megazero.checkpoint.reader import Checkpoint
from megazero.distributed.topology import Topology
from megazero.errors import UsageError


def gather_buffers(own: dict[str, Tensor], topology: Topology) -> dict[str, Tensor]:
    """Collective. Every stage's, as the first rank writes them all."""
    pipeline, gathered = topology.pipeline, {}
    described = {name: (x.shape, str(x.dtype).removeprefix("torch.")) for name, x in own.items()}
    for stage, theirs in enumerate(pipeline.all_gather_object(described)):
        for name, (shape, dtype) in theirs.items():
            values = torch.empty(shape, dtype=getattr(torch, dtype), device=topology.device)
            if stage == pipeline.rank:
                values.copy_(own[name].detach())
            pipeline.broadcast(values.view(-1).view(torch.uint8), stage)
            gathered[name] = values
    return gathered


def load_buffers(own: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    for name, buffer in own.items():
        stored = checkpoint.tensors.get(name)
        if stored is None or stored.shape != buffer.shape:
            raise UsageError(
                f"{checkpoint.folder} does not fit: it has no buffer {name} of the shape "
                f"{tuple(buffer.shape)}"
            )
        buffer.detach().copy_(checkpoint.read(name))


def load_everywhere(own: dict[str, Tensor], checkpoint: Checkpoint, topology: Topology) -> None:
    """Collective."""
    together(topology, f"loading {checkpoint.folder}", lambda: load_buffers(own, checkpoint))


def differing_buffer(own: dict[str, Tensor], topology: Topology) -> str | None:
    """Collective. Names a buffer that is not the same on all ranks of its stage."""
    odd = []
    for name, buffer in own.items():
        for group in (topology.tensor, topology.zero):
            copies = group.all_gather(buffer.detach().reshape(-1).contiguous().view(torch.uint8))
            odd += [] if (copies == copies[0]).all() else [name]
    found = [name for theirs in topology.world.all_gather_object(odd) for name in theirs]
    if not found:
        return None
    return (
        f"the buffer {found[0]} differs between the ranks that hold it; update it in after_step, "
        "from sums by build.sum_over_batch"
    )
