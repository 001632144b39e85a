"""A user's fine-tuning script for transformers' Trainer. It knows only DeepSpeed."""

from pathlib import Path

import torch
import transformers


def configuration(stage: int) -> dict[str, object]:
    """As transformers' manual has it, without offload."""
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": stage, "overlap_comm": True, "contiguous_gradients": True}
    sizes = ("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    automatic = ("reduce_bucket_size", *(sizes if stage == 3 else ()))
    return {
        **dict.fromkeys((*batch, "gradient_clipping"), "auto"),
        "zero_optimization": zero | dict.fromkeys(automatic, "auto"),
    }


def train(source: Path, stage: int, length: int, callback: transformers.TrainerCallback) -> None:
    arguments = transformers.TrainingArguments(
        str(source / "output"),
        deepspeed=configuration(stage),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-4,
        max_steps=1000,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1000, length))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
