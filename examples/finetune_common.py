"""What the fine-tuning examples share: their flags, and a DeepSpeed-style loop under ZeRO-3."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

import megazero

Rows = list[dict[str, str]]


def parse_arguments(description: str | None, default_model: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--model", default=default_model, help="a Hugging Face name or folder")
    parser.add_argument("--data", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--output", type=Path, required=True, help="for checkpoints and the model")
    parser.add_argument("--deepspeed-config", help="a DeepSpeed JSON file, in place of the default")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=5e-5, help="of the default configuration")
    parser.add_argument("--max-length", type=int, default=512, help="in tokens")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # `megazero launch` passes it.
    return parser.parse_args()


def finetune(
    args: argparse.Namespace, auto_class: Any, collate: Callable[[Any, Rows], dict[str, Any]]
) -> None:
    """`collate(tokenizer, rows)` makes the model's arguments. A second run resumes the first."""
    megazero.init_distributed()
    tokenizer = AutoTokenizer.from_pretrained(args.model, model_max_length=args.max_length)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Or threads read the whole model ahead.
    with megazero.zero.Init():
        model: PreTrainedModel = auto_class.from_pretrained(args.model, dtype=torch.float32)
        if tokenizer.pad_token is None:
            tokenizer.add_special_tokens({"pad_token": "<pad>"})
        if len(tokenizer) > model.config.vocab_size:
            model.resize_token_embeddings(len(tokenizer))
    model.gradient_checkpointing_enable()

    engine, _, loader, _ = megazero.initialize(
        model=model,
        training_data=[json.loads(line) for line in args.data.read_text().splitlines() if line],
        collate_fn=lambda rows: collate(tokenizer, rows),
        config=args.deepspeed_config
        or {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": torch.cuda.is_available()},
            "optimizer": {"type": "AdamW", "params": {"lr": args.lr, "weight_decay": 0.01}},
            "zero_optimization": {"stage": 3},
        },
    )
    _, resumed = engine.load_checkpoint(args.output / "checkpoints")
    engine.train()
    for epoch in range(resumed["epochs"] if resumed else 0, args.epochs):
        loader.sampler.set_epoch(epoch)
        total = torch.zeros((), device=engine.device)
        for batch in loader:
            on_device = {name: tensor.to(engine.device) for name, tensor in batch.items()}
            loss = engine(**on_device, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach() / (len(loader) * engine.topology.data.size)
        engine.topology.data.all_reduce(total)
        if engine.global_rank == 0:
            print(f"epoch {epoch + 1}: loss {total:.4f}", flush=True)
        engine.save_checkpoint(args.output / "checkpoints", client_state={"epochs": epoch + 1})

    weights = engine.full_state_dict(root=0)
    if engine.global_rank == 0:
        model.save_pretrained(args.output / "model", state_dict=weights)
        tokenizer.save_pretrained(args.output / "model")
