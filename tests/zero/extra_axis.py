"""A fourth axis, added as a feature would add it: a row of the table, and a layout field."""

from dataclasses import dataclass

from megazero.config.axes import AXES, Axis
from megazero.config.layout import LayoutConfig

CONTEXT = Axis("context", "cp", "--context-parallel-size", splits_loss=True, shares_params=True)


@dataclass(frozen=True)
class ContextLayout(LayoutConfig):
    context: int = 1


def add_axis(axis):
    AXES.insert(1, axis)
