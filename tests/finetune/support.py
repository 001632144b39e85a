"""Tiny chat models, chats of mixed lengths, and transformers' loss on them, one at a time."""

import json
import os
import random
import string

import tokenizers
import torch

from megazero.diagnostics.verify import observed_step
from megazero.training.job import prepare_job
from megazero.training.resuming import start_run
from megazero.training.trainer import join_job
from tests.training.harness import weights
from tests.training.oracle import tiny_model

# The tags are for transformers alone, whose masks are the oracle. Our runs get it without them.
TAGGED = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role[0] }}:"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
TEMPLATE = TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
# With the oracle's optimizer. Each step is a whole epoch, so the oracle need not know the packing.
RUN = (
    "--seq-length 96 --global-batch-size 100 --epochs 2 --split 100,0,0 --lr 0.01 --adam-eps 1e-3 "
    "--lr-decay-style constant --weight-decay 0.1 --make-vocab-size-divisible-by 8"
)
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def make_chats(count, seed=0):
    draw = random.Random(seed)

    def turn(role):
        text = "".join(draw.choices(string.ascii_lowercase, k=draw.randint(1, 14)))
        return {"role": role, "content": text}

    return [
        [turn("system")] * draw.randint(0, 1)
        + [turn(role) for role in ("user", "assistant") * draw.randint(1, 2)]
        for _ in range(count)
    ]


CHATS = make_chats(14)


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def make_tokenizer(template=TEMPLATE):
    """A token for each character. It adds a BOS, as Llama's does, and pads with its end token."""
    import transformers

    specials = ["<unk>", "<bos>", "<eos>", "<turn>", "<end>"]
    vocabulary = [*specials, "\n", *map(chr, range(32, 127))]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(vocabulary)}, [], unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(specials)
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 1)]
    )
    ends = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **ends
    )


def chat_model(style):
    return tiny_model(style, tied=style != "llama", layers=4, kv_heads=2, positions=128)


def save_model(style, folder):
    chat_model(style).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def answer_loss(model, chats):
    """The mean over all answers' tokens."""
    tokenizer, total, count = make_tokenizer(TAGGED), 0, 0
    for chat in chats:
        encoded = tokenizer.apply_chat_template(
            chat, return_dict=True, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
        total = total + model(ids, labels=ids.masked_fill(~mask, -100)).loss * mask.sum()
        count += mask.sum()
    return total / count


def train_each(*runs):
    """For each command line: its steps, and the weights that it started from."""
    results = []
    for flags in runs:
        job = prepare_job(f"{RUN} {flags}".split(), int(os.environ["WORLD_SIZE"]))
        run = start_run(job, join_job(job.config))
        first = weights(run.trainer)
        with run.loaders.training(run.trainer.progress) as batches:
            results.append(([observed_step(run.trainer, step) for step in batches], first))
    return results


def lora_modules(model):
    """Ours by PEFT's: the modules that each of our linears fuses, in order."""
    gpt2 = model.config.model_type == "gpt2"
    fused = {
        "attention.qkv": ["attn.c_attn"] if gpt2 else [f"self_attn.{x}_proj" for x in "qkv"],
        "attention.out": ["attn.c_proj" if gpt2 else "self_attn.o_proj"],
        "mlp.up": ["mlp.c_fc"] if gpt2 else ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.down": ["mlp.c_proj" if gpt2 else "mlp.down_proj"],
    }
    blocks = model.transformer.h if gpt2 else model.model.layers
    found = {
        f"layers.{number}.{ours}.lora": [
            module for module in map(block.get_submodule, theirs) if hasattr(module, "lora_A")
        ]
        for number, block in enumerate(blocks)
        for ours, theirs in fused.items()
    }
    return {name: modules for name, modules in found.items() if modules}


def peft_gradients(model, _):
    return {
        f"{name}.{which}": torch.cat(
            [getattr(module, f"lora_{which}").default.weight.grad for module in modules]
        )
        for name, modules in lora_modules(model).items()
        for which in "AB"
    }


def with_adapters(model, first, **config):
    """`model`, changed in place by PEFT, with the As that our run started from."""
    import peft

    transposed = model.config.model_type == "gpt2"
    peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=transposed, **config))
    for name, modules in lora_modules(model).items():
        for module, a in zip(modules, first[f"{name}.A"].chunk(len(modules)), strict=True):
            module.lora_A.default.weight.data.copy_(a)
    return model
