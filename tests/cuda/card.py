"""The stand-in as a rank sees it: its counters, and the faults that it can be given."""

import ctypes
import json
from typing import NamedTuple

_library = ctypes.CDLL("libcuda.so.1")
_library.stand_in_started.restype = ctypes.c_bool


class Counts(NamedTuple):
    """`struct counts` in native/stand_in.h."""

    launches: int  # Of all kernels but NCCL's.
    matmuls: int
    triton_launches: int
    syncs: int  # The host waited for a stream, an event or the device.
    pageable_copies: int  # To the device, from memory that is not pinned.
    pageable_reads: int  # The other way, which makes the host wait even without a sync.
    device_allocations: int
    pinned_allocations: int
    pinned_bytes: int
    communicators: int
    nccl_calls: int

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    return Counts(*(ctypes.c_long * len(Counts._fields)).in_dll(_library, "stand_in_counts"))


def trace(call, **fields):
    """Add a record to the current card's trace."""
    _library.stand_in_trace(call.encode(), json.dumps(fields)[1:-1].encode())


def current_device():
    """This thread's, as the runtime knows it."""
    device = ctypes.c_int()
    _library.cudaGetDevice(ctypes.byref(device))
    return device.value


def cuda_has_started():
    return _library.stand_in_started()


def hang_in_compute():
    """This rank's card stops now. Its host runs on until it next waits for the card."""
    _library.stand_in_hang_in_compute()


def hang_in_next_collective():
    """This rank's card is sound, and waits for ever in its next NCCL call."""
    _library.stand_in_hang_in_next_collective()
