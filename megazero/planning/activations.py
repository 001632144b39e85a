"""The bytes that one micro-batch's tensors take in a layer: what the kernels save and allocate."""

import math
from dataclasses import dataclass, replace

from megazero.kernels.attention import FEWEST_ROWS, LONGEST_WHOLE_MASK, MASK_ROWS, MOST_BLOCKS
from megazero.kernels.cross_entropy import CPU_BLOCK, DEVICE_BLOCK
from megazero.models.assembly import EMBEDDING
from megazero.planning.context_costs import context_costs
from megazero.planning.expert_costs import expert_costs
from megazero.planning.shares import Block, Shares
from megazero.tensor_parallel.loss import chunk_tokens


@dataclass(frozen=True)
class Activations:
    saved: int  # By a block, from its forward to its backward. Includes its input.
    deferred: int  # By a block, from a split backward to its weight gradients.
    working: int  # Beyond `saved`, while a block runs.
    output: int  # While the output layer runs.
    context: int  # By a stage, for as long as the micro-batch is in it.
    embedding: int = 0  # By a user's embedding, from its forward to its backward.


def activations(shares: Shares, kind: Block) -> Activations:
    model, number = shares.config.model, kind.number
    sizes, block = _built_in(shares, model.window_of(number)), shares.extra(number)
    sizes = _in_fp8(shares, kind, sizes) if shares.fp8_bytes(number) else sizes
    embedding, head = shares.extra(EMBEDDING), shares.extra(model.num_layers)
    return replace(
        sizes,
        saved=sizes.saved + block.saved,
        deferred=sizes.deferred + block.deferred,
        working=max(0, sizes.working + block.peak - block.saved)
        + expert_costs(shares, number).product,
        embedding=embedding.saved,
        output=sizes.output + head.peak,
    )


def _in_fp8(shares: Shares, block: Block, sizes: Activations) -> Activations:
    """A linear keeps its input in FP8, unless it must gather that again in the run's precision."""
    fp8, layout, tokens = shares.config.precision.fp8, shares.layout, shares.tokens
    element, cast = shares.element, shares.fp8_bytes(block.number)
    outputs, inputs = max((linear.matrix for linear in block.linears), key=math.prod)
    # The widest gradient's casts, and a weight gradient on its way into the sum.
    working = 2 * cast * tokens * outputs + 4 * outputs * inputs
    sizes = replace(sizes, working=sizes.working + int(working))
    if not (fp8 and fp8.wgrad) or shares.config.runtime.compile:
        return sizes
    spared = tokens * (element - cast)
    own = shares.sends_fp8 / layout.tensor if layout.sequence_parallel else 1
    widths = [x.matrix[1] * (own if x.column_parallel else 1) for x in block.linears]
    outgoing = sum(x.matrix[0] for x in block.linears)
    attended = shares.layers.out[1] * tokens * element  # Attention keeps that anyway.
    return replace(
        sizes,
        saved=sizes.saved - int(spared * sum(widths)) + attended,
        deferred=sizes.deferred - int(spared * (sum(widths) + outgoing)),
    )


def _built_in(shares: Shares, window: int | None) -> Activations:
    model, layers, element = shares.config.model, shares.layers, shares.element
    tokens, own, whole = shares.tokens, shares.activation, shares.whole_activation
    qkv, attended, up, down = (
        tokens * element * width
        for width in (layers.qkv[0], layers.out[1], layers.up[0], layers.down[1])
    )
    queries_and_keys = (qkv + attended) // 2
    rotary = model.positions == "rope"
    gathered = whole if own < whole else 0
    upcast = 4 // element if shares.cpu and element < 4 else 0  # The CPU's fp32 copies.

    # Each norm's input and output, and the input of each matmul and of each kernel between.
    mlp = up + down * (2 if model.gated_mlp and not shares.fused else 1)
    saved = 4 * own + attended + mlp + upcast * 3 * own // 2
    saved += model.post_norms * (2 * own + upcast * 2 * own)
    if model.hidden_dropout and not shares.fused:
        saved += 2 * own // element  # The masks.
    copied = bool(model.attention_dropout) and not shares.fused
    attention, scores = _attention(shares, qkv, attended, window)
    saved += queries_and_keys * model.qk_norm
    if shares.selective:
        saved, scores = saved + qkv, scores + attention - (0 if copied else qkv)
    else:
        saved += attention
    context = context_costs(shares, window)
    saved += 0 if shares.selective else context.saved
    scores += context.working

    chunk = min(tokens, chunk_tokens("cpu" if shares.cpu else "cuda"))
    logits = chunk * layers.table[0]
    # A chunk's gradient and, if they are gathered, its input and the next one's.
    chunks = whole * chunk // tokens * (3 if gathered else 1)
    widened = 0 if shares.fused else 4 * min(logits, CPU_BLOCK if shares.cpu else DEVICE_BLOCK)
    widest = max(gathered + max(down, gathered), up)
    return Activations(
        saved=saved,
        # Each matmul's input and output gradient. A column-parallel input is gathered later.
        deferred=2 * (own + whole) + qkv + attended + up + down,
        working=2 * own + max(widest + upcast * (down + whole), scores - mlp),
        output=own * (2 + upcast) + chunks + logits * element * (2 if model.logit_softcap else 1)
        + max(widened, upcast * logits * element),
        context=4 * tokens * model.rotary_size * rotary * (2 if model.window_rotary_base else 1),
    )  # fmt: skip


def _attention(shares: Shares, qkv: int, attended: int, window: int | None) -> tuple[int, int]:
    """What attention saves, with its inputs, and the most that it allocates for masks or scores.

    Only PyTorch's kernel writes those out. With dropout it saves copies in place of its inputs.
    """
    model, data, element = shares.config.model, shares.config.data, shares.element
    length, queries = data.seq_length, attended // element // model.head_size
    if shares.fused:
        return qkv + 4 * queries * (2 if model.attention_dropout else 1), 0
    # Long sequences that need a mask or the scores go in blocks of queries, which backward
    # computes again.
    window = window if window and window < length else None
    masked, keys = bool(data.reset_attention_mask or window), (qkv - attended) // 2
    in_blocks = length > LONGEST_WHOLE_MASK and (masked or bool(model.attention_softcap))
    rows = min(length, max(FEWEST_ROWS, -(-length // MOST_BLOCKS)))
    block_rows = min(rows, MASK_ROWS) if in_blocks else rows
    reach = min(length, (window or length) + block_rows)  # The most keys that a block sees.
    seen = min(reach, (length + rows) // 2)  # And the average block.
    if not (model.attention_dropout or model.attention_softcap):
        group = 1 if shares.cpu else attended // keys
        mask = shares.tokens * group * element * masked  # For each key.
        if in_blocks:
            return qkv, mask * (block_rows if window else MASK_ROWS) * reach // length
        return qkv + 4 * queries + attended * bool(window) + mask * (seen if window else length), 0
    copies = (attended + keys) * 4 // element + keys
    # Its softmax; its mask and what dropout leaves, or a 16-bit copy; and its tanh.
    score = 4 + (1 + element if model.attention_dropout else element % 4)
    score += 4 * bool(model.attention_softcap)
    block = queries * block_rows * reach // length
    if in_blocks:
        return copies, qkv + (score + 3 * 4) * block
    return copies + queries * seen * score, qkv + 3 * 4 * block
