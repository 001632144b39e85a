"""`megazero finetune` beside TRL's SFT trainer on DeepSpeed: `python -m benchmarks.finetune_bench`.

Each has two CPU ranks of one thread, and they take turns, a step each. It needs
`pip install deepspeed`.
"""

import argparse
import functools
import importlib.util
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch.distributed as dist

from benchmarks import peers
from benchmarks.compare import print_header, print_row
from benchmarks.jobs import Measurement, Turns, take_turns
from megazero.compat.patches import count_cpu_ranks
from megazero.diagnostics.dry_run import dry_run
from megazero.kernels import matmul
from megazero.training.job import prepare_job
from megazero.training.resuming import start_run
from megazero.training.trainer import join_job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PARAMETERS = 134_515_008
_SPEED_TARGET, _STATE_TARGET = 1.5, 2.5
_LORA_RANK = 8
_CHATS = 2000
# The model's template with the tags that TRL needs. It writes the same text for these chats.
_TAGGED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Task:
    chats: Path
    length: int
    samples: int  # Packed ones per step, over both ranks.
    lora: bool
    stage: int

    def flags(self) -> list[str]:
        return [
            *("--init-from-hf", MODEL, "--data", str(self.chats), "--split", "100,0,0"),
            *("--data-cache-path", str(self.chats.parent), "--seq-length", str(self.length)),
            *("--global-batch-size", str(self.samples), "--zero-stage", str(self.stage)),
            *(("--lora-rank", str(_LORA_RANK)) if self.lora else ()),
        ]


def write_chats(path: Path, length: int) -> None:
    """Python's own manual, in chats of log-normal lengths. The answers have 70% of the words."""
    words, draw = " ".join(topics.values()).split(), random.Random(0)

    def turn(role: str, count: int) -> dict[str, str]:
        start = draw.randrange(len(words) - count)
        return {"role": role, "content": " ".join(words[start : start + count + 1])}

    with path.open("w") as file:
        for _ in range(_CHATS):
            size, rounds = min(draw.lognormvariate(-2.1, 0.8), 0.5) * length, draw.randint(1, 3)
            messages = [turn("system", 5)]
            for _ in range(rounds):
                messages += [turn("user", int(0.3 * size / rounds))]
                messages += [turn("assistant", int(0.7 * size / rounds))]
            print(json.dumps({"messages": messages}), file=file)


def _megazero(task: Task, turns: Turns) -> None:
    matmul._mkl_lags = lambda: False  # The peer's matrix library, on any CPU.
    job = prepare_job(task.flags(), world_size=2)
    run = start_run(job, join_job(job.config))
    with run.loaders.training(run.trainer.progress) as steps:
        for batches in steps:
            turns.begin()
            run.trainer.step(batches)
            run.trainer.engine.state.synchronize()
            turns.end(sum(batch.loss_mask.sum().item() for batch in batches))


def _trl(task: Task, chats_per_step: int | None, turns: Turns) -> None:
    """Without `chats_per_step` it packs. With it, a micro-batch is one chat, and has no padding."""
    peers.prepare_deepspeed()
    count_cpu_ranks(importlib.import_module("accelerate.state"))
    import datasets
    import peft
    import transformers
    import trl

    trained = []

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            trained.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *rest)

    class TakingTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            peers.unlink_deepspeeds_memory()
            turns.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end(sum(trained))
            trained.clear()
            turns.begin()

    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    arguments = trl.SFTConfig(
        str(task.chats.parent / "output"),
        deepspeed=dict.fromkeys((*automatic, "gradient_accumulation_steps"), "auto")
        | {"zero_optimization": {"stage": task.stage}},
        per_device_train_batch_size=1,
        gradient_accumulation_steps=(chats_per_step or task.samples) // 2,
        max_length=task.length,
        packing=chats_per_step is None,
        assistant_only_loss=True,
        gradient_checkpointing=False,
        bf16=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
    )
    assert dist.get_world_size() == 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, chat_template=_TAGGED)
    adapters = peft.LoraConfig(r=_LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    Counting(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        arguments,
        train_dataset=datasets.Dataset.from_list(list(map(json.loads, task.chats.open()))),
        processing_class=tokenizer,
        peft_config=adapters if task.lora else None,
        callbacks=[TakingTurns()],
    ).train()


def _rate(steps: list[Measurement]) -> float:
    """The ranks report their trained tokens where other benchmarks' report the loss."""
    return sum(step.loss for step in steps) / sum(step.seconds for step in steps)


def race(task: Task, packs: bool, steps: int) -> float:
    """Print a row, and give the speed-up."""
    epoch = prepare_job(task.flags()).config.training.batch.epoch
    assert epoch is not None
    chats_per_step = None if packs else 2 * round(task.samples * _CHATS / epoch / 2)
    jobs = functools.partial(_trl, task, chats_per_step), functools.partial(_megazero, task)
    theirs, ours = take_turns(jobs, steps)
    print_row(
        "LoRA" if task.lora else "Full",
        task.stage,
        "packed" if packs else "one chat at a time",
        f"{_rate(ours):.0f} / {_rate(theirs):.0f}",
        f"{_rate(ours) / _rate(theirs):.2f}x",
        f"{ours[-1].peak_bytes >> 20:,} / {theirs[-1].peak_bytes >> 20:,}",
    )
    return _rate(ours) / _rate(theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=("full", "lora"), default=["full", "lora"])
    parser.add_argument("--trl", nargs="+", choices=("packed", "unpacked"))
    parser.add_argument("--stages", nargs="+", type=int, choices=(0, 1, 2, 3), default=[0])
    parser.add_argument("--length", type=int, default=1024, help="tokens in a packed sample")
    parser.add_argument("--samples", type=int, default=4, help="packed samples per step")
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each job")
    flags = parser.parse_args()
    if not importlib.util.find_spec("deepspeed"):
        raise SystemExit("DeepSpeed is not installed; run `pip install deepspeed`")
    rates = "Trained tokens per second, megazero / TRL"
    print_header("Training", "Stage", "TRL's batches", rates, "Speed-up", "Peak MiB per rank")
    with tempfile.TemporaryDirectory() as folder:
        write_chats(chats := Path(folder, "chats.jsonl"), flags.length)
        speed_ups = [
            race(
                Task(chats, flags.length, flags.samples, kind == "lora", stage), packs, flags.steps
            )
            for kind in flags.kinds
            for stage in flags.stages
            for packs in (each == "packed" for each in flags.trl or ("packed", "unpacked"))
        ]
        alone = prepare_job([*Task(chats, flags.length, 1, True, 0).flags(), "--bf16"]).config
        state = dry_run(alone, 0).state_bytes / _PARAMETERS
    print(f"\nModel state with LoRA in bf16, before sharding: {state:.2f} bytes per parameter")
    return 0 if min(speed_ups) >= _SPEED_TARGET and state < _STATE_TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
