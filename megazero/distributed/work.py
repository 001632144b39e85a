"""An operation in flight."""

from collections.abc import Callable
from typing import Protocol


class Receipt(Protocol):
    """Says when the device has finished an operation. It keeps none of its tensors alive."""

    def done(self) -> bool: ...

    def value(self) -> int:
        """Zero for success."""


class Work:
    """Owns the operation's buffers until `wait` returns: nothing else may touch them.

    With NCCL, starting an operation makes its stream wait for the current one, and `wait` makes
    the current stream wait for it; the host does not block. As the buffers stay referenced until
    then, the allocator cannot hand them out early.
    """

    def __init__(
        self, *steps: Callable[[], object], buffers: object = None, receipt: Receipt | None = None
    ) -> None:
        self.receipt = receipt  # Only where `wait` returns before the operation has finished.
        self._steps = steps
        self._buffers = buffers

    def wait(self) -> None:
        steps, self._steps = self._steps, ()
        for step in steps:
            step()
        self._buffers = None

    def then(self, step: Callable[[], object]) -> "Work":
        """The same operation, with `step` run once it has finished."""
        return Work(self.wait, step, receipt=self.receipt)
