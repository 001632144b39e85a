"""The axes of the rank grid. A new one is a row of `AXES`, and a `LayoutConfig` field."""

from collections.abc import Mapping
from dataclasses import dataclass

from megazero.config.values import listing


@dataclass(frozen=True)
class Axis:
    name: str  # Also its field of `LayoutConfig`, and its argument of `Topology`.
    short: str  # In --order.
    flag: str  # Sets its size.
    # Ranks along it read other samples: they are in `Topology.data`.
    splits_samples: bool = False
    # They compute the loss of other tokens, and sum their token counts: `Topology.loss`.
    splits_loss: bool = False
    # They hold the same parameters, sum their gradients and share ZeRO shards: `Topology.zero`.
    shares_params: bool = False
    # An order may leave it out, so that commands written before it existed still run.
    optional: bool = True
    # Its group shares no communicator, so that its messages do not queue behind ZeRO's.
    own_communicator: bool = False


# In the default order: the first varies fastest.
AXES = [
    Axis("tensor", "tp", "--tensor-model-parallel-size", optional=False),
    Axis(
        "context",
        "cp",
        "--context-parallel-size",
        splits_loss=True,
        shares_params=True,
        own_communicator=True,
    ),
    Axis(
        "data",
        "dp",
        "--data-parallel-size",
        splits_samples=True,
        splits_loss=True,
        shares_params=True,
        optional=False,
    ),
    Axis("pipeline", "pp", "--pipeline-model-parallel-size", optional=False),
]

# Expert parallelism adds no ranks. It divides those that hold the same dense parameters along two
# further axes: ranks along the first hold other experts, and along the second the same ones.
EXPERT, EXPERT_DATA = "expert", "expert_data"
_EXPERT_SHORT = "ep"

DEFAULT_ORDER = "-".join(axis.short for axis in AXES if not axis.optional)


def sample_axes() -> tuple[str, ...]:
    return tuple(axis.name for axis in AXES if axis.splits_samples)


def loss_axes() -> tuple[str, ...]:
    return tuple(axis.name for axis in AXES if axis.splits_loss)


def zero_axes() -> tuple[str, ...]:
    return tuple(axis.name for axis in AXES if axis.shares_params)


def listed_axes() -> list[Axis]:
    """In the order in which sizes are written: the model's axes, then the data's."""
    return sorted(AXES, key=lambda axis: axis.splits_samples)


def describe_sizes(sizes: Mapping[str, object]) -> str:
    """As in "tensor 2 x pipeline 1 x data 4". An optional axis is named only if it is in use."""
    shown = (axis.name for axis in listed_axes() if not axis.optional or sizes[axis.name] != 1)
    return " x ".join(f"{name} {sizes[name]}" for name in shown)


def order_problem(order: str) -> str | None:
    """What is wrong with an order such as "tp-dp-pp", as the end of a sentence about it."""
    given = order.split("-")
    required = [axis.short for axis in AXES if not axis.optional]
    optional = [*(axis.short for axis in AXES if axis.optional), _EXPERT_SHORT]
    if sorted(given) == sorted({*required, *set(given).intersection(optional)}):
        return None
    others = f", and may name {listing(optional, 'and')} once"
    example = "-".join(axis.short for axis in AXES)
    return f"must name {listing(required, 'and')} once each{others}, as in {example}"


def experts_vary_first(order: str) -> bool:
    """Whether an expert group is of neighbours. It is unless `order` has ep after dp."""
    return _EXPERT_SHORT not in order.partition("dp")[2]


def parse_order(order: str) -> list[str]:
    """All axes of a valid order, fastest first. One left out follows its predecessor in `AXES`."""
    by_short = {axis.short: axis.name for axis in AXES}
    names, place = [by_short[short] for short in order.split("-") if short in by_short], 0
    for axis in AXES:
        if axis.name not in names:
            names.insert(place, axis.name)
        place = names.index(axis.name) + 1
    return names
