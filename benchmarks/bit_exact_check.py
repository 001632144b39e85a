"""Trains with --bit-exact on all GPUs, and replays on one: `python -m benchmarks.bit_exact_check`.

The layers have a real model's sizes, as a library chooses its kernels by them. Further flags go to
the training.
"""

import sys
import tempfile
from dataclasses import replace

import torch

from benchmarks.gpu_plan import layouts
from benchmarks.workloads import GPT_1_3B
from megazero import cli

_MOST_GPUS = 8


def main() -> int:
    gpus = min(torch.cuda.device_count(), _MOST_GPUS)
    layout = layouts(max(2, gpus))[0]
    model = replace(GPT_1_3B, layers=2, vocab=8192, micro_batch=1, global_batch=2 * layout.data)
    flags = (
        f"{model.flags()} {layout.flags()} --bf16 --zero-stage 2 --bit-exact --hidden-dropout 0.1 "
        "--attention-dropout 0.1 --train-iters 4 --save-interval 2 --eval-iters 0"
    )
    flags += " --bit-exact-slices 4"  # Two terms would add up alike in any order.
    flags += " --distributed-backend gloo" * (gpus == 1)  # Its ranks can share a card.
    with tempfile.TemporaryDirectory() as folder:
        metrics = f"{folder}/metrics.jsonl"
        train = ["pretrain", *flags.split(), "--save", folder, "--metrics-file", metrics]
        again = ["replay", "--load", folder, "--ckpt-step", "2", "--against", metrics]
        return cli.main([*train, *sys.argv[1:]]) or cli.main(again)


if __name__ == "__main__":
    sys.exit(main())
