"""A GPT 1.3B bf16 step on one GPU, beside compiled plain PyTorch.

    python -m benchmarks.step_bench

Without a GPU it runs a tiny model uncompiled, and the times mean nothing.
"""

import gc
import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.jobs import Contender, Megazero, Step
from benchmarks.peers import ADAMW
from benchmarks.plain_gpt import PlainGpt, loss_of
from benchmarks.workloads import CLIP, GPT_1_3B, Workload
from megazero.config.gpus import find_gpu
from megazero.distributed.devices import local_device
from megazero.models.cost import flops_per_token
from megazero.training.job import prepare_job

UTILISATION_TARGET = 0.5  # On an H100.
_TINY = Workload(1, 32, 2, 16, 64, 2, 4)


def plain_pytorch(workload: Workload) -> Step:
    """Autocast, fused AdamW, and compiled blocks and loss."""
    device = local_device()
    with device:
        model = PlainGpt(workload)
    loss_function = loss_of
    if device.type == "cuda":
        loss_function = torch.compile(loss_of)
        for block in model.blocks:
            block.compile()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def step(batch: Tensor) -> float:
        losses = []
        for rows in batch.to(device).split(workload.micro_batch):
            with torch.autocast(device.type, torch.bfloat16):
                loss = loss_function(model(rows[:, :-1]), rows[:, 1:]) * (len(rows) / len(batch))
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum().item()

    return step


def _measure(contender: Contender, workload: Workload) -> tuple[float, float]:
    """The median seconds of five steps after two, and the first loss. Each step reads its loss."""
    gc.collect()
    step, times, losses = contender(workload), [], []
    for number in range(7):
        batch, started = workload.batch(number), time.perf_counter()
        losses.append(step(batch))
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:]), losses[0]


def lines() -> Iterator[str]:
    on_gpu = torch.cuda.is_available()
    workload = GPT_1_3B if on_gpu else _TINY
    card = find_gpu(torch.cuda.get_device_name()) if on_gpu else None
    model = prepare_job(workload.flags().split()).config.model
    flops = flops_per_token(model, workload.seq) * workload.seq * workload.global_batch
    ours, our_loss = _measure(Megazero("--bf16 --compile" if on_gpu else "--bf16"), workload)
    if card:  # First, as it stands even if the rival runs out of time or memory.
        share = flops / ours / card.teraflops / 1e12
        yield f"{share:.0%} model FLOP utilisation; the H100 target is {UTILISATION_TARGET:.0%}"
    theirs, their_loss = _measure(plain_pytorch, workload)
    if abs(our_loss / their_loss - 1) > 2**-8:
        raise SystemExit(f"unequal work: the losses are {our_loss} and {their_loss}")
    yield f"{1e3 * ours:.0f} ms per step, {theirs / ours:.2f}x plain PyTorch's speed"


if __name__ == "__main__":
    for line in lines():
        print(line, flush=True)
