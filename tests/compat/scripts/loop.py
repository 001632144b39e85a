"""A user's accelerate loop, which resumes if it can, and generates as TRL does."""

import argparse
from pathlib import Path

import accelerate
import torch
import transformers
from tiny import report, tokenised
from trl.models import unwrap_model_for_generation

parser = argparse.ArgumentParser()
for name in ("source", "output", "--deepspeed", "--local_rank", "--resume"):
    parser.add_argument(name)
parser.add_argument("--accumulation", type=int)
args = parser.parse_args()

plugin = args.deepspeed and accelerate.DeepSpeedPlugin(args.deepspeed, zero3_init_flag=True)
accelerator = accelerate.Accelerator(
    deepspeed_plugin=plugin, gradient_accumulation_steps=args.accumulation
)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.source)
model = transformers.AutoModelForCausalLM.from_pretrained(args.source).train()
rows = tokenised(tokenizer, 16, 0)
loader = torch.utils.data.DataLoader(rows, 2, collate_fn=transformers.default_data_collator)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)
# accelerate steps a scheduler once for each rank.
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda count: 0.8 ** (count / accelerator.num_processes)
)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
if args.resume:
    accelerator.load_state(args.resume)

losses = {}
for epoch in range(bool(args.resume), 2):
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses[epoch] = losses.get(epoch, 0) + accelerator.gather(loss.detach()[None]).sum().item()
    accelerator.save_state(Path(args.output, f"epoch{epoch}"))

with unwrap_model_for_generation(model, accelerator) as whole:
    text = whole.generate(torch.tensor([[3, 4]]), max_new_tokens=5, min_new_tokens=5).tolist()
accelerator.save_model(model, Path(args.output, "state"))
accelerator.unwrap_model(model).save_pretrained(
    args.output,
    is_main_process=accelerator.is_main_process,
    state_dict=accelerator.get_state_dict(model),
)
report(args.output, engine=type(model).__module__, loss=losses, text=text)
accelerator.end_training()
