"""The work that every contender does: the same model, initial weights and batches."""

from dataclasses import dataclass

import torch
from torch import Tensor

SEED = 0
LEARNING_RATE, BETAS, CLIP = 3e-4, (0.9, 0.95), 1.0


@dataclass(frozen=True)
class Workload:
    """A GPT-2 style model with tied embeddings, in fp32, with exact GELU and no dropout."""

    layers: int
    hidden: int
    heads: int
    seq: int
    vocab: int
    micro_batch: int
    global_batch: int

    def batch(self, step: int) -> Tensor:
        generator = torch.Generator().manual_seed(step)
        return torch.randint(self.vocab, (self.global_batch, self.seq + 1), generator=generator)

    def model_flags(self) -> str:
        return (
            f"--num-layers {self.layers} --hidden-size {self.hidden} --no-bias-gelu-fusion "
            f"--num-attention-heads {self.heads} --vocab-size {self.vocab}"
        )

    def flags(self) -> str:
        return (
            f"{self.model_flags()} --seq-length {self.seq} --mock-data "
            f"--micro-batch-size {self.micro_batch} --global-batch-size {self.global_batch} "
            "--hidden-dropout 0 --attention-dropout 0 --weight-decay 0 "
            f"--lr {LEARNING_RATE} --lr-decay-style constant --adam-beta2 {BETAS[1]} "
            f"--clip-grad {CLIP} --seed {SEED} --train-iters 1000"
        )


WORKLOADS = {
    "S": Workload(4, 256, 4, 256, 8192, 4, 16),  # Heavy in compute.
    "M": Workload(6, 768, 12, 128, 8192, 1, 4),  # Heavy in state.
}
GPT_1_3B = Workload(24, 2048, 16, 2048, 50304, 4, 32)  # For GPUs.
