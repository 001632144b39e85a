"""All that the stand-in changes in Python: kernels compute nothing, so no value can be believed.

Every process beneath the stand-in imports this at its start (site/sitecustomize.py), even one that
a launcher started. Each patch waits until its module is imported, and fails if its target has gone.
"""

import fcntl
import os
import sys
import zlib
from pathlib import Path

from wrapt import register_post_import_hook, when_imported, wrap_function_wrapper

from tests.cuda import card

_CYCLES_A_MINUTE = 10**11


def _replace(module, name):
    """Decorates `patch(original, instance, args, kwargs)`."""

    def register(patch):
        register_post_import_hook(lambda loaded: wrap_function_wrapper(loaded, name, patch), module)
        return patch

    return register


@when_imported("torch")
def _make_up_floats(torch):
    """The step's sums are fp64, and read as 0: no overflow, no stop request. Others read as 1."""

    def made_up(read):
        def method(tensor):
            values = read(tensor)
            if not (tensor.is_cuda and tensor.is_floating_point()):
                return values
            return read(
                torch.full(tensor.shape, float(tensor.dtype != torch.float64), device="cpu")
            )

        return method

    torch.Tensor.tolist = made_up(torch.Tensor.tolist)
    torch.Tensor.item = made_up(torch.Tensor.item)
    torch.backends.cuda.enable_cudnn_sdp(False)  # Nothing stands in for cuDNN.


@_replace("megazero.kernels.selection.attention_backends", "cudnn_backend")
def _offer_no_cudnn(original, _, args, kwargs):
    return type(original(*args, **kwargs))({})


@_replace("megazero.kernels.selection.trial", "mismatch")
def _find_no_mismatch(original, _, args, kwargs):
    original(*args, **kwargs)


@_replace("megazero.kernels.selection.trial", "_repeats")
def _always_repeat(original, _, args, kwargs):
    original(*args, **kwargs)
    return True


@_replace("megazero.diagnostics.replay", "_difference")
@_replace("megazero.training.buffers", "differing_buffer")
@_replace("megazero.training.replicas", "find_drift")
def _find_no_drift(original, _, args, kwargs):
    original(*args, **kwargs)


@_replace("megazero.diagnostics.verify", "_deviations")
@_replace("megazero.diagnostics.verify", "_rounding")
def _find_no_deviation(original, _, args, kwargs):
    from megazero.diagnostics.verify import Deviation

    return [Deviation("nothing: this is the stand-in", step=0, error=0.0, allowed=1.0)]


@_replace("megazero.expert_parallel.dispatch", "read_counts")
def _read_an_even_load(original, _, args, kwargs):
    from megazero.expert_parallel.dispatch import even_counts

    original(*args, **kwargs)
    counts, rows, rank = args
    return even_counts(counts.shape, rows, rank)


@_replace("tests.engine.support", "assert_close")
def _find_weights_close(original, _, args, kwargs):
    """For the tests of `make gpu-check`, which test_gpu_check.py rehearses."""


@_replace("torch.cuda", "_sleep")
def _hang(original, _, args, kwargs):
    """Those tests hang a card with a kernel that spins for minutes."""
    original(*args, **kwargs)
    if args[0] > _CYCLES_A_MINUTE:
        card.hang_in_compute()


@_replace("megazero.optim.optimizer", "ShardedOptimizer.step")
def _trace_counts(original, _, args, kwargs):
    result = original(*args, **kwargs)
    card.trace("step", **card.counts()._asdict())
    return result


@_replace("megazero.distributed.topology", "Topology.__init__")
def _start_sanitizer(original, _, args, kwargs):
    """Only in the ranks that want it: its mere import makes every CUDA call run Python."""
    if os.environ.get("STAND_IN_SANITIZE"):
        from torch.cuda._sanitizer import cuda_sanitizer

        if not cuda_sanitizer.enabled:
            cuda_sanitizer.enable()
    return original(*args, **kwargs)


@_replace("triton.compiler.compiler", "compile")
@_replace("triton.runtime.build", "compile_module_from_src")
def _compile_in_turn(original, _, args, kwargs):
    """Or eight ranks on few cores would each compile what the first puts in the cache."""
    source = args[0] if args else kwargs["src"]
    key = source if isinstance(source, str) else getattr(source, "name", "")
    locks = Path(sys.prefix).parent / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / str(zlib.crc32(key.encode()))).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return original(*args, **kwargs)
