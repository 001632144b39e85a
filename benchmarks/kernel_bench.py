"""Time each Triton kernel beside PyTorch's fastest, forward and backward together.

    python -m benchmarks.kernel_bench

Without a GPU it runs at tiny sizes under Triton's interpreter, and the times mean nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from megazero.config.model import ModelConfig
from megazero.distributed.devices import local_device
from megazero.kernels.attention import cudnn_attention
from megazero.kernels.selection.backends import Backend, torch_kernels, triton_kernels
from megazero.kernels.selection.choice import candidate_backends
from megazero.kernels.selection.clock import seconds_per_call
from megazero.kernels.selection.probes import Probe, optimizer_probe, probes
from megazero.kernels.selection.trial import describe, mismatch
from megazero.kernels.selection.workload import Workload

# On an H100, as multiples of the rival's speed.
CAUSAL_TARGET = 0.9
PACKED_TARGET = 2.0
ADAMW_TARGET = 0.85
ADAMW_BYTES = 30  # An element: four fp32 reads, three fp32 writes and a 16-bit one.

Rivals = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class Row:
    case: str
    seconds: float
    rival: str
    rival_seconds: float
    target: float | None = None
    problem: str | None = None  # Why the kernel's result is wrong.

    @property
    def speedup(self) -> float:
        return self.rival_seconds / self.seconds

    def __str__(self) -> str:
        line = f"{self.case}: {1e3 * self.seconds:.3f} ms, {self.speedup:.2f}x {self.rival}"
        if self.target is not None:
            met = "met" if self.speedup >= self.target else "missed"
            line += f" (the H100 target of {self.target:g}x is {met})"
        return line + (f"; WRONG: {self.problem}" if self.problem else "")


@dataclass(frozen=True)
class Sizes:
    hidden: int
    batch: int
    length: int
    vocabulary: int
    flat_elements: int

    @classmethod
    def on(cls, device: torch.device) -> "Sizes":
        if device.type == "cuda":
            return cls(2048, 4, 4096, 50257, 2**27)
        return cls(128, 1, 16, 101, 2**12)

    def workload(self, head_size: int = 128, packed: bool = False, **changes: Any) -> Workload:
        """A GPT's block in bf16, without attention dropout unless `changes` say otherwise."""
        heads, inner = self.hidden // head_size, 4 * self.hidden
        model = ModelConfig(
            num_layers=1,
            hidden_size=self.hidden,
            ffn_hidden_size=inner,
            num_heads=heads,
            num_kv_heads=heads,
            head_size=head_size,
            max_positions=self.length,
            vocab_size=self.vocabulary,
            attention_dropout=0.0,
        )
        return Workload(
            replace(model, **changes), torch.bfloat16, self.batch, self.length, 1, packed
        )


def _row(
    case: str, probe: Probe, rivals: Rivals, device: torch.device, target: float | None = None
) -> Row:
    ours = getattr(triton_kernels(), probe.operation)
    problem = mismatch(probe.bind(ours)(), probe.expected())
    times, failures = {}, []
    for name, rival in rivals.items():
        try:
            times[name] = seconds_per_call(probe.bind(rival), device)
        except Exception as error:  # Out of memory, or no compiler: the other rivals still count.
            failures.append(f"{name} failed: {describe(error)}")
    best = min(times, key=times.__getitem__, default="")
    rival = "; ".join(filter(None, [best, *failures]))
    seconds = seconds_per_call(probe.bind(ours), device)
    return Row(case, seconds, rival, times.get(best, torch.nan), target, problem)


def attention_rows(device: torch.device) -> Iterator[Row]:
    """Ours beside SDPA, and then each other candidate that this card has beside ours."""
    sizes = Sizes.on(device)
    plain = {"SDPA": torch_kernels().attention}
    fused = plain | {"SDPA, cuDNN first": cudnn_attention}
    grouped = {"num_kv_heads": max(1, sizes.hidden // 128 // 4)}
    windowed = sizes.workload(window=sizes.length // 4)
    capped = sizes.workload(attention_softcap=50.0)
    for case, workload, rivals, target in [
        ("causal, head 64", sizes.workload(64), fused, CAUSAL_TARGET),
        ("causal, head 128", sizes.workload(), fused, CAUSAL_TARGET),
        ("causal, grouped queries", sizes.workload(**grouped), fused, CAUSAL_TARGET),
        ("packed eighths", sizes.workload(packed=True), plain, PACKED_TARGET),
        ("window of a quarter", windowed, plain, None),
        ("soft cap", capped, {"eager": plain["SDPA"]}, None),
        ("dropout 0.1", sizes.workload(attention_dropout=0.1), {"eager": plain["SDPA"]}, None),
    ]:
        probe = next(probes("attention", workload, device))
        yield (ours := _row(f"attention, {case}", probe, rivals, device, target))
        for name, load in candidate_backends("auto", workload, False, device).items():
            if name not in ("triton", "apex", "torch"):
                yield _candidate_row(name, load, probe, ours, device)


def _candidate_row(
    name: str, load: Callable[[], Backend], probe: Probe, ours: Row, device: torch.device
) -> Row:
    case = f"{ours.case}, by {name}"
    try:
        call = probe.bind(load().implementations["attention"])
        problem, seconds = mismatch(call(), probe.expected()), seconds_per_call(call, device)
    except Exception as error:  # A run would go on without it.
        return Row(case, torch.nan, f"triton; {name} failed: {describe(error)}", ours.seconds)
    return Row(case, seconds, "triton", ours.seconds, problem=problem)


def elementwise_rows(device: torch.device) -> Iterator[Row]:
    sizes = Sizes.on(device)
    gpt, llama = sizes.workload(), sizes.workload(norm="rmsnorm", activation="swiglu")
    for case, operation, workload in [
        ("LayerNorm", "norm", gpt),
        ("add + RMSNorm", "add_norm", llama),
        ("bias + dropout + add", "bias_dropout_add", gpt),
        ("bias + GELU", "bias_gelu", gpt),
        ("SwiGLU", "swiglu", llama),
        ("GeGLU", "geglu", sizes.workload(activation="geglu_tanh")),
        ("QKV split + RoPE", "split_qkv", llama),
        ("cross-entropy statistics", "logit_statistics", gpt),
        ("cross-entropy gradient", "logit_gradients", gpt),
    ]:
        rivals = {"eager": getattr(torch_kernels(), operation)}
        if device.type == "cuda":
            rivals["torch.compile"] = torch.compile(rivals["eager"], dynamic=False)
        yield _row(case, next(probes(operation, workload, device)), rivals, device)


def optimizer_rows(device: torch.device) -> Iterator[Row]:
    elements, plain = Sizes.on(device).flat_elements, torch_kernels()
    probe = optimizer_probe("sum_squares", torch.bfloat16, device, elements)
    yield _row("sum of squares", probe, {"foreach norm": plain.sum_squares}, device)
    probe = optimizer_probe("adamw", torch.bfloat16, device, elements)
    yield (adamw := _row("AdamW", probe, {"fused AdamW, then a cast": plain.adamw}, device))
    source, target = probe.arguments[:2]
    per_byte = seconds_per_call(lambda: target.copy_(source), device) / (2 * source.nbytes)
    copy_seconds = per_byte * ADAMW_BYTES * elements
    yield replace(
        adamw, rival="a copy moving as many bytes", rival_seconds=copy_seconds, target=ADAMW_TARGET
    )


def kernel_rows(device: torch.device) -> Iterator[Row]:
    for rows in (attention_rows, optimizer_rows, elementwise_rows):
        yield from rows(device)


def main() -> int:
    """Each row is printed as soon as it is measured."""
    device, wrong = local_device(), False
    if device.type == "cpu":
        print("Interpreted: the times mean nothing.")
    for row in kernel_rows(device):
        print(row, flush=True)
        wrong |= row.problem is not None
    return int(wrong)


if __name__ == "__main__":
    raise SystemExit(main())
