"""The bytes that one micro-batch's tensors take in a layer: what the kernels save and allocate."""

from dataclasses import dataclass

from megazero.kernels.attention import FEWEST_ROWS, MOST_BLOCKS
from megazero.kernels.cross_entropy import CPU_BLOCK, DEVICE_BLOCK
from megazero.planning.shares import Shares
from megazero.tensor_parallel.loss import chunk_tokens


@dataclass(frozen=True)
class Activations:
    saved: int  # By a block, from its forward to its backward. Includes its input.
    deferred: int  # By a block, from a split backward to its weight gradients.
    working: int  # Beyond `saved`, while a block runs.
    output: int  # While the output layer runs.
    context: int  # By a stage, for as long as the micro-batch is in it.


def activations(shares: Shares) -> Activations:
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

    # Each norm's input and output, and the input of each product and of each kernel between.
    mlp = up + down * (2 if model.activation == "swiglu" and not shares.fused else 1)
    saved = 4 * own + attended + mlp + upcast * 3 * own // 2
    saved += queries_and_keys * model.qk_norm
    if model.hidden_dropout and not shares.fused:
        saved += 2 * own // element  # The masks.
    attention, scores = _attention(shares, qkv, attended)
    inputs = qkv + queries_and_keys * rotary
    if shares.layout.recompute.granularity == "selective":
        saved, scores = saved + inputs, scores + attention
    else:
        saved += attention + (inputs if not scores else 0)

    logits = min(tokens, chunk_tokens("cpu" if shares.cpu else "cuda")) * layers.table[0]
    widened = 0 if shares.fused else 4 * min(logits, CPU_BLOCK if shares.cpu else DEVICE_BLOCK)
    return Activations(
        saved=saved,
        # Each product's input and output gradient.
        deferred=4 * whole + qkv + attended + up + down,
        working=2 * own + max(max(gathered + down, up) + upcast * (down + whole), scores - mlp),
        output=own * (1 + upcast) + gathered + whole + logits * element
        + max(widened, upcast * logits * element),
        context=4 * tokens * model.rotary_size * rotary,
    )  # fmt: skip


def _attention(shares: Shares, qkv: int, attended: int) -> tuple[int, int]:
    """What attention saves, and the most that it allocates for scores if it writes them out.

    It does so only in PyTorch's kernel with dropout, which saves copies in place of its inputs.
    """
    model, data, element = shares.config.model, shares.config.data, shares.element
    length, queries = data.seq_length, attended // element // model.head_size
    if shares.fused:
        return 4 * queries * (2 if model.attention_dropout else 1), 0
    if not model.attention_dropout:
        return 4 * queries + shares.tokens * length * element * data.reset_attention_mask, 0
    rows = min(length, max(FEWEST_ROWS, -(-length // MOST_BLOCKS)))
    keys = (qkv - attended) // 2
    copies = (attended + keys) * 4 // element + keys
    # For each score: its softmax, its mask and what dropout leaves.
    kept = queries * (length + rows) // 2 * (4 + 1 + element)
    return copies + kept, qkv + 3 * 4 * queries * rows
