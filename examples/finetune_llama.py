"""Fine-tune a Llama model of transformers under ZeRO-3, on lines of {"text": ...}.

torchrun --nproc-per-node 2 examples/finetune_llama.py --data texts.jsonl --output tuned
"""

from typing import Any

from finetune_common import Rows, finetune, parse_arguments
from transformers import AutoModelForCausalLM


def collate(tokenizer: Any, rows: Rows) -> dict[str, Any]:
    texts = [row["text"] + tokenizer.eos_token for row in rows]
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


if __name__ == "__main__":
    args = parse_arguments(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    finetune(args, AutoModelForCausalLM, collate)
