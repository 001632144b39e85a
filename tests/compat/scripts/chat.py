"""A user's script in DeepSpeed-Chat's manner: it resizes, keeps a moving average, and gathers."""

import argparse
import json
import os
from pathlib import Path

import deepspeed
import torch
import transformers
from deepspeed import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from tiny import report, tokenised
from transformers.integrations.deepspeed import HfDeepSpeedConfig

parser = argparse.ArgumentParser()
parser.add_argument("source")
parser.add_argument("output", type=Path)
parser.add_argument("--local_rank", type=int, default=-1)
args = deepspeed.add_config_arguments(parser).parse_args()

get_accelerator().set_device(args.local_rank)
device = torch.device(get_accelerator().device_name(), args.local_rank)
deepspeed.init_distributed()
rank, ranks = torch.distributed.get_rank(), deepspeed.comm.get_world_size()
assert args.local_rank == int(os.environ["LOCAL_RANK"])
config = json.loads(Path(args.deepspeed_config).read_text())
live = HfDeepSpeedConfig(config)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.source)


def build():
    model = transformers.AutoModelForCausalLM.from_pretrained(args.source)
    torch.manual_seed(0)
    model.resize_token_embeddings(16)
    return model.to(device)


def absent(params):
    return [
        p for p in params if hasattr(p, "ds_id") and p.ds_status == ZeroParamStatus.NOT_AVAILABLE
    ]


model = build()
adam = DeepSpeedCPUAdam if "offload_optimizer" in config["zero_optimization"] else FusedAdam
optimizer = adam(model.parameters(), lr=1e-2, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)
scheduler = transformers.get_scheduler("linear", optimizer, 0, 8)
engine, *_ = deepspeed.initialize(
    model=model, optimizer=optimizer, config=config, lr_scheduler=scheduler, dist_init_required=True
)
average, *_ = deepspeed.initialize(model=build(), config=config)

engine.train()
losses, rows = {}, tokenised(tokenizer, 16, 0)
for step in range(4):
    batch = transformers.default_data_collator(rows[2 * (step * ranks + rank) :][:2])
    loss = engine(**{name: x.to(device) for name, x in batch.items()}, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    deepspeed.comm.all_reduce(total := loss.detach(), op=deepspeed.comm.ReduceOp.SUM)
    losses[step] = total.item() / ranks
    for new, old in zip(engine.parameters(), average.parameters(), strict=True):
        with deepspeed.zero.GatheredParameters(absent([new, old])):
            old.data.copy_(torch.lerp(new.data, old.data, 0.5))

weights = {}
for name, param in engine.module.named_parameters():
    with deepspeed.zero.GatheredParameters(absent([param])):
        weights[name] = param.data.cpu()
if rank == 0:
    args.output.mkdir(exist_ok=True)
    torch.save(weights, args.output / "pytorch_model.bin")
average.save_16bit_model(args.output, "average.bin")
report(args.output, engine=type(engine).__module__, loss=losses)
