"""Inputs for each operation at a run's shapes, to check and to time its implementations on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megazero.config.fp8 import Fp8Config
from megazero.config.model import ModelConfig
from megazero.kernels.attention import attention
from megazero.kernels.documents import move_starts
from megazero.kernels.fp8 import TILE, as_quantized, scalings
from megazero.kernels.interface import GEGLU_FORMS, AdamSettings, AttentionOptions, Ranges, Scaling
from megazero.kernels.selection.backends import torch_kernels
from megazero.kernels.selection.workload import Workload

# On a GPU, enough to leave its cache and hide a launch. The CPU only checks.
FLAT_ELEMENTS = {"cuda": 2**25, "cpu": 2**14}
MOST_LOGITS = {"cuda": 2**27, "cpu": 2**14}
# A query that sees one key has a gradient of zero, and any rounding would be a failure.
FEWEST_KEYS = 3
# The probes' scores are about 1. A kernel that ignored a cap of 50 would be within the tolerance.
TIGHT_SOFTCAP = 2.0


@dataclass(frozen=True)
class Probe:
    operation: str
    arguments: tuple[Any, ...]
    differentiated: tuple[int, ...] = ()  # These two are indices of arguments.
    overwritten: tuple[int, ...] = ()
    joined: bool = False  # The outputs' gradients are heads side by side in one buffer.
    # With one, the outputs are casts to FP8 of values that were rounded, so their bits may differ.
    scaling: Scaling | None = None

    def bind(self, function: Callable[..., Any], wide: bool = False) -> Callable[[], list[Tensor]]:
        """A call, forward and backward, that returns everything it computes. `wide`: in fp32."""
        arguments = list(self.arguments)
        for index, x in enumerate(arguments):
            if isinstance(x, Tensor) and x.is_floating_point():
                x = x.float() if wide else x
                if index in self.differentiated:
                    arguments[index] = x.detach().requires_grad_()
                else:
                    # PyTorch's AdamW also writes its gradient.
                    arguments[index] = x.clone() if self.overwritten else x
            elif isinstance(x, Tensor) and index in self.overwritten:
                arguments[index] = x.clone()
        leaves = [arguments[i] for i in self.differentiated if arguments[i] is not None]
        grads: list[Tensor] = []

        def call() -> list[Tensor]:
            with torch.enable_grad():
                result = function(*arguments)
            if self.overwritten:
                return [arguments[i] for i in self.overwritten if arguments[i] is not None]
            outputs = list(result) if isinstance(result, tuple) else [result]
            if self.scaling:
                return [each.exact() for each in as_quantized(outputs, self.scaling)]
            if not leaves:
                return outputs
            if not grads:
                draw = _Draw(outputs[0].device, self.arguments[0].dtype, seed=1)
                grads.extend(draw.normal(*y.shape).to(y.dtype) for y in outputs)
                if self.joined:
                    grads[:] = torch.cat(grads, 2).split([y.shape[2] for y in outputs], 2)
            return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads)]

        return call

    def expected(self) -> list[Tensor]:
        """What PyTorch computes in fp32."""
        if self.operation == "attention":
            return self.bind(_attention_by_head, wide=True)()
        return self.bind(getattr(torch_kernels(), self.operation), wide=True)()


def _attention_by_head(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Holds one head's scores at a time, so that a long sequence can be checked."""
    group, starts, seeds = query.shape[2] // key.shape[2], options.document_starts, options.seeds
    samples = []
    for sample, inputs in enumerate(zip(*(x.split(1) for x in (query, key, value)), strict=True)):
        queries, keys, values = (x.split(1, dim=2) for x in inputs)
        heads = [
            checkpoint(
                attention,
                *(q, keys[head // group], values[head // group]),
                options._replace(
                    document_starts=None if starts is None else starts[sample, None],
                    seeds=None if seeds is None else seeds[sample, head, None, None],
                ),
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for head, q in enumerate(queries)
        ]
        samples.append(torch.cat(heads, dim=2))
    return torch.cat(samples)


class _Draw:
    """Random tensors that leave PyTorch's own generators alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, device=self.device, generator=self._generator)

    def seeds(self, dropout: float, *shape: int) -> Tensor | None:
        return self.integers(2**31, *shape).int() if dropout else None


def probes(operation: str, workload: Workload, device: torch.device) -> Iterator[Probe]:
    """The first is the one to time. Any others are further forms that the run compiles."""
    draw, model = _Draw(device, workload.dtype), workload.model
    if model is None or operation in ("sum_squares", "adamw"):
        yield optimizer_probe(operation, workload.dtype, device, FLAT_ELEMENTS[device.type])
    elif operation in ("attention", "rope", "split_qkv"):
        yield from _head_probes(operation, model, workload, draw)
    elif operation in ("logit_statistics", "logit_gradients"):
        yield _logit_probe(operation, model, workload, draw)
    elif operation == "fp8_cast":
        x = draw.normal(workload.micro_batch_size * workload.own_length, model.hidden_size)
        for scaling in dict.fromkeys(scalings(workload.fp8 or Fp8Config())):
            for wanted in ((True, True), (True, False), (False, True)):
                yield Probe(operation, (x, scaling, *wanted))
    elif operation == "swiglu_fp8_cast":
        rows, scaling = (
            workload.micro_batch_size * workload.own_length,
            scalings(workload.fp8 or Fp8Config())[0],
        )
        half = -(-model.ffn_hidden_size // (workload.tensor_size * TILE)) * TILE
        x = draw.normal(rows, 2 * half)
        for grad, transposed in ((draw.normal(rows, half), True), (None, True), (None, False)):
            yield Probe(operation, (x, grad, scaling, transposed), scaling=scaling)
    elif operation == "add_fixed_point":
        x = draw.normal(3, FLAT_ELEMENTS[device.type] // 3, dtype=torch.float32) ** 7
        sums, overflow = draw.integers(2**60, *x.shape), draw.integers(1)
        yield Probe(operation, (sums, x, 2.0**24, 2.0**60, overflow), overwritten=(0, 4))
    else:
        yield from _row_probes(operation, model, workload, draw)


def _head_probes(
    operation: str, model: ModelConfig, workload: Workload, draw: _Draw
) -> Iterator[Probe]:
    batch, length = workload.micro_batch_size, workload.own_length
    heads = model.num_heads // workload.tensor_size
    kv_heads = max(1, model.num_kv_heads // workload.tensor_size)
    fused = draw.normal(batch, length, heads + 2 * kv_heads, model.head_size)
    query, key, value = fused.split([heads, kv_heads, kv_heads], dim=2)
    if operation != "attention":
        angles = 3 * draw.normal(batch, length, model.rotary_size // 2, dtype=torch.float32)
        rotary, interleaved = (angles.cos(), angles.sin()), model.rotary_interleaved
        if operation == "rope":
            yield from (Probe(operation, (x, *rotary, interleaved), (0,)) for x in (query, key))
            return
        bias = draw.normal(fused.shape[2] * model.head_size) if model.qkv_bias else None
        rotates = model.positions == "rope" and not model.qk_norm
        tables = rotary if rotates else None
        split = fused, kv_heads, bias, tables, interleaved
        # Some attention kernels join their gradients, and the backward then works in place.
        yield from (Probe(operation, split, (0, 2), joined=joined) for joined in (False, True))
        return
    past = (length // 2 | 1) % length if workload.has_past else 0  # Off the edges of tiles.
    query = query[:, past:]
    for options in _attention_options(model, workload, heads, draw):
        options = options._replace(first_key=past)
        yield Probe(operation, (query, key, value, options), (0, 1, 2))


def _attention_options(
    model: ModelConfig, workload: Workload, heads: int, draw: _Draw
) -> Iterator[AttentionOptions]:
    batch, length, starts = workload.micro_batch_size, workload.own_length, None
    if workload.document_masks:  # An eighth of the sequence each, and off the edges of tiles.
        size, position = max(FEWEST_KEYS, length // 8), torch.arange(length)
        shift = _Draw(position.device, draw.dtype).integers(size, batch, 1)
        starts = ((position + shift) // size * size - shift).clamp(min=0).int()
        starts = move_starts(starts, draw.device)
    scale, softcap = model.attention_scale, model.attention_softcap
    # With context parallelism the probe is shorter than the sample, and a window must still show.
    widest = length // 2 if workload.context_size > 1 else length
    windows = [window and max(FEWEST_KEYS, min(window, widest)) for window in workload.windows]
    for window in windows:
        for dropout in dict.fromkeys([model.attention_dropout, 0.0]):  # Validation has none.
            seeds = draw.seeds(dropout, batch, heads)
            yield AttentionOptions(starts, dropout, seeds, window, scale, softcap)
    window = max(filter(None, windows), default=None)
    if starts is not None and window:  # Those documents may be too short for the window to show.
        whole = move_starts(torch.zeros(batch, length, dtype=torch.int32), draw.device)
        yield AttentionOptions(whole, 0.0, None, window, scale, softcap)
    if softcap:
        yield AttentionOptions(starts, 0.0, None, windows[0], scale, TIGHT_SOFTCAP)


def _row_probes(
    operation: str, model: ModelConfig, workload: Workload, draw: _Draw
) -> Iterator[Probe]:
    rows, hidden = workload.micro_batch_size * workload.own_length, model.hidden_size
    inner = -(-model.ffn_hidden_size // workload.tensor_size)

    def bias(width: int) -> Tensor | None:
        return draw.normal(width) if model.linear_bias else None

    def norm_parameters(width: int) -> tuple[Any, ...]:
        rms = model.norm == "rmsnorm"
        return draw.normal(width), None if rms else draw.normal(width), model.norm_epsilon, rms

    if operation == "norm":
        for width in (hidden, model.head_size) if model.qk_norm else (hidden,):
            yield Probe(operation, (draw.normal(rows, width), *norm_parameters(width)), (0, 1, 2))
    elif operation == "add_norm":
        x, residual = draw.normal(2, rows, hidden)
        # Each form of models/block.py, the training run's first. Validation has no dropout, and
        # a compiled block does not add in place.
        parameters, next_bias = norm_parameters(hidden), bias(hidden)
        forms: list[tuple[Any, ...]] = [(None, None, False)] if model.hidden_dropout else []
        if model.post_norms:  # A branch's last bias goes into its own norm, not into the stream.
            forms += [(residual, None, False)] + ([] if forms else [(None, None, False)])
        else:
            forms += [(None, next_bias, True)] if workload.tensor_size == 1 else []
            forms += [(residual, next_bias, False), (None, next_bias, False)]
        for added, *rest in forms:
            yield Probe(operation, (x, added, *parameters, *rest), (0, 1, 2, 3, 6))
    elif operation == "bias_dropout_add":
        x, residual = draw.normal(2, rows, hidden)
        seeds = draw.seeds(model.hidden_dropout, rows)
        yield Probe(operation, (x, bias(hidden), residual, model.hidden_dropout, seeds), (0, 1, 2))
    elif operation == "bias_gelu":
        tanh = model.activation == "gelu_tanh"
        yield Probe(operation, (draw.normal(rows, inner), bias(inner), tanh), (0, 1))
    elif operation == "geglu":
        form = GEGLU_FORMS.get(model.activation, "tanh")
        yield Probe(operation, (draw.normal(rows, 2 * inner), form), (0,))
    else:
        yield Probe(operation, (draw.normal(rows, 2 * inner),), (0,))


def _logit_probe(operation: str, model: ModelConfig, workload: Workload, draw: _Draw) -> Probe:
    columns = max(1, model.vocab_size // workload.tensor_size)
    width = -(-columns // 128) * 128
    tokens = workload.micro_batch_size * workload.own_length
    rows = max(1, min(tokens, MOST_LOGITS[draw.device.type] // width))
    logits, targets = 4 * draw.normal(rows, width), draw.integers(width, rows)
    if operation == "logit_statistics":
        return Probe(operation, (logits, targets, columns))
    log_sum_exp = torch_kernels().logit_statistics(logits, targets, columns)[0]
    weights = draw.normal(rows, dtype=torch.float32)
    return Probe(operation, (logits, targets, columns, log_sum_exp, weights), overwritten=(0,))


def optimizer_probe(
    operation: str, dtype: torch.dtype, device: torch.device, elements: int
) -> Probe:
    """A buffer like a block's: matrices, with vectors and padding between them."""
    cuts = [0, *(elements * n // 12 + skew for n in (3, 4, 8) for skew in (1, 200)), elements]
    ranges: Ranges = tuple((start, stop - 1) for start, stop in pairwise(cuts))
    draw = _Draw(device, torch.float32)
    if operation == "sum_squares":
        return Probe(operation, (draw.normal(elements), ranges))
    master, grad, exp_avg, root = (draw.normal(elements) for _ in range(4))
    half = None if dtype == torch.float32 else master.to(dtype)
    # A rate this large makes a wrong update show beside the weight.
    settings = [
        AdamSettings(0.5, 0.0 if i % 2 else 0.1, 0.9, 0.95, 1e-8) for i in range(len(ranges))
    ]
    steps = torch.arange(1.0, 1 + len(ranges), device=device)
    scalars = master.new_full((), 1.25), master.new_zeros(())
    state = master, grad, exp_avg, root.square() + 0.1, half
    return Probe(operation, (*state, ranges, settings, steps, *scalars), overwritten=(0, 2, 3, 4))
