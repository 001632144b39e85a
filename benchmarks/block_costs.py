"""What one block costs, forward and backward, on the GPU's code path. Counted, not timed.

`python -m benchmarks.block_costs` prints the table in docs/performance.md. Launches, bytes and
collectives come from a step on meta tensors at the recipes' sizes. The host's calls come from
tiny tensors that go through Triton's real launcher: without a GPU, up to the driver.
"""

import cProfile
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from megazero.diagnostics.dry_run import blank_step
from megazero.diagnostics.meta_gpu import MetaGpu
from megazero.distributed.devices import local_device
from megazero.distributed.fake import FakeTopology
from megazero.distributed.group import Group
from megazero.distributed.work import Work
from megazero.kernels import attention, attention_tiles, interpreter, launch
from megazero.kernels.selection.backends import triton_kernels
from megazero.kernels.selection.choice import Choice
from megazero.training.job import prepare_job
from megazero.training.trainer import Trainer

RECIPES = Path(__file__).parents[1] / "examples" / "recipes"
MICRO_BATCHES = 2
_NO_LAUNCH = {"empty", "empty_like", "new_empty", "empty_strided", "detach", "_unsafe_view"}


class Event(NamedTuple):
    kind: str  # "matmul", which includes attention; "memory"; or a collective's "start" or "wait".
    name: str
    size: int = 0  # The bytes that a launch reads and writes, or a collective's number.


@dataclass(frozen=True)
class Costs:
    launches: float
    megabytes: float  # Read and written outside matmuls and attention.
    collectives: float  # Tensor-parallel ones.
    exposed: float  # Those with no matmul between their start and the wait for them.


def _bytes(*values: object) -> int:
    """An expanded dimension is read once."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return sum(x[tuple(slice(None if s else 1) for s in x.stride())].nbytes for x in tensors)


class Trace(TorchDispatchMode):
    """Everything that the host queues, in order. A library's attention counts as one launch."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = op(*args, **kwargs or {}), op._opname
        if name in ("mm", "addmm", "addmm_", "_scaled_mm_v2") or "scaled_dot_product" in name:
            self.events.append(Event("matmul", name))
        elif not (op.is_view or name in _NO_LAUNCH):
            read = args[1:] if "copy_" in name else args
            written = args[0] if result is None else result
            self.events.append(Event("memory", name, _bytes(read, written)))
        return result

    def launch(self, kernel: Any, device: torch.device, _: int, *args: Any, **options: Any) -> None:
        name = kernel.fn.__name__
        if "attention" in kernel.fn.__module__:
            self.events.append(Event("matmul", name))
            return
        rotates_in_place = name == "_move_heads" and args[1] is None
        self.events.append(Event("memory", name, _bytes(args, args[0] if rotates_in_place else ())))

    def started(self, work: Work) -> Work:
        number = len(self.events)
        self.events.append(Event("start", "", number))
        return work.then(lambda: self.events.append(Event("wait", "", number)))

    def costs(self) -> Costs:
        matmuls, at_start, exposed = 0, {}, 0
        for kind, _, number in self.events:
            matmuls += kind == "matmul"
            if kind == "start":
                at_start[number] = matmuls
            exposed += kind == "wait" and at_start[number] == matmuls
        moved = [event.size for event in self.events if event.kind == "memory"]
        return Costs(matmuls + len(moved), sum(moved) / 1e6, len(at_start), exposed)


def _cudnn(query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any) -> Tensor:
    fused = torch.ops.aten._scaled_dot_product_cudnn_attention
    return fused(query, key, value, None, True, 0.0, options["is_causal"])[0]


def _trainer(
    flags: str, layers: int, backend: str, topology_type: type[FakeTopology] = FakeTopology
) -> Trainer:
    run = f"{flags} --mock-data --dry-run --num-layers {layers} --zero-stage 1 --dp 8"
    run += " --train-iters 1e5"  # At a tiny length, the recipe's tokens are too many samples.
    config = prepare_job(run.split()).config
    batch = 8 * MICRO_BATCHES * config.layout.micro_batch_size
    config = prepare_job(f"{run} --global-batch-size {batch}".split()).config
    kernels = triton_kernels()
    if backend == "cudnn":
        kernels = replace(kernels, attention=attention.cudnn_attention)
    trainer = Trainer(config, topology_type(config.layout), kernel_choice=Choice(kernels, {}, ()))
    trainer.engine.state.fill(lambda chunk: None)
    return trainer


def trace_step(flags: str, layers: int, backend: str = "triton") -> Trace:
    """The gradients of one step, on the first rank."""
    trace, start = Trace(), Group._start

    def start_traced(group: Group, *args: Any) -> Work:
        work = start(group, *args)
        return trace.started(work) if group.name == "tensor" and group.size > 1 else work

    with MetaGpu(), ExitStack() as stack:
        trainer = _trainer(flags, layers, backend)
        batches = [batch.to(trainer.topology.device) for batch in blank_step(trainer.config)]
        for unit in trainer.engine.state.units:
            unit.gradients.clear()  # Allocates them.
        kernel_modules = [m for name, m in sys.modules.items() if "megazero.kernels." in name]
        for module in [m for m in kernel_modules if vars(m).get("launch") is launch.launch]:
            stack.enter_context(patch.object(module, "launch", trace.launch))
        stack.enter_context(patch.object(attention_tiles, "chip_of", lambda _: "large"))
        stack.enter_context(patch.object(attention, "fused_attention", _cudnn))
        stack.enter_context(patch.object(Group, "_start", start_traced))
        with trace:
            trainer.engine.compute_gradients(batches)
    return trace


def block_costs(flags: str, backend: str = "triton") -> Costs:
    """The difference that one more block makes to a micro-batch."""
    fewer, more = (vars(trace_step(flags, layers, backend).costs()) for layers in (1, 2))
    return Costs(**{name: (more[name] - fewer[name]) / MICRO_BATCHES for name in more})


class _WithMemory(FakeTopology):
    """On the GPU if there is one, and else on the CPU."""

    def _join(self, *args: Any) -> Any:
        rank, size, _, watchdog = super()._join(*args)
        return rank, size, local_device(), watchdog


@contextmanager
def _launches_stop_at_the_driver() -> Iterator[None]:
    def skip(*_: object) -> None:
        pass

    def compile_nothing(kernel: Any, key: object, signature: object, device: int, *_: Any) -> Any:
        compiled = SimpleNamespace(launch_metadata=skip, run=skip, function=0, packed_metadata=0)
        return kernel.device_caches[device][0].setdefault(key, compiled)

    def run(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
        kernel[(programs,)](*args, **options)

    driver = SimpleNamespace(
        get_current_device=lambda: -1,  # So that no real device's cache gets these kernels.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "_do_compile", compile_nothing),
        patch.object(interpreter, "run", run),
    ):
        yield


def host_calls(flags: str, backend: str = "triton") -> float:
    """Calls of Python and built-in functions for one block and micro-batch."""
    tiny = "--hidden-size 64 --num-attention-heads 32 --ffn-hidden-size 16 --seq-length 8"
    counts = []
    for layers in (2, 4):
        # The profiler sees only this thread, so backward must stay on it.
        with (
            torch.autograd.set_multithreading_enabled(False),
            nullcontext() if torch.cuda.is_available() else _launches_stop_at_the_driver(),
        ):
            trainer = _trainer(f"{flags} {tiny} --vocab-size 128", layers, backend, _WithMemory)
            batches = [batch.to(trainer.topology.device) for batch in blank_step(trainer.config)]
            profile = cProfile.Profile()
            trainer.engine.compute_gradients(batches)
            trainer.engine.state.clear_gradients()
            profile.runcall(trainer.engine.compute_gradients, batches)
        counts.append(sum(entry.callcount for entry in profile.getstats()))
    return (counts[1] - counts[0]) / 2 / MICRO_BATCHES


def recipe(name: str) -> str:
    return f"--config {RECIPES / name}.yaml"


def main() -> None:
    print("| Model | Attention | Launches | MB outside matmuls | Python calls |")
    print("| --- | --- | --- | --- | --- |")
    for name in ("llama3-8b", "gpt3-1.3b"):
        for backend in ("triton", "cudnn"):
            costs, calls = block_costs(recipe(name), backend), host_calls(recipe(name), backend)
            figures = f"{costs.launches:.0f} | {costs.megabytes:,.0f} | {calls:,.0f}"
            print(f"| {name} | {backend} | {figures} |")
    for schedule in ("1f1b", "zero-bubble"):
        flags = f"{recipe('llama3-8b')} --tp 8 --sequence-parallel --pipeline-schedule {schedule}"
        costs = block_costs(flags)
        print(
            f"llama3-8b, TP8, {schedule}: {costs.exposed:.0f} of {costs.collectives:.0f} "
            f"collectives exposed, {costs.launches:.0f} launches, {host_calls(flags):,.0f} calls"
        )


if __name__ == "__main__":
    main()
