"""What the scripts share. Like them, it knows only DeepSpeed and the Hugging Face libraries."""

import json
import os
import random
from pathlib import Path

WORDS = ["<s>", "<pad>", "</s>", *"abcdefgh"]


def sentences(count, seed, shortest=3):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[3:], k=draw.randint(shortest, 7))) for _ in range(count)]


def tokenised(tokenizer, count, seed, shortest=3):
    rows = tokenizer(sentences(count, seed, shortest), padding="max_length", max_length=8)
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": [i if i != 1 else -100 for i in ids]}
        for ids, mask in zip(rows["input_ids"], rows["attention_mask"], strict=True)
    ]


def report(folder, **results):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
