"""Check implementations against the reference on the device, and time them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from megazero.kernels.selection.clock import seconds_per_call
from megazero.kernels.selection.probes import Probe

# The error allowed in a tensor, relative to its norm: a few roundings in 16 bits, and in fp32 far
# less than TF32 would give.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2**-6, torch.float16: 2**-9}
FP8_TOLERANCE = 0.07  # An element may fall on the neighbouring value, up to an eighth away.
SMALLEST_SCALE = 0.01  # Inputs are about 1, so a result below this is judged as if it were this.
REPEATS = 3

# An implementation's seconds a call, or why it cannot be used.
Verdict = float | str


def describe(error: Exception) -> str:
    """One line. Triton's errors quote source first and say what is wrong last."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line[:300]}"


def mismatch(results: list[Tensor], expected: list[Tensor], in_fp8: bool = False) -> str | None:
    for actual, wanted in zip(results, expected, strict=True):
        if actual.shape != wanted.shape:
            return f"it gives shape {tuple(actual.shape)} for {tuple(wanted.shape)}"
        if not actual.is_floating_point():
            if not torch.equal(actual, wanted):
                return "its bits are not the reference's"
            continue
        error, limit = actual.float() - wanted, FP8_TOLERANCE if in_fp8 else TOLERANCE[actual.dtype]
        scale = wanted.square().mean().sqrt().clamp(min=SMALLEST_SCALE)
        overall = error.square().mean().sqrt() / scale
        worst = error.abs().max() / wanted.abs().max().clamp(min=SMALLEST_SCALE)
        # One wrong row of many hardly moves the norm. NaN fails both comparisons.
        if not (overall <= limit and worst <= 2 * limit):
            return (
                f"it is off the reference by {overall:.1e} overall and {worst:.1e} at worst, "
                f"where {limit:.1e} and {2 * limit:.1e} are allowed"
            )
    return None


def _repeats(probe: Probe, function: Callable[..., Any]) -> bool:
    first = probe.bind(function)()
    return all(all(map(torch.equal, first, probe.bind(function)())) for _ in range(REPEATS))


def try_out(
    candidates: Mapping[str, Callable[..., Any]],
    probes: Iterable[Probe],
    device: torch.device,
    *,
    timed: bool,
    deterministic: bool,
) -> dict[str, Verdict]:
    """Never raises, as the other ranks are waiting for this one's verdicts."""
    verdicts: dict[str, Verdict] = dict.fromkeys(candidates, 0.0)

    def judge(name: str, probe: Probe, expected: list[Tensor], timing: bool) -> Verdict:
        function = candidates[name]
        in_fp8 = probe.scaling is not None
        if name != "torch" and (problem := mismatch(probe.bind(function)(), expected, in_fp8)):
            return problem
        if deterministic and not _repeats(probe, function):
            return "it does not repeat bit for bit"
        return seconds_per_call(probe.bind(function), device) if timing else verdicts[name]

    try:
        for number, probe in enumerate(probes):
            standing = [name for name, verdict in verdicts.items() if not isinstance(verdict, str)]
            expected = probe.expected() if set(standing) - {"torch"} else []
            for name in standing:
                try:
                    verdicts[name] = judge(name, probe, expected, timed and number == 0)
                except Exception as error:
                    verdicts[name] = describe(error)
    except Exception as error:
        unchecked = f"it could not be checked, as the reference failed: {describe(error)}"
        verdicts |= {name: unchecked for name in candidates if name != "torch"}
    return verdicts
