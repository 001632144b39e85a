"""NVIDIA apex's fused norms and Adam, behind this package's interface."""

import importlib
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from megazero.kernels.interface import AdamSettings, Ranges
from megazero.kernels.norm import add_norm, library_norm
from megazero.kernels.optimizer import ranges_by_settings, views

# What `pip install --cpp_ext --cuda_ext` builds. PyPI's unrelated `apex` has neither.
EXTENSIONS = ("amp_C", "fused_layer_norm_cuda")
CHUNK = 2048 * 32  # Elements a thread block, as apex's own optimizers use.
LONGEST_TENSOR = 2**30  # Its kernel counts elements in an int.
DECOUPLED_DECAY = CORRECT_BIAS = 1


def is_installed() -> bool:
    """Imports nothing, so another package of that name is never run."""
    return all(find_spec(name) is not None for name in ("apex", *EXTENSIONS))


class Apex:
    def __init__(self) -> None:
        adam, _ = extensions = [importlib.import_module(name) for name in EXTENSIONS]
        self.files = [str(extension.__file__) for extension in extensions]
        # The only form that takes the step, the scale and the skip from the device.
        self._adam = adam.multi_tensor_adam_capturable
        norms = importlib.import_module("apex.normalization.fused_layer_norm")
        self._layer_norm = norms.fused_layer_norm_affine
        self._rms_norm = norms.fused_rms_norm_affine
        self.norm = partial(library_norm, self._fused_norm)
        self.add_norm = partial(add_norm, norm=self.norm)

    def _fused_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool
    ) -> Tensor:
        shape = [x.shape[-1]]
        if rms:
            y = self._rms_norm(x, weight, shape, epsilon)
            return y if bias is None else y + bias
        bias = torch.zeros_like(weight) if bias is None else bias
        return self._layer_norm(x, weight, bias, shape, epsilon)

    def adamw(
        self,
        master: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        half: Tensor | None,
        ranges: Ranges,
        settings: Sequence[AdamSettings | None],
        steps: Tensor,
        grad_divisor: Tensor,
        skip: Tensor,
    ) -> None:
        skip, steps, unscale = skip.int(), steps.int(), grad_divisor.reciprocal()
        buffers = grad, master, exp_avg, exp_avg_sq
        for own, indices in ranges_by_settings(ranges, settings).items():
            rate = master.new_full((), own.learning_rate)
            for index in indices:  # A call takes one step count.
                span = slice(*ranges[index])
                lists = [list(flat[span].split(LONGEST_TENSOR)) for flat in buffers]
                self._adam(
                    *(CHUNK, skip, lists, rate, own.beta1, own.beta2, own.epsilon, steps[index]),
                    *(DECOUPLED_DECAY, CORRECT_BIAS, own.weight_decay, unscale),
                )
            if half is not None:
                torch._foreach_copy_(views(half, ranges, indices), views(master, ranges, indices))
