"""Fine-tune transformers' BART under ZeRO-3, on lines of {"source": ..., "target": ...}.

torchrun --nproc-per-node 2 examples/finetune_bart.py --data pairs.jsonl --output tuned

With LayerDrop in its configuration, each rank skips layers of its own choosing.
"""

from typing import Any

from finetune_common import Rows, finetune, parse_arguments
from transformers import AutoModelForSeq2SeqLM


def collate(tokenizer: Any, rows: Rows) -> dict[str, Any]:
    sources, targets = (
        tokenizer([row[side] for row in rows], padding=True, truncation=True, return_tensors="pt")
        for side in ("source", "target")
    )
    return {
        "input_ids": sources["input_ids"],
        "attention_mask": sources["attention_mask"],
        "labels": targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100),
    }


if __name__ == "__main__":
    finetune(parse_arguments(__doc__, "facebook/bart-base"), AutoModelForSeq2SeqLM, collate)
