"""A Qwen3-MoE under FSDP2, DeepSpeed and megazero: `python -m benchmarks.experts_bench`.

Every job has two ranks of one CPU thread, the same weights and batches, and the same matrix
library. They take turns, a step each. DeepSpeed's rows need `pip install deepspeed`.
"""

import argparse
import importlib.util
import sys
import tempfile
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.compare import print_header, print_row
from benchmarks.jobs import Megazero, median_ratio, median_seconds, stepping, take_turns
from benchmarks.workloads import SEED, Workload

_TARGET = 1.5
# Qwen3-30B-A3B's proportions, at a quarter of its width and with half its experts.
_MIXTURE = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 192}
_MIXTURE |= {"num_key_value_heads": 2, "head_dim": 64, "norm_topk_prob": True}


@dataclass(frozen=True)
class Imported(Workload):
    folder: str

    def model_flags(self) -> str:
        return f"--init-from-hf {self.folder}"

    def save(self) -> None:
        import transformers

        torch.manual_seed(SEED)
        sizes = {"num_hidden_layers": self.layers, "num_attention_heads": self.heads}
        sizes |= {"hidden_size": self.hidden, "vocab_size": self.vocab}
        config = transformers.AutoConfig.for_model("qwen3_moe", **sizes, **_MIXTURE)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.folder)


class Logits(nn.Module):
    """transformers' model, called as the peers call theirs."""

    def __init__(self, workload: Imported) -> None:
        import transformers

        super().__init__()
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(workload.folder, experts_implementation="grouped_mm").train()

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.model.layers

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each job")
    flags = parser.parse_args()
    theirs = {"FSDP2": partial(peers.fsdp2, make=Logits)}
    for stage in (3, 2) if importlib.util.find_spec("deepspeed") else ():
        theirs[f"DeepSpeed ZeRO-{stage}"] = partial(peers.deepspeed_zero, make=Logits, stage=stage)
    ours = {
        "megazero ZeRO-3": Megazero("--zero-stage 3", onednn=False),
        "megazero ZeRO-3, EP2": Megazero("--zero-stage 3 --ep 2", onednn=False),
    }
    with tempfile.TemporaryDirectory() as folder:
        workload = Imported(4, 512, 16, 256, 8192, 2, 8, folder)
        workload.save()
        jobs = [stepping(contender, workload) for contender in (theirs | ours).values()]
        results = take_turns(jobs, flags.steps)
    fastest = min(results[: len(theirs)], key=median_seconds)
    print_header("Job", "Seconds per step", "Against the fastest peer", "Peak MiB per rank")
    for name, steps in zip(theirs | ours, results, strict=True):
        # Rounding decides a near tie in a router either way, so the losses drift a little.
        if abs(steps[-1].loss / fastest[-1].loss - 1) > 1e-4:
            raise SystemExit(
                f"{name}: unequal work, losses {steps[-1].loss} and {fastest[-1].loss}"
            )
        speed, peak = median_ratio(fastest, steps), steps[-1].peak_bytes >> 20
        print_row(name, f"{median_seconds(steps):.2f}", f"{speed:.2f}x", f"{peak:,}")
    return 0 if median_ratio(fastest, results[-1]) >= _TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
