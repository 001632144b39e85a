"""All that the stand-in changes in Python: kernels compute nothing, so no value can be believed.

Every process beneath the stand-in imports this at its start (site/sitecustomize.py), even one that
a launcher started. Each patch waits until its module is imported, and fails if its target has gone.
"""

import os

from wrapt import patch_function_wrapper, when_imported

from tests.cuda import card


def _replace(module, name):
    """Decorates `patch(original, instance, args, kwargs)`."""
    return lambda patch: when_imported(module)(lambda m: patch_function_wrapper(m, name)(patch))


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


@_replace("megazero.training.replicas", "find_drift")
def _find_no_drift(original, _, args, kwargs):
    original(*args, **kwargs)


@_replace("megazero.optim.optimizer", "ShardedOptimizer.step")
def _trace_counts(original, _, args, kwargs):
    result = original(*args, **kwargs)
    card.trace("step", **card.counts()._asdict())
    return result


@_replace("torch.cuda", "set_device")
def _start_sanitizer(original, _, args, kwargs):
    """Not at import: the fork server's ranks differ in whether they want it."""
    if os.environ.get("STAND_IN_SANITIZE"):
        from torch.cuda._sanitizer import cuda_sanitizer

        if not cuda_sanitizer.enabled:
            cuda_sanitizer.enable()
    return original(*args, **kwargs)
