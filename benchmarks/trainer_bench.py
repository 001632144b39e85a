"""One Trainer script under DeepSpeed and under megazero: `python -m benchmarks.trainer_bench`.

Each has two CPU ranks of one thread, and they take turns, a step each. It needs
`pip install deepspeed`.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import megazero
from benchmarks import peers
from benchmarks.compare import print_header, print_row
from benchmarks.jobs import Turns, median_ratio, median_seconds, take_turns
from megazero.compat.patches import count_cpu_ranks

_SPEED_TARGET, _MEMORY_TARGET = 1.5, 0.7  # At stage 3.
_SIZES = """num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads
    vocab_size"""
# Llamas with random weights and tied embeddings. M has the sizes of `compare`'s workload.
_MODELS = {"M": (6, 768, 2048, 12, 12, 8192), "SmolLM2-135M": (30, 576, 1536, 9, 3, 49152)}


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


def _save_model(name: str, folder: Path) -> None:
    import transformers

    torch.manual_seed(0)
    sizes = dict(zip(_SIZES.split(), _MODELS[name], strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def race(source: Path, stage: int, length: int, steps: int) -> bool:
    """Print a row, and say whether the targets hold."""
    jobs = (functools.partial(_train, each, source, stage, length) for each in (False, True))
    theirs, ours = take_turns(jobs, steps)
    for their, our in zip(theirs, ours, strict=True):
        if abs(our.loss / their.loss - 1) > 1e-5:
            raise SystemExit(f"stage {stage}: unequal work, losses {our.loss} and {their.loss}")
    speed, own, peer = median_ratio(theirs, ours), ours[-1].peak_bytes, theirs[-1].peak_bytes
    seconds = f"{median_seconds(ours):.2f} / {median_seconds(theirs):.2f}"
    peaks = f"{own >> 20:,} / {peer >> 20:,}"
    print_row(source.name, stage, seconds, f"{speed:.2f}x", peaks, f"{own / peer:.2f}x")
    return stage < 3 or (speed >= _SPEED_TARGET and own / peer <= _MEMORY_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--stages", nargs="+", type=int, choices=(1, 2, 3), default=[3])
    parser.add_argument("--length", type=int, default=128, help="tokens in a micro-batch")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each job")
    flags = parser.parse_args()
    if not importlib.util.find_spec("deepspeed"):
        raise SystemExit("DeepSpeed is not installed; run `pip install deepspeed`")
    seconds = "Seconds per step, megazero / DeepSpeed"
    print_header("Model", "Stage", seconds, "Speed-up", "Peak MiB per rank", "Ratio")
    holds = []
    for name in flags.models:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, as a child's peak starts from its parent's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as saver:
                saver.submit(_save_model, name, source := Path(folder, name)).result()
            holds += [race(source, stage, flags.length, flags.steps) for stage in flags.stages]
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main())
