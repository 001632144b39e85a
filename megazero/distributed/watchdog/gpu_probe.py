"""Tells a GPU that is stuck in a kernel from one that waits for its peers.

The host runs ahead of its GPU, so a rank whose card has hung still starts its operations, and
looks like any other that waits in them. So a marker, a CUDA event, is queued before each one. A
GPU that has not passed the marker has not arrived at the operation.

Any CUDA call can hang in a stall, and `torch.cuda.Event` holds the GIL in its calls, which would
stop a healthy rank's heartbeats. So the runtime is called through ctypes, which releases the GIL,
and only the probe's own thread queries the markers.
"""

import ctypes
import threading
from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass

import torch

_PERIOD_SECONDS = 0.25
_NOT_READY = 600  # cudaErrorNotReady
_DISABLE_TIMING = 2  # cudaEventDisableTiming
_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_DEFAULT_STREAM = 0

_Marker = tuple[int, ctypes.c_void_p]  # The first ticket behind it, and its event.


class Runtime:
    """The CUDA or HIP runtime that PyTorch has loaded."""

    def __init__(self, device: torch.device) -> None:
        """Raises AttributeError if PyTorch has linked it statically."""
        library, prefix = ctypes.CDLL(None), "hip" if torch.version.hip else "cuda"
        self.device = device
        self.record = getattr(library, f"{prefix}EventRecord")
        self.record.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
        self.clear_error = getattr(library, f"{prefix}GetLastError")
        self.current_stream = torch._C._cuda_getCurrentRawStream
        self._create = getattr(library, f"{prefix}EventCreateWithFlags")
        self._query = getattr(library, f"{prefix}EventQuery")
        self._set_device = getattr(library, f"{prefix}SetDevice")
        self._set_capture_mode = getattr(library, f"{prefix}ThreadExchangeStreamCaptureMode")

    def enter_thread(self) -> None:
        self._set_device(self.device.index)
        # Otherwise a query would spoil a CUDA graph that another thread is capturing.
        self._set_capture_mode(ctypes.byref(ctypes.c_int(_RELAXED)))

    def new_event(self) -> ctypes.c_void_p:
        event = ctypes.c_void_p()
        with torch.cuda.device(self.device):
            self._create(ctypes.byref(event), _DISABLE_TIMING)
        return event

    def is_open(self, event: ctypes.c_void_p) -> bool:
        """Any other error is a fault of the GPU, which the training thread raises by itself."""
        return self._query(event) == _NOT_READY


@dataclass(frozen=True)
class Reading:
    """Where the GPU stood when it last answered."""

    number: int = 0
    ticket: int | None = None  # Of the oldest marker that it has not passed.
    backlog: int | None = None  # Without markers: which of the probe's own it has not passed.


class GpuProbe(threading.Thread):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(name="megazero-gpu", daemon=True)
        self.device = runtime.device
        self.reading = Reading()
        self._runtime = runtime
        self._markers: dict[int, deque[_Marker]] = defaultdict(deque)  # By stream.
        self._spare: deque[ctypes.c_void_p] = deque()
        self._own: ctypes.c_void_p | None = None
        self._own_number = 0
        self._stopping = threading.Event()

    def mark(self, ticket: int) -> None:
        """Queue a marker on the calling thread's stream, which must not be capturing a graph."""
        runtime = self._runtime
        try:
            event = self._spare.pop()
        except IndexError:
            event = runtime.new_event()
        stream = runtime.current_stream(self.device.index)
        if runtime.record(event, stream):  # The caller has made another GPU the current one.
            runtime.clear_error()
            self._spare.append(event)
        else:
            self._markers[stream].append((ticket, event))

    def run(self) -> None:
        self._runtime.enter_thread()
        while not self._stopping.wait(_PERIOD_SECONDS):
            self.poll()

    def stop(self) -> None:
        self._stopping.set()
        self.join(_PERIOD_SECONDS)

    def poll(self) -> None:
        queues = list(self._markers.values())
        was_marked = any(queues)
        tickets = [ticket for queue in queues if (ticket := self._first_open(queue)) is not None]
        backlog = None if was_marked else self._backlog()
        self.reading = Reading(self.reading.number + 1, min(tickets, default=None), backlog)

    def _first_open(self, queue: deque[_Marker]) -> int | None:
        """A stream passes its markers in order, so a few queries do for thousands."""
        markers = list(queue)
        passed = bisect_left(markers, True, key=lambda marker: self._runtime.is_open(marker[1]))
        self._spare.extend([queue.popleft()[1] for _ in range(passed)])
        return markers[passed][0] if passed < len(markers) else None

    def _backlog(self) -> int | None:
        """A GPU may hang with no operation queued behind it, as it does in a job of one rank."""
        if self._own is None:
            self._own = self._runtime.new_event()
        elif self._runtime.is_open(self._own):
            return self._own_number
        self._own_number += 1
        self._runtime.record(self._own, _DEFAULT_STREAM)
        return None
