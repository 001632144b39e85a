"""The same training under DDP, FSDP2, DeepSpeed, DTensor and torch's pipelining.

Each builds one rank's step, set up the fastest way that its documentation offers. FSDP2 and
DeepSpeed shard as megazero's stage 3 does: they gather and reduce in every micro-batch.
"""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

from benchmarks.jobs import Step
from benchmarks.plain_gpt import PlainGpt, loss_of
from benchmarks.workloads import BETAS, CLIP, LEARNING_RATE, Workload
from megazero.models.decoder import stage_blocks
from megazero.training.job import prepare_job

ADAMW: dict[str, Any] = {"lr": LEARNING_RATE, "betas": BETAS, "weight_decay": 0.0, "fused": True}


def _joined(workload: Workload, make: Callable[[Any], Any] = PlainGpt) -> Any:
    """`make` gives a module from tokens to logits, with its `blocks`."""
    dist.init_process_group("gloo")
    return make(workload)


def _own_micro_batches(workload: Workload, batch: Tensor) -> tuple[Tensor, ...]:
    return batch.split(workload.micro_batch)[dist.get_rank() :: dist.get_world_size()]


def _norm(parameters: Iterable[Tensor]) -> Tensor:
    return get_total_norm([parameter.grad for parameter in parameters])


def _data_parallel(
    workload: Workload,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_function: Callable[[Tensor, Tensor], Tensor] = loss_of,
) -> Step:
    def step(batch: Tensor) -> float:
        own, total = _own_micro_batches(workload, batch), 0.0
        for rows in own:
            with nullcontext() if rows is own[-1] else getattr(model, "no_sync", nullcontext)():
                loss = loss_function(model(rows[:, :-1]), rows[:, 1:]) / len(own)
                loss.backward()
            total += loss.item()
        clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        model.zero_grad()
        return total / dist.get_world_size()

    return step


def compiled_ddp(workload: Workload) -> Step:
    model = _joined(workload)
    for block in model.blocks:
        block.compile()
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    return _data_parallel(workload, ddp, optimizer, torch.compile(loss_of))


def sharded_ddp(workload: Workload) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp = nn.parallel.DistributedDataParallel(_joined(workload), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        ddp.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )
    return _data_parallel(workload, ddp, optimizer)


def fsdp2(workload: Workload, make: Callable[[Any], Any] = PlainGpt) -> Step:
    from torch.distributed.fsdp import fully_shard

    model = _joined(workload, make)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return _data_parallel(workload, model, torch.optim.AdamW(model.parameters(), **ADAMW))


def prepare_deepspeed() -> None:
    # LOCAL_SIZE turns on its collectives through shared memory.
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])


def unlink_deepspeeds_memory() -> None:
    """Once all ranks have it, it stays mapped. It would otherwise outlive the job."""
    dist.barrier()
    for segment in Path("/dev/shm").glob(f"deepspeed_*_{os.environ['MASTER_PORT']}_*"):
        segment.unlink(missing_ok=True)


def deepspeed_zero(
    workload: Workload, make: Callable[[Any], Any] = PlainGpt, stage: int = 3
) -> Step:
    prepare_deepspeed()
    import deepspeed

    model = _joined(workload, make)
    config = {
        "train_batch_size": workload.global_batch,
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5_000_000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    unlink_deepspeeds_memory()

    def step(batch: Tensor) -> float:
        total = 0.0
        for rows in _own_micro_batches(workload, batch):
            loss = loss_of(engine(rows[:, :-1]), rows[:, 1:])
            engine.backward(loss)
            engine.step()
            total += loss.item()
        return total * workload.micro_batch / workload.global_batch

    return step


def deepspeed_ulysses(workload: Workload) -> Step:
    """Each rank has its half of every sample. DDP averages their gradients."""
    prepare_deepspeed()
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    model = _joined(workload)
    deepspeed.init_distributed()
    unlink_deepspeeds_memory()
    length = workload.seq // dist.get_world_size()
    first = model.embedding.first = dist.get_rank() * length
    for block in model.blocks:
        attention = DistributedAttention(block.attend, dist.group.WORLD, gather_idx=1)
        block.attend = functools.partial(attention, batch_dim_idx=0)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def step(batch: Tensor) -> float:
        rows = batch[:, first : first + length + 1]
        loss = loss_of(wrapped(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        model.zero_grad()
        return loss.item() / dist.get_world_size()

    return step


def dtensor(workload: Workload) -> Step:
    from torch.distributed.tensor import DTensor, Replicate, parallel

    model = _joined(workload)
    styles = {f"blocks.*.{name}": parallel.ColwiseParallel() for name in ("qkv", "up")}
    styles |= {f"blocks.*.{name}": parallel.RowwiseParallel() for name in ("out", "down")}
    styles["embedding.words"] = parallel.RowwiseParallel(input_layouts=Replicate())
    styles["output"] = parallel.ColwiseParallel(use_local_output=False)
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), styles)
    model.output.weight = model.embedding.words.weight
    # No fused call takes both kinds of tensor.
    split, whole = (
        [p for p in model.parameters() if isinstance(p, DTensor) is kind] for kind in (True, False)
    )
    optimizer = torch.optim.AdamW([{"params": split}, {"params": whole}], **ADAMW)

    def step(batch: Tensor) -> float:
        total = 0.0
        with parallel.loss_parallel():
            for rows in batch.split(workload.micro_batch):
                loss = loss_of(model(rows[:, :-1]), rows[:, 1:]) * (len(rows) / len(batch))
                loss.backward()
                total += loss.item()
        norm = (_norm(split).full_tensor().square() + _norm(whole).square()).sqrt()
        for parameters in (split, whole):
            clip_grads_with_norm_(parameters, CLIP, norm)
        optimizer.step()
        optimizer.zero_grad()
        return total / dist.get_world_size()

    return step


def torch_pipelining(workload: Workload) -> Step:
    """Two stages, cut where megazero cuts them. The tied embedding is summed by hand."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = _joined(workload)
    flags = f"{workload.flags()} --pipeline-model-parallel-size 2"
    config, rank = prepare_job(flags.split()).config, dist.get_rank()
    blocks = [
        model.blocks[i] for i in stage_blocks(config.model, config.layout, workload.seq)[rank]
    ]
    layers = [*blocks, model.norm, model.output] if rank else [model.embedding, *blocks]
    own, tied = nn.Sequential(*layers), model.output.weight
    schedule = Schedule1F1B(
        PipelineStage(own, rank, 2, torch.device("cpu")),
        workload.global_batch // workload.micro_batch,
        loss_fn=loss_of,
    )
    optimizer = torch.optim.AdamW(own.parameters(), **ADAMW)

    def step(batch: Tensor) -> float:
        losses: list[Tensor] = []
        if rank:
            schedule.step(target=batch[:, 1:].contiguous(), losses=losses, return_outputs=False)
        else:
            schedule.step(batch[:, :-1].contiguous())
        dist.all_reduce(tied.grad)
        square = _norm(p for p in own.parameters() if not (rank and p is tied)).square()
        dist.all_reduce(square)
        clip_grads_with_norm_(own.parameters(), CLIP, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().item() if losses else 0.0

    return step
