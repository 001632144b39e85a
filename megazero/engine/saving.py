"""An engine's checkpoints: DeepSpeed's tags and `latest`, over megazero's checkpoint format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megazero.atomic import atomic_write
from megazero.checkpoint import series, tagged
from megazero.checkpoint.errors import on_first_rank, together
from megazero.checkpoint.reader import Checkpoint, load_state, open_checkpoint
from megazero.checkpoint.tensor_file import encode as encode_tensors
from megazero.checkpoint.writer import Contents, save_checkpoint
from megazero.config.paths import local_path
from megazero.engine.client_state import decode, encode
from megazero.engine.sharded_model import ShardedModel
from megazero.engine.weights import buffers_of, entries_of, extra_state_of, load_extra_state
from megazero.errors import UsageError
from megazero.optim.loss_scaler import LossScaler
from megazero.optim.shared_state import holders, named_state
from megazero.optim.torch_rule import TorchRule
from megazero.sharding.boxes import Box
from megazero.zero.dynamic.voted_order import Fence

if TYPE_CHECKING:
    from megazero.engine.engine import Engine

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALER = ("scale", "good_steps", "hysteresis")
# What an optimizer's group has besides the settings of its update.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")


@dataclass(frozen=True)
class Wanted:
    """What `load_checkpoint` was asked to restore."""

    strict: bool
    counters: bool
    optimizer: bool
    scheduler: bool


@dataclass(frozen=True)
class Checkpoints:
    engine: "Engine"
    model: ShardedModel
    scaler: LossScaler
    rule: TorchRule | None
    log: Callable[[str], None]

    def save(
        self,
        root: str | PathLike[str],
        tag: str,
        client_state: Mapping[str, Any],
        latest: bool,
        exclude_frozen: bool,
    ) -> None:
        self._begin(Fence.SAVE_CHECKPOINT, tag)
        root = self._local(root, "save_dir")
        self.model.check_parameters()
        self.model.keep_all_edits()
        tensors = buffers_of(self.model.module)
        metadata = together(
            self.engine.topology, "saving", lambda: self._describe(client_state, tensors)
        )
        frozen = set(metadata["frozen"]) if exclude_frozen else ()
        contents = Contents(self.model.state, metadata, tensors, leave_out=frozen)
        save_checkpoint(contents, root / tag, (tagged.LATEST, tag) if latest else None)

    def save_weights(
        self, folder: str | PathLike[str], name: str, state: Mapping[str, Any]
    ) -> None:
        """One file with the first rank's `state`: safetensors if it is named so, else a pickle."""
        path = self._local(folder, "save_dir") / name

        def write() -> None:
            with atomic_write(path) as file:
                if path.suffix != ".safetensors":
                    torch.save(state, file)
                    return
                tensors = {k: x for k, x in state.items() if isinstance(x, Tensor)}
                if others := state.keys() - tensors.keys():
                    raise UsageError(f"{min(others)} is no tensor, so {name} cannot hold it")
                declared = {k: (x.dtype, tuple(x.shape)) for k, x in tensors.items()}
                file.writelines(encode_tensors(declared, tensors.values(), portable=True))

        on_first_rank(self.engine.topology, f"saving {path}", write)

    def load(
        self, root: str | PathLike[str], tag: str | None, wanted: Wanted
    ) -> tuple[str, dict[str, Any]] | None:
        self._begin(Fence.LOAD_CHECKPOINT, tag)
        root = self._local(root, "load_dir")
        topology = self.engine.topology
        with_state = wanted.optimizer and self.engine.optimizer is not None
        checkpoint = self._open(root, tag, with_state)
        if checkpoint is None:
            self.log(f"{root} has no checkpoint yet, so nothing was loaded")
            return None
        activity = f"loading {checkpoint.folder}"
        saved = together(topology, activity, lambda: self._read_metadata(checkpoint, wanted))
        self.model.clear_gradients()
        self.model.coordinator.keep_direct_edits()
        state = self.model.optimizer_state if with_state else None
        load_state(checkpoint, self.model.state, state, strict=wanted.strict)
        together(topology, activity, lambda: self._restore(checkpoint, saved, wanted))
        return str(checkpoint.folder), saved["client_state"]

    def _begin(self, fence: Fence, tag: str | None) -> None:
        self.model.coordinator.check_not_gathered(fence.name.lower())
        self.model.coordinator.meet(fence)
        tags = self.engine.topology.world.all_gather_object(tag)
        if other := next((repr(theirs) for theirs in tags if theirs != tags[0]), None):
            raise UsageError(f"the ranks name different tags: {tags[0]!r} and {other}; use one")
        if tag is not None:
            tagged.check_tag(tag)

    def _local(self, root: str | PathLike[str], argument: str) -> Path:
        """Collective: a variable may be unset on one machine only."""

        def resolve() -> Path:
            try:
                return local_path(root)
            except ValueError as error:
                raise UsageError(f"{argument} {error}") from None

        return together(self.engine.topology, f"looking for {root}", resolve)

    def _describe(self, client_state: Mapping[str, Any], tensors: dict[str, Tensor]) -> Any:
        engine, scheduler = self.engine, self.engine.lr_scheduler
        groups = engine.optimizer.param_groups if engine.optimizer else []
        module = self.model.module
        extra = extra_state_of(module)
        tensors |= {name: kept for name, kept in extra.items() if isinstance(kept, Tensor)}
        parts = {
            "counters": {name: getattr(engine, name) for name in _COUNTERS},
            "scaler": {k: getattr(self.scaler, k) for k in _SCALER}
            if engine.fp16_enabled() or self.scaler.dynamic
            else {},
            "groups": [{k: v for k, v in g.items() if k not in _NOT_SETTINGS} for g in groups],
            "scheduler_class": None if scheduler is None else type(scheduler).__name__,
            "scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
            "client_state": client_state,
            "extra_state": self._savable(
                {k: v for k, v in extra.items() if not isinstance(v, Tensor)}, "module"
            ),
        }
        if engine.optimizer and self.rule:
            shared = self.rule.shared

            def counters(holder: Mapping[str, Any]) -> dict[str, Any]:
                return self._savable({k: v for k, v in holder.items() if k in shared}, "optimizer")

            parts["optimizer"] = {
                "attributes": counters(vars(engine.optimizer)),
                "holders": {k: counters(v) for k, v in holders(engine.optimizer).items()},
                "state": named_state(engine.optimizer),
            }
        entries, names = entries_of(module).items(), self.model.names
        return {
            "state_dict": {k: names.get(x, k) for k, x in entries if isinstance(x, Tensor)},
            "frozen": [name for param, name in names.items() if not param.requires_grad],
            "engine": {name: encode(part, name, tensors) for name, part in parts.items()},
        }

    def _savable(self, entries: Mapping[str, Any], owner: str) -> dict[str, Any]:
        """An entry of an unknown type must not cost the whole checkpoint."""
        savable = {}
        for name, value in entries.items():
            try:
                encode(value, name, {})
            except UsageError as error:
                self.log(f"the checkpoint lacks the {owner}'s {name}: {error}")
            else:
                savable[name] = value
        return savable

    def _open(self, root: Path, tag: str | None, optimizer: bool) -> Checkpoint | None:
        """A tag that is named must load. A damaged `latest` falls back to an older tag."""
        topology = self.engine.topology
        if tag is None:
            found = together(topology, f"looking in {root}", lambda: tagged.latest_first(root))
            tags = topology.world.all_gather_object(found)[0]
        else:
            together(topology, f"looking in {root}", lambda: tagged.refuse_deepspeeds(root / tag))
            tags = [tag]
        if not tags:
            return None
        notices: list[str] = []
        checkpoint = series.first_sound(
            [str(root / name) for name in tags],
            lambda folder: open_checkpoint(folder, topology, optimizer=optimizer),
            notices,
            advice="pass another load_dir or tag",
        )
        for notice in notices:
            self.log(notice)
        return checkpoint

    def _read_metadata(self, checkpoint: Checkpoint, wanted: Wanted) -> dict[str, Any]:
        """What was saved beside the tensors. Refuses a mismatch before anything has changed."""
        if not tagged.from_engine(checkpoint):
            raise UsageError(f"{checkpoint.folder} was not saved by engine.save_checkpoint")
        saved = {k: decode(v, checkpoint.read) for k, v in checkpoint.metadata["engine"].items()}
        engine, mismatch = self.engine, f"{checkpoint.folder} does not fit"
        for name, buffer in buffers_of(self.model.module).items():
            stored = checkpoint.tensors.get(name)
            if stored.shape != buffer.shape if stored else wanted.strict:
                raise UsageError(f"{mismatch}: it has no {name} of shape {tuple(buffer.shape)}")
        groups = len(engine.optimizer.param_groups) if engine.optimizer else 0
        if wanted.optimizer and groups and len(saved["groups"]) not in (0, groups):
            raise UsageError(
                f"{mismatch}: its optimizer had {len(saved['groups'])} parameter groups, and this "
                f"one has {groups}; pass load_optimizer_states=False to start it afresh"
            )
        ours, theirs = type(engine.lr_scheduler).__name__, saved["scheduler_class"]
        if wanted.scheduler and engine.lr_scheduler is not None and theirs != ours:
            raise UsageError(
                f"{mismatch}: its scheduler was {theirs}, and this one is {ours}; "
                "pass load_lr_scheduler_states=False to start it afresh"
            )
        return saved

    def _restore(self, checkpoint: Checkpoint, saved: Mapping[str, Any], wanted: Wanted) -> None:
        engine, scheduler = self.engine, self.engine.lr_scheduler
        buffers = buffers_of(self.model.module)
        extra = {
            name: checkpoint.read(name)
            for name, stored in tagged.state_dict_names(checkpoint).items()
            if name not in buffers and not checkpoint.tensors[stored].parameter
        }
        load_extra_state(self.model.module, extra | saved.get("extra_state", {}))
        for name, buffer in buffers.items():
            if name in checkpoint.tensors:
                checkpoint.read_into(buffer, name, Box.whole(tuple(buffer.shape)))
        if wanted.counters:
            vars(engine).update({name: saved["counters"][name] for name in _COUNTERS})
            engine.topology.watchdog.step = engine.global_steps + 1
        if wanted.optimizer and saved["scaler"] and self.scaler.dynamic:
            vars(self.scaler).update({name: saved["scaler"][name] for name in _SCALER})
        if wanted.optimizer and engine.optimizer and self.rule and "optimizer" in saved:
            vars(engine.optimizer).update(saved["optimizer"]["attributes"])
            engine.optimizer.state.update(saved["optimizer"]["state"])
            self.rule.shared.update(saved["optimizer"]["attributes"])
            for name, holder in holders(engine.optimizer).items():
                holder.update(counted := saved["optimizer"]["holders"].get(name, {}))
                self.rule.shared.update(counted)
        groups = engine.optimizer.param_groups if engine.optimizer else []
        counters = self.rule.shared if self.rule else ()
        # The learning rate is the scheduler's, where there is one.
        with_rate = wanted.optimizer if scheduler is None else wanted.scheduler
        for group, settings in zip(groups, saved["groups"], strict=False):
            for key, value in settings.items():
                is_rate = key == "lr" or key.endswith("_lr")
                if with_rate if is_rate else wanted.optimizer:
                    if scheduler is None and key not in counters and group.get(key, value) != value:
                        self.log(f"the checkpoint's {key} {value} replaces {group[key]}")
                    group[key] = value
        if wanted.scheduler and scheduler is not None and saved["scheduler"] is not None:
            scheduler.load_state_dict(saved["scheduler"])
