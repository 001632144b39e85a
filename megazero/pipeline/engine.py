"""Trains a model that is a chain of layers, in any tensor x pipeline x ZeRO layout."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from megazero.config.layout import LayoutConfig
from megazero.distributed.topology import Topology
from megazero.distributed.work import Work
from megazero.pipeline.actions import Action, Compute, Pass
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.layers import LOSS, Layer, PipelineModel
from megazero.pipeline.runner import run_program
from megazero.pipeline.schedules import forward_only, make_schedule
from megazero.pipeline.simulator import add_transfers
from megazero.pipeline.stage import MicrobatchState, Stage, Task
from megazero.zero.param_group import Placement
from megazero.zero.prefetch import StaticPrefetcher
from megazero.zero.state import ShardedState
from megazero.zero.units import make_units


class PipelineEngine:
    """Its weights are zero until `state.fill` sets them."""

    bit_exact = False

    def __init__(self, model: PipelineModel, topology: Topology, layout: LayoutConfig) -> None:
        self.model = model
        self._topology = topology
        self._layout = layout
        placement = Placement.of(layout.zero, topology, self.bit_exact)
        self.layers = [layer for layers in model.stages.values() for layer in layers]
        buckets = {name: own for x in self.layers for name, own in x.params_by_bucket.items()}
        units = make_units(buckets, placement)
        self.state = ShardedState([unit for own in units.values() for unit in own], placement)
        everyone = topology.pipeline.all_gather_object(list(model.metric_names))
        self.metric_names = sorted({name for names in everyone for name in names})
        self._stages = {
            number: Stage(layers, units, layout.recompute, layout.schedule == "zero-bubble")
            for number, layers in model.stages.items()
        }
        self._programs: dict[tuple[int, bool], list[Action]] = {}

    @property
    def running_layers(self) -> list[Layer]:
        """Those whose `forward` is called."""
        return self.layers

    def compute_gradients(self, batches: Sequence[MicroBatch], loss_scale: float = 1.0) -> Tensor:
        """Leave in the shards the gradient of loss_scale * the global batch's mean loss.

        Returns this rank's share of [the language-model loss, *metrics]: the shares of the world
        add up to those means.
        """
        count, count_work = self._start_counting(batches)

        def grad_scale() -> Tensor:
            count_work.wait()  # Not sooner: it queues behind the last step's gathers.
            return (loss_scale / count.clamp(min=1)).float()

        tasks = {number: stage.training_tasks() for number, stage in self._stages.items()}
        terms = self._run(batches, tasks, grad_scale)
        self.state.finish_gradients()
        count_work.wait()
        keys = itertools.product((False, True), (LOSS, *self.metric_names))
        sums = self._add_up([terms[key] for key in keys]).view(2, -1)
        means = (sums / count.clamp(min=1)[:, None]).sum(0)
        for name, share in self.model.step_metrics().items():
            means[1 + self.metric_names.index(name)] += share
        return means

    def evaluate(self, batches: Sequence[MicroBatch]) -> Tensor:
        """This rank's share of [the sum of the losses, the number of tokens]."""
        tasks = {n: {Pass.FORWARD: stage.evaluation_tasks()} for n, stage in self._stages.items()}
        tensor, pipeline = self._topology.tensor, self._topology.pipeline
        counted = tensor.rank == 0 and pipeline.rank == pipeline.size - 1
        tokens = [batch.loss_mask.sum(dtype=torch.float64) for batch in batches if counted]
        return self._add_up([self._run(batches, tasks, None)[True, LOSS], tokens])

    def buffers(self) -> dict[str, Tensor]:
        """This rank's layers' saved buffers. Every rank of a stage holds the same values."""
        return {name: x for layer in self.layers for name, x in layer.buffers().items()}

    def _program(self, micro_batches: int, training: bool) -> list[Action]:
        """This rank's schedule: its forward and backward passes, sends and receives, in order."""
        if (micro_batches, training) not in self._programs:
            layout, pipeline = self._layout, self._topology.pipeline
            schedule = make_schedule(layout.schedule, pipeline.size, layout.chunks, micro_batches)
            programs = add_transfers(schedule if training else forward_only(schedule))
            self._programs[micro_batches, training] = programs[pipeline.rank]
        return self._programs[micro_batches, training]

    def _run(
        self,
        batches: Sequence[MicroBatch],
        tasks: Mapping[int, Mapping[Pass, Sequence[Task]]],
        grad_scale: Callable[[], Tensor] | None,
    ) -> defaultdict[tuple[bool, str], list[Tensor]]:
        """The micro-batches' sums of the loss and the metrics, by `TokenValues.masked` and name."""
        training = grad_scale is not None
        program = self._program(len(batches), training)
        computes = [action for action in program if isinstance(action, Compute)]
        order = StaticPrefetcher(
            self.state, [t.access for c in computes for t in tasks[c.stage][c.kind]]
        )
        last_pass = {(c.stage, c.micro): c.kind for c in computes}
        microbatches: dict[tuple[int, int], list[MicrobatchState]] = {}
        terms = defaultdict(list)

        def compute(action: Compute, received: Tensor | None) -> Tensor | None:
            key = action.stage, action.micro
            if action.kind is Pass.FORWARD:
                batch = batches[action.micro]
                microbatches[key] = self._new_microbatch(batch, action.stage, grad_scale)
            microbatch = microbatches[key]
            _hand_out(received, microbatch)
            for task in tasks[action.stage][action.kind]:
                with order.next_access():
                    self._run_task(task, microbatch)
            if action.kind is last_pass[key]:
                for state in microbatches.pop(key):
                    for name, masked, share in state.sums:
                        terms[masked, name].append(share)
            return _take_back(microbatch)

        run_program(
            program,
            self._topology.pipeline,
            compute,
            lambda micro: self.model.activation_buffer(batches[micro]),
            overlap=self._layout.zero.overlap,
        )
        return terms

    def _new_microbatch(
        self, batch: MicroBatch, stage: int, grad_scale: Callable[[], Tensor] | None
    ) -> list[MicrobatchState]:
        """One state for each tensor slice that this rank runs: several only with --bit-exact."""
        contexts = self.model.contexts(batch, stage, grad_scale is not None)
        return [MicrobatchState(contexts, grad_scale)]

    def _run_task(self, task: Task, microbatch: Sequence[MicrobatchState]) -> None:
        task.run(task.layer, microbatch[0])

    def _start_counting(self, batches: Sequence[MicroBatch]) -> tuple[Tensor, Work]:
        """`count_tokens` over the data-parallel ranks, which hold the batch's other tokens."""
        count = count_tokens(batches)
        return count, self._topology.loss.start_all_reduce(count)

    def _add_up(self, terms: Sequence[Sequence[Tensor]]) -> Tensor:
        """This rank's share of the world's sum of each list of fp64 scalars."""
        zero = torch.zeros((), dtype=torch.float64, device=self._topology.device)
        return torch.stack([torch.stack(list(own)).sum() if own else zero for own in terms])


def _hand_out(received: Tensor | None, states: Sequence[MicrobatchState]) -> None:
    """Each slice takes its tokens, in memory that is aligned as a rank's own would be."""
    if received is None or len(states) == 1:
        states[0].value = received
        return
    for state, tokens in zip(states, received.chunk(len(states)), strict=True):
        state.value = tokens.clone()


def _take_back(states: Sequence[MicrobatchState]) -> Tensor | None:
    values = [state.value for state in states if state.value is not None]
    for state in states:
        state.value = None
    return torch.cat(values) if len(values) > 1 else next(iter(values), None)


def count_tokens(batches: Sequence[MicroBatch]) -> Tensor:
    """[all but padding, those with a loss]."""
    masks = torch.cat([batch.loss_mask.flatten() for batch in batches])
    scored = masks.sum(dtype=torch.float64)
    real = torch.full_like(scored, len(masks))
    if padding := [batch.padding.flatten() for batch in batches if batch.padding is not None]:
        real -= torch.cat(padding).sum()
    return torch.stack([real, scored])
