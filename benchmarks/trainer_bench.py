"""One Trainer script under DeepSpeed and under megazero: `python -m benchmarks.trainer_bench`.

Each has two CPU ranks of one thread, and they take turns, a step each. It needs
`pip install deepspeed`.
"""

import argparse
import functools
import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import megazero
from benchmarks import peers
from benchmarks.jobs import Turns, median_ratio, median_seconds, take_turns
from megazero.compat.alias import count_cpu_ranks

_SPEED_TARGET, _MEMORY_TARGET = 1.5, 0.7  # At stage 3.
_SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def _train(replaced: bool, source: Path, stage: int, length: int, turns: Turns) -> None:
    if replaced:
        megazero.replace_deepspeed()
    else:
        peers.prepare_deepspeed()
        count_cpu_ranks(importlib.import_module("accelerate.state"))
    import transformers

    from benchmarks import trainer_script

    class TakingTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            peers.unlink_deepspeeds_memory()
            turns.begin()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            turns.end(logs["loss"] / dist.get_world_size())
            turns.begin()

    trainer_script.train(source, stage, length, TakingTurns())


def _save_model(folder: Path) -> None:
    import transformers

    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMOLLM2_135M)).save_pretrained(folder)


def race(source: Path, stage: int, length: int, steps: int) -> bool:
    """Print a row, and say whether the targets hold."""
    jobs = (functools.partial(_train, each, source, stage, length) for each in (False, True))
    theirs, ours = take_turns(jobs, steps)
    for their, our in zip(theirs, ours, strict=True):
        if abs(our.loss / their.loss - 1) > 1e-5:
            raise SystemExit(f"stage {stage}: unequal work, losses {our.loss} and {their.loss}")
    speed, own, peer = median_ratio(theirs, ours), ours[-1].peak_bytes, theirs[-1].peak_bytes
    print(
        f"| {stage} | {length} | {median_seconds(ours):.2f} / {median_seconds(theirs):.2f} "
        f"| {speed:.2f}x | {own >> 20:,} / {peer >> 20:,} | {own / peer:.2f}x |",
        flush=True,
    )
    return stage < 3 or (speed >= _SPEED_TARGET and own / peer <= _MEMORY_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", type=int, choices=(1, 2, 3), default=[3])
    parser.add_argument("--length", type=int, default=128, help="tokens in a micro-batch")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each job")
    flags = parser.parse_args()
    if not importlib.util.find_spec("deepspeed"):
        raise SystemExit("DeepSpeed is not installed; run `pip install deepspeed`")
    with tempfile.TemporaryDirectory() as folder:
        _save_model(source := Path(folder))
        print("| Stage | Tokens | Seconds per step, megazero / DeepSpeed | Speed-up ", end="")
        print("| Peak MiB per rank | Ratio |\n" + "| --- " * 6 + "|")
        holds = [race(source, stage, flags.length, flags.steps) for stage in flags.stages]
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main())
