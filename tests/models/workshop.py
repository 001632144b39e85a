"""A user's model with a little of everything, and the same model in plain PyTorch.

It uses only public names. Its weights are set by name, so the two need not start alike.
"""

import torch
import torch.nn.functional as F
from torch import nn

import megazero
import megazero.nn as mz

HEADS, SIZE, HIDDEN = 6, 4, 24
FLAGS = (
    f"--model {__name__}:spec --dataset {__name__}:dataset --num-layers 3 --hidden-size {HIDDEN} "
    f"--num-attention-heads {HEADS} --vocab-size 101 --max-position-embeddings 12 "
    "--position-embedding-type none --normalization RMSNorm --init-method-std 0.2 "
    "--hidden-dropout 0 --attention-dropout 0"
)


class Embedding(mz.Embedding):
    def __init__(self, build):
        super().__init__(build)
        self.kinds = nn.Embedding(3, build.config.hidden_size)

    def forward(self, x, context):
        return super().forward(x, context) + self.kinds(context.token_values("kind"))


class Block(nn.Module):
    def __init__(self, build, layer):
        super().__init__()
        config, self.build = build.config, build
        hidden, heads, self.size = config.hidden_size, config.num_heads, config.head_size
        width = heads * self.size
        self.norm = mz.Norm(build)
        segments = [mz.Segment(part, width, self.size) for part in "qkv"]
        self.qkv = mz.ColumnParallelLinear(build, hidden, segments, bias=True)
        self.core = mz.DotProductAttention(build, layer, window=5)
        self.out = mz.RowParallelLinear(build, width, hidden, bias=True)
        self.head_gain = build.parameter([heads], split_dim=0, std=1.0)
        self.shared_gate = nn.Linear(hidden, 1)  # Read inside the tensor-parallel region.
        self.scale = nn.Parameter(torch.rand(()) + 0.5)  # Outside it.
        self.router = build.parameter([hidden], std=0.3, dtype=torch.float32)
        self.frozen = nn.Parameter(torch.randn(hidden), requires_grad=False)
        self.dropout = mz.Dropout(build, config.options["dropout"])
        self.energy, self.decay = mz.AuxLoss("energy", 0.3), mz.AuxLoss("decay", 0.1)
        self.routed = mz.Metric("routed")
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x, context):
        normed, build = self.norm(x), self.build
        heads = self.qkv(normed).view(*context.batch["tokens"].shape, -1, self.size)
        query, key, value = heads.chunk(3, dim=2)
        attended = self.core(query, key, value * self.head_gain[:, None], context)
        gate = self.shared_gate(mz.copy_to_tensor_parallel_region(build, normed))
        attended = attended * gate.sigmoid()
        energy = attended.float().square().sum(1)
        self.energy(mz.reduce_from_tensor_parallel_region(build, energy), context)
        self.decay(self.scale.float().square(), context)
        chance = (x.float() @ self.router + self.offset).sigmoid()
        self.routed(chance, context)
        if context.training and not context.recomputing:
            self.seen += (chance.detach() * context.token_values("loss_mask")).sum()
        branch = self.dropout(self.out(attended), context) * chance[:, None].to(x.dtype)
        return x + self.scale * branch + 0.1 * self.frozen

    def after_step(self, step):
        self.offset -= 0.01 * step.updated * self.build.sum_over_batch(self.seen)
        self.seen.zero_()


class Head(mz.LMHead):
    def __init__(self, build):
        super().__init__(build)
        self.z_loss = mz.AuxLoss("z", 0.05)

    def forward(self, x, context):
        logits, labels = self.logits(x), context.token_values("labels")
        self.z_loss(logits.logsumexp(1).square(), context)
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)


def check_layout(model, layout):
    if layout.tensor == 6:
        yield "the workshop model takes no 6 tensor-parallel ranks"


spec = megazero.ModelSpec(
    model_type="workshop",
    embedding=Embedding,
    block=Block,
    head=Head,
    options={"dropout": 0.0},
    check_layout=check_layout,
)


def dataset(about):
    """Of many lengths, with labels that do not all count."""
    draw, items = torch.Generator().manual_seed(len(about.split)), []
    for number in range(29 if about.split == "train" else 7):
        length = about.seq_length - number % 5
        tokens, labels = torch.randint(about.vocab_size, (2, length), generator=draw)
        labels[: number % 4] = -100
        items.append({"tokens": tokens, "labels": labels, "kind": tokens % 3})
    return None if about.split == "test" else items


def plain_step(weights, offsets, items):
    """The loss to differentiate and the means to report. It updates `offsets`."""
    sums = dict.fromkeys(("loss", "energy", "decay", "routed", "z"), 0)
    seen = [0.0] * len(offsets)
    for item in items:
        counted, count = (item["labels"] != -100).float(), len(item["tokens"])
        table = weights["embedding.weight"]
        x = table[item["tokens"]] + weights["embedding.kinds.weight"][item["kind"]]
        distance = torch.arange(count)[:, None] - torch.arange(count)
        for layer, offset in enumerate(offsets):
            prefix = f"layers.{layer}."
            own = {name.removeprefix(prefix): value for name, value in weights.items()}
            normed = F.rms_norm(x, [HIDDEN], own["norm.weight"], 1e-5)
            qkv = F.linear(normed, own["qkv.weight"], own["qkv.bias"])
            query, key, value = qkv.view(count, 3, HEADS, SIZE).permute(1, 2, 0, 3)
            scores = (query @ key.mT / SIZE**0.5).masked_fill(distance.remainder(99) > 4, -1e30)
            attended = scores.softmax(-1) @ (value * own["head_gain"][:, None, None])
            gate = F.linear(normed, own["shared_gate.weight"], own["shared_gate.bias"])
            attended = attended.transpose(0, 1).flatten(1) * gate.sigmoid()
            chance = (x @ own["router"] + offset).sigmoid()
            sums["energy"] += attended.square().sum(1) @ counted
            sums["decay"] += own["scale"].square() * counted.sum()
            sums["routed"] += chance.detach() @ counted
            seen[layer] += (chance @ counted).item()
            branch = F.linear(attended, own["out.weight"], own["out.bias"]) * chance[:, None]
            x = x + own["scale"] * branch + 0.1 * own["frozen"]
        logits = F.rms_norm(x, [HIDDEN], weights["final_norm.weight"], 1e-5) @ table.T
        sums["z"] += logits.logsumexp(1).square() @ counted
        sums["loss"] += F.cross_entropy(
            logits, item["labels"], reduction="sum", label_smoothing=0.1
        )
    offsets[:] = [offset - 0.01 * total for offset, total in zip(offsets, seen, strict=True)]
    tokens = sum((item["labels"] != -100).sum() for item in items)
    means = {name: total / tokens for name, total in sums.items()}
    total = means["loss"] + 0.3 * means["energy"] + 0.1 * means["decay"] + 0.05 * means["z"]
    return total, {name: mean.item() for name, mean in means.items()}
