"""The data loader that `initialize` returns for `training_data`."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from megazero.config.deepspeed.parse import EngineConfig
from megazero.distributed.topology import Topology
from megazero.errors import UsageError


class _Reshuffled(DistributedSampler[int]):
    """Each pass is the next epoch, unless `set_epoch` says which."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.epoch += 1
        return indices


def sharded_loader(
    dataset: Dataset[Any],
    config: EngineConfig,
    topology: Topology,
    collate_fn: Callable[[list[Any]], Any] | None,
) -> DataLoader[Any]:
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise UsageError(
            f"training_data must be a dataset with a length and an index, not a "
            f"{type(dataset).__name__}; load anything else yourself, by engine.topology.data.rank"
        )
    return DataLoader(
        dataset,
        config.micro_batch_size,
        sampler=_Reshuffled(dataset, topology.data.size, topology.data.rank),
        collate_fn=collate_fn,
        drop_last=config.drop_last,
        pin_memory=topology.device.type == "cuda",
    )
