"""The losses that balance the experts' load, and the counts that they and the bias need.

With E experts, p a token's scores as probabilities and f the experts' shares of some tokens'
choices, a balancing loss is the mean over tokens of E * sum(f * p) (Fedus et al., 2021). Taking f
from a micro-batch would make it depend on the layout. So f is of the token's own sample, or of the
whole previous step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megazero.models.context import BuildContext, ForwardContext
from megazero.models.reporting import UnmaskedLoss
from megazero.models.router import TINY, Routing, TopK

BY_LAYER = "moe/"  # Starts the names of single layers' metrics, which the console leaves out.
IMBALANCE = "load_imbalance"  # The busiest expert's tokens over the average expert's.
_GLOBAL, _Z = "global_load_balancing_loss", "z_loss"
_OF_SAMPLES = ("load_balancing_loss", "seq_load_balancing_loss")
METRICS = (IMBALANCE, _GLOBAL, _Z, *_OF_SAMPLES)


class Balancing(nn.Module):
    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__()
        config, self.layer = build.config, layer
        assert config.num_experts is not None
        self._experts, self._sample_group = config.num_experts, build.expert_parallel.sample_group
        # As in Megatron, the layers' losses are added up, and their mean is reported.
        self.layers = layers = len(config.expert_layers)
        of_samples = config.aux_loss_coefficient, config.seq_aux_loss_coefficient
        coefficients = dict(zip(_OF_SAMPLES, of_samples, strict=True))
        coefficients |= {_GLOBAL: config.global_aux_loss_coefficient, _Z: config.z_loss_coefficient}
        used = {name: value for name, value in coefficients.items() if value}
        self.losses = nn.ModuleDict({n: UnmaskedLoss(n, x * layers) for n, x in used.items()})
        self.logged = nn.ModuleDict(
            {n: UnmaskedLoss(_of_layer(n, layer), 0.0) for n in used if build.losses_by_layer}
        )
        # The losses count a plain top-k, which the bias and the groups have not bent.
        bent = (config.expert_bias or config.router_groups) and used.keys() - {_Z}
        self.top_k = TopK(config, by_groups=False) if bent else None
        # This step's tokens so far: those routed to each expert, and those of the plain top-k.
        self.counts = nn.Buffer(torch.zeros(2, self._experts, dtype=torch.int64), persistent=False)
        self.previous_load = nn.Buffer(torch.full((self._experts,), 1 / self._experts))

    def forward(self, routing: Routing, context: ForwardContext) -> None:
        values: dict[str, Tensor] = {}
        probabilities = _probabilities(routing) if self.losses.keys() - {_Z} else None
        shares = context.once(self, lambda: self._count(routing.choices, probabilities, context))
        if probabilities is not None and shares is not None:
            own_samples = _samples(context).T @ (shares * self._experts)
            values |= dict.fromkeys(_OF_SAMPLES, (probabilities * own_samples).sum(1))
        if probabilities is not None and _GLOBAL in self.losses:
            values[_GLOBAL] = probabilities @ (self.previous_load * self._experts)
        if _Z in self.losses:
            values[_Z] = routing.logits.logsumexp(1).square()
        for name, loss in self.losses.items():
            loss(values[name] / self.layers, context)
        for name, metric in self.logged.items():
            metric(values[name], context)

    def end_step(self, updated: bool) -> None:
        """After `sum_loads`. A skipped step may have routed by NaNs, and leaves no trace."""
        if updated:
            plain = self.counts[1]
            self.previous_load.copy_(plain.div(plain.sum()).nan_to_num_(1 / self._experts))
        self.counts.zero_()

    @torch.no_grad()
    def _count(
        self, choices: Tensor, probabilities: Tensor | None, context: ForwardContext
    ) -> Tensor | None:
        """Adds to the step's counts. Gives each sample's f, [batch, experts], if it is needed."""
        samples = _samples(context)

        def by_sample(chosen: Tensor) -> Tensor:
            return samples @ samples.new_zeros(len(chosen), self._experts).scatter_(1, chosen, 1)

        routed = plain = by_sample(choices)
        if self.top_k is not None:
            plain = by_sample(self.top_k(probabilities, context))
        self.counts.add_(torch.stack([routed, plain]).sum(1, dtype=torch.int64))
        if self.losses.keys().isdisjoint(_OF_SAMPLES):
            return None
        self._sample_group.all_reduce(plain)
        return plain / plain.sum(1, keepdim=True).clamp(min=1)


def load_metric_names(layers: Sequence[Balancing]) -> list[str]:
    """The mean over the layers, and each layer's."""
    return [IMBALANCE, *(_of_layer(IMBALANCE, each.layer) for each in layers)] if layers else []


def sum_loads(layers: Sequence[Balancing], build: BuildContext) -> dict[str, Tensor]:
    """Collective. Makes all the layers' counts those of the whole step, and gives their metrics."""
    totals = build.sum_over_batch(torch.stack([each.counts for each in layers]))
    torch._foreach_copy_([each.counts for each in layers], list(totals))
    if build.tp_rank or build.token_group.rank:  # The metrics are summed over the world.
        return {}
    routed = totals[:, 0].double()
    imbalances = routed.amax(1) / routed.mean(1).clamp(min=TINY)
    values = imbalances.sum() / layers[0].layers, *imbalances
    return dict(zip(load_metric_names(layers), values, strict=True))


def _of_layer(name: str, layer: int) -> str:
    return f"{BY_LAYER}{name}_layer_{layer}"


def _probabilities(routing: Routing) -> Tensor:
    if routing.scores is None:
        return routing.logits.softmax(-1)
    return routing.scores / (routing.scores.sum(-1, keepdim=True) + TINY)


def _samples(context: ForwardContext) -> Tensor:
    """fp32 [batch, this rank's tokens]: 1 where a token belongs to a sample. Padding has none."""
    batch, length = context.batch.tokens.shape
    numbers = torch.arange(batch, device=context.batch.tokens.device)[:, None]
    own = context.parallel.own_tokens(numbers.expand(batch, length).flatten())
    return (numbers == own) * context.counted_tokens(masked=False)
