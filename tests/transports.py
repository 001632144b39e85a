"""Stand-ins for the transport, installed in a rank before it builds its topology."""

import torch

from megazero.distributed import topology
from megazero.distributed.transport import Transport
from megazero.distributed.work import Work


class LateTransport(Transport):
    """The slowest network there can be: a collective reads and writes only when it is awaited.

    Until then its output is NaN, and afterwards so is the input that it has used up. Reading too
    early, or refilling a buffer too soon, therefore changes the result.
    """

    def all_reduce(self, tensor, reduction):
        return Work(lambda: Transport.all_reduce(self, tensor, reduction).wait())

    def all_gather(self, whole, part):
        _poison(whole, sparing=part)
        return Work(lambda: Transport.all_gather(self, whole, part).wait())

    def reduce_scatter(self, part, whole):
        if part.untyped_storage() is not whole.untyped_storage():
            _poison(part, sparing=whole)

        def finish():
            Transport.reduce_scatter(self, part, whole).wait()
            _poison(whole, sparing=part)

        return Work(finish)

    def all_to_all(self, output, source, output_splits, splits):
        if output.is_floating_point():
            output.fill_(torch.nan)
        return Work(
            lambda: Transport.all_to_all(self, output, source, output_splits, splits).wait()
        )

    def exchange(self, sends, receives):
        for tensor in receives.values():
            tensor.fill_(torch.nan)
        return Work(lambda: Transport.exchange(self, sends, receives).wait())


def _poison(tensor, sparing):
    if tensor.is_floating_point():
        kept = sparing.clone()
        tensor.fill_(torch.nan)
        sparing.copy_(kept)


def use_native_collectives():
    """The very calls that NCCL gets, in place of the CPU's exchanges."""
    topology.ExchangeTransport = Transport


def use_late_transport():
    """Also fills every new buffer with NaN."""
    topology.ExchangeTransport = LateTransport
    torch.use_deterministic_algorithms(True)
