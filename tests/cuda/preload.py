"""What the fork server does once for all ranks. None of it starts CUDA."""

from triton.runtime.cache import triton_key

import megazero.engine.initialize
import megazero.kernels.selection.backends
import tests.preload  # noqa: F401

triton_key()  # A hash of Triton's own 400 MB.
megazero.kernels.selection.backends.triton_kernels()
