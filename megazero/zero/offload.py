"""Copies between host memory and the device that run beside compute."""

from collections.abc import Callable

import torch
from torch import Tensor

from megazero.distributed.work import Work


class OffloadStreams:
    """One stream each way, so that both directions of the bus are busy at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams = (
            (torch.cuda.Stream(device), torch.cuda.Stream(device))
            if device.type == "cuda"
            else None
        )

    def zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device="cpu", pin_memory=self._streams is not None)

    def fetch(self, target: Tensor, host: Tensor, then: Callable[[], Work] = Work) -> Work:
        """Copy into `target`, and start `then` behind the copy rather than behind compute."""
        if self._streams is None:
            target.copy_(host)
            return then()
        inbound, outbound = self._streams
        inbound.wait_stream(torch.cuda.current_stream())  # Compute last used `target`'s memory.
        inbound.wait_stream(outbound)  # `host` may still be being written.
        with torch.cuda.stream(inbound):
            target.copy_(host, non_blocking=True)
            following = then()
        arrived = inbound.record_event()
        return Work(
            lambda: torch.cuda.current_stream().wait_event(arrived), following.wait, buffers=target
        )

    def store(self, host: Tensor, source: Tensor) -> Work:
        """Copy into `host`.

        The result owns `source`. With `record_stream` instead, a host that runs ahead would take
        new device memory for every unit, until it held all that was meant to be offloaded.
        """
        if self._streams is None:
            host.copy_(source)
            return Work(buffers=source)
        _, outbound = self._streams
        outbound.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(outbound):
            host.copy_(source, non_blocking=True)
        stored = outbound.record_event()
        return Work(lambda: torch.cuda.current_stream().wait_event(stored), buffers=source)

    def synchronize(self) -> None:
        """Call before the host itself reads or writes offloaded memory."""
        for stream in self._streams or ():
            stream.synchronize()
