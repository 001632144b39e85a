"""What context parallelism adds to one block and micro-batch, on a rank."""

import math
from typing import NamedTuple

from megazero.config.layout import head_groups
from megazero.planning.shares import Shares


class ContextCosts(NamedTuple):
    """In bytes."""

    groups: int = 0  # Of heads. All but one group's messages travel beside compute.
    forward: float = 0  # Sent.
    backward: float = 0
    saved: int = 0  # Beyond what attention saves on one rank.
    working: int = 0  # At the fullest moment of attention's backward.


def context_costs(shares: Shares, window: int | None) -> ContextCosts:
    layout, layers, element = shares.layout, shares.layers, shares.element
    if (size := layout.context) == 1:
        return ContextCosts()
    kv_width, others = layers.qkv[0] - layers.out[1], (size - 1) / size
    kv_heads = kv_width // 2 // shares.config.model.head_size
    queries, keys = (shares.tokens * element * width for width in (layers.out[1], kv_width))
    # Either way, the kernel keeps its result, and the next linear a copy in another order.
    if layout.context_kind == "a2a":
        copies = size // math.gcd(size, kv_heads)
        groups, inputs = head_groups(kv_heads * copies // size), queries + copies * keys
        sent = others * (inputs + queries)
        working = queries + 2 * inputs + inputs // groups
        return ContextCosts(groups, sent, sent, queries + (copies - 1) * keys, working)
    groups, widened, fetched = head_groups(kv_heads), 4 // element, size * keys
    if window and window < shares.own_length * size:  # Each of two chunks reaches back.
        fetched = min(fetched, keys + keys * 2 * (window - 1) // shares.own_length)
    # The fp32 gradient and its message; with more groups, also the last message and the next keys.
    held = 2 * widened + (widened + 1) * (groups > 1)
    working = 2 * queries + widened * keys + held * fetched // groups
    return ContextCosts(groups, fetched - keys, (1 + widened) * (fetched - keys), queries, working)
