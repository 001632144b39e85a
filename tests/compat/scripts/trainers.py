"""A user's script for transformers' Trainer and TRL's: KIND MODEL, and TrainingArguments."""

import sys

import datasets
import peft
import torch
import transformers
import trl
from tiny import report, sentences, tokenised

words = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
kind, source, *flags = words
arguments = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig}.get(kind, transformers.TrainingArguments)
(args,) = transformers.HfArgumentParser(arguments).parse_args_into_dataclasses(flags)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
auto = transformers.AutoModelForSeq2SeqLM if kind == "bart" else transformers.AutoModelForCausalLM
model = auto.from_pretrained(source)

if kind == "lora":
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])
    )

paths = []
if kind == "bart":
    # BART ignores the count of tokens, so Trainer would multiply its held-out loss by the ranks.
    model.accepts_loss_kwargs = False

    def draw_by_batch(module, _, inputs):  # So that one process drops the same layers.
        torch.manual_seed(int(inputs["input_ids"].sum()))
        paths.append([])

    model.register_forward_pre_hook(draw_by_batch, with_kwargs=True)
    for number, layer in enumerate([*model.model.encoder.layers, *model.model.decoder.layers]):
        layer.register_forward_hook(lambda *_, number=number: paths[-1].append(number))


def table(count, seed, shortest=3):
    columns = ("prompt", "chosen", "rejected") if kind == "dpo" else ("prompt", "completion")
    texts = {name: sentences(count, f"{seed}{name}", shortest) for name in columns}
    rows = datasets.Dataset.from_dict({k: [f" {x}" for x in v] for k, v in texts.items()})
    if getattr(args, "precompute_ref_log_probs", False):  # Its cache lies beside the files.
        with args.main_process_first():
            if args.process_index == 0:
                rows.save_to_disk(f"{args.output_dir}/rows{seed}")
        rows = datasets.load_from_disk(f"{args.output_dir}/rows{seed}")
    return rows


# Held-out rows have one length, as Trainer's mean over batches depends on how they are grouped.
if kind in ("sft", "dpo"):
    data = {"train_dataset": table(32, 0), "eval_dataset": table(8, 1, 7)}
    if kind == "dpo" and not args.precompute_ref_log_probs:
        data["ref_model"] = auto.from_pretrained(source)
    make = trl.DPOTrainer if kind == "dpo" else trl.SFTTrainer
    trainer = make(model, args=args, processing_class=tokenizer, **data)
else:
    training, held_out = tokenised(tokenizer, 32, 0), tokenised(tokenizer, 8, 1, 7)
    trainer = transformers.Trainer(model, args, train_dataset=training, eval_dataset=held_out)

if args.do_train:
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
trainer.evaluate()
report(
    args.output_dir,
    engine=type(trainer.model_wrapped).__module__,
    paths=paths,
    **{
        key: {line["step"]: line[key] for line in trainer.state.log_history if key in line}
        for key in ("loss", "grad_norm", "eval_loss")
    },
)
