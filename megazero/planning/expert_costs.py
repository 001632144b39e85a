"""What a block's experts cost a rank in one micro-batch, beyond what a trace shows.

Every figure is for an even load. A rank whose experts get more tokens needs more of everything.
"""

from typing import NamedTuple

from megazero.config.layout import dispatch_waves
from megazero.config.size_limits import expert_parameters
from megazero.planning.shares import Shares


class ExpertCosts(NamedTuple):
    elements: int = 0  # Of the rank's experts. Each pass reads them all, however few its tokens.
    flops: float = 0  # Of the forward.
    sent: float = 0  # Bytes, in each of the four all-to-alls of a forward and a backward.
    waves: int = 0  # That each of those is divided into.
    product: int = 0  # Bytes of the 16-bit weight gradient that the fused kernel makes.
    exchanges: int = 0  # Tensor-parallel gathers and scatters of an activation, in each pass.


def expert_costs(shares: Shares, number: int) -> ExpertCosts:
    model, layout = shares.config.model, shares.layout
    if not (model.num_experts and model.has_experts(number)):
        return ExpertCosts()
    slices, own = layout.tensor if layout.split_experts else 1, model.num_experts // layout.expert
    activation = shares.whole_activation if layout.split_experts else shares.activation
    rows = activation // (model.hidden_size * shares.element) * model.router_topk
    each = expert_parameters(model) // slices
    waves = dispatch_waves(own) if layout.expert > 1 else [slice(0, own)]
    up = each - model.hidden_size * model.expert_ffn_size // slices
    fused = not shares.cpu and shares.config.precision.dtype == "bfloat16"
    return ExpertCosts(
        elements=own * each,
        flops=2 * rows * each,
        sent=activation * model.router_topk * (1 - 1 / layout.expert),
        waves=len(waves),
        product=waves[0].stop * up * shares.element * fused,
        exchanges=2 * (slices > 1),
    )
