"""Llama 3 8B's blocks in FP8 beside bf16, on one GPU: `python -m benchmarks.fp8_bench`.

It times the gradients of four micro-batches, of a model with four blocks and a tiny vocabulary.
Further flags change that model.
"""

import gc
import statistics
import sys
import time

import torch

from benchmarks.block_costs import recipe
from megazero.diagnostics.dry_run import blank_step
from megazero.distributed.devices import local_device
from megazero.errors import UsageError
from megazero.kernels.selection.fp8_check import recipe_for
from megazero.training.job import prepare_job
from megazero.training.trainer import Trainer, join_job

_TARGET = 1.25  # On an H100.
_MODEL = f"{recipe('llama3-8b')} --num-layers 4 --vocab-size 1024 --mock-data --global-batch-size 4"


def seconds(flags: list[str]) -> float:
    """The median of five steps after two."""
    gc.collect()
    config = prepare_job([*_MODEL.split(), "--train-iters", "5000", *flags]).config
    trainer = Trainer(config, join_job(config))
    trainer.initialize_weights()
    batches, times = [batch.to(trainer.topology.device) for batch in blank_step(config)], []
    for batch in batches:  # Zeros draw less power, and so the matmuls would run at a higher clock.
        batch.tokens.random_(config.model.vocab_size)
        batch.loss_mask.fill_(1)
    for _ in range(7):
        torch.cuda.synchronize()
        started = time.perf_counter()
        trainer.step(batches, before_update=lambda at=started: times.append(_since(at)))
    return statistics.median(times[2:])


def _since(started: float) -> float:
    torch.cuda.synchronize()
    return time.perf_counter() - started


def main(flags: list[str]) -> str:
    if (suited := recipe_for(local_device())) is None:
        return "not timed: FP8 needs Hopper or Blackwell"
    try:
        fp8 = seconds([*flags, "--fp8-format", "e4m3", "--fp8-recipe", suited])
    except UsageError as error:
        raise SystemExit(str(error)) from None
    speed = seconds(flags) / fp8
    return f"{suited}: {1e3 * fp8:.0f} ms, {speed:.2f}x bf16's speed; the H100 target is {_TARGET}x"


if __name__ == "__main__":
    print(main(sys.argv[1:]))
