"""A rank's place among those that divide a layer's experts."""

from dataclasses import dataclass, field

from megazero.distributed.group import Group


@dataclass(frozen=True)
class ExpertParallel:
    group: Group = field(default_factory=Group.alone)
    sample_group: Group = field(default_factory=Group.alone)  # Those with a sample's other tokens.
    split: bool = True  # Each expert is split over the tensor-parallel ranks, as an MLP is.
    overlap: bool = True

    def own_experts(self, count: int) -> range:
        own = count // self.group.size
        return range(self.group.rank * own, (self.group.rank + 1) * own)
