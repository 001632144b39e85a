"""Stops a run whose numbers have gone bad, and says where."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from megazero.errors import RunError
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.layers import Layer
from megazero.training.buffers import differing_buffer
from megazero.training.replicas import find_drift
from megazero.training.trainer import StepReport, Trainer


class Unhealthy(RunError):
    """All ranks raise it together, so they can still communicate."""


class Health:
    """All ranks see the same reports, so they reach the same verdict."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._first = trainer, True
        self._own_layers = trainer.config.plugins.spec.has_own_layers
        self._unusable = "is not finite"
        if trainer.config.precision.bit_exact:
            self._unusable += ", or too large for --bit-exact's integers"

    def check(self, report: StepReport, batches: Sequence[MicroBatch]) -> str | None:
        """A notice if the step was skipped. Raises after too many in a row, or on drift."""
        progress, interval = (
            self._trainer.progress,
            self._trainer.config.training.replica_check_interval,
        )
        due = interval and report.iteration % interval == 0
        if due and (drift := find_drift(self._trainer.engine.state)):
            raise Unhealthy(
                f"stopped at iteration {report.iteration}, as copies of a weight have drifted "
                f"apart (--replica-check-interval): {drift}; suspect the hardware"
            )
        # A buffer that differs is a mistake in the model, and shows at once.
        due, self._first = due or self._first, False
        buffers = self._trainer.engine.buffers() if due else {}
        if due and self._own_layers and (odd := differing_buffer(buffers, self._trainer.topology)):
            raise Unhealthy(f"stopped at iteration {report.iteration}: {odd}")
        if report.skipped_by_request:
            return self._skip_notice(report.iteration)
        if not report.skipped:
            progress.bad_steps = 0
            return None
        skipped = f"iteration {report.iteration} was skipped"
        forward_is_sound = math.isfinite(report.loss)
        if forward_is_sound and self._trainer.scaler.can_fall:
            return f"{skipped}: the gradient overflowed at a loss scale of {report.loss_scale:g}"
        progress.bad_steps += 1
        if progress.bad_steps < self._trainer.config.training.max_skipped_steps:
            why = f"gradient {self._unusable}" if forward_is_sound else "loss is not finite"
            return f"{skipped}: its {why}"
        cause = self._bad_gradient() if forward_is_sound else self._bad_forward(batches)
        raise Unhealthy(
            f"stopped at iteration {report.iteration}, after {progress.bad_steps} skipped steps "
            f"in a row (--max-skipped-steps): {cause}"
        )

    def forward_is_finite(self, batches: Sequence[MicroBatch]) -> bool:
        """Collective. Whether the present weights give `batches` a loss."""
        totals = self._trainer.engine.evaluate(batches)
        self._trainer.topology.world.all_reduce(totals)
        return all(map(math.isfinite, totals.tolist()))

    def _skip_notice(self, iteration: int) -> str | None:
        """One notice a range."""
        ranges = self._trainer.config.training.skipped_iterations
        if last := max((last for first, last in ranges if first == iteration), default=None):
            which = f"iterations {iteration} to {last}" if last > iteration else f"iteration {last}"
            return f"skipping {which}, by --iterations-to-skip"
        return None

    def _bad_gradient(self) -> str:
        norms = self._trainer.optimizer.grad_norms()
        names = [
            sharded.spec.name
            for unit in self._trainer.engine.state.units
            for sharded in unit.sharded_params
        ]
        bad = self._in_forward_order([n for n in names if not math.isfinite(norms.get(n, 0))])
        if not bad:
            return "the gradient's norm overflowed"
        others = f", and those of {len(bad) - 1} parameters before it" if len(bad) > 1 else ""
        return f"the gradient of {bad[-1]} {self._unusable}{others}"  # Backward spreads it.

    def _bad_forward(self, batches: Sequence[MicroBatch]) -> str:
        """Run the step again, and look at every layer's output."""
        engine, bad = self._trainer.engine, []

        def inspected(layer: Layer, forward: Callable[..., Any], *arguments: Any) -> Any:
            output = forward(*arguments)
            if isinstance(output, Tensor) and layer.kind != "head" and not output.isfinite().all():
                bad.append(layer.name)
            return output

        for layer in engine.running_layers:  # The run is about to end: they need not be put back.
            layer.forward = partial(inspected, layer, layer.forward)
        engine.compute_gradients(batches)
        engine.state.clear_gradients()
        place = next(iter(self._in_forward_order(bad)), "the output layer")
        fp16 = self._trainer.config.precision.dtype == "float16"
        advice = "; fp16 ends at 65504, whatever the loss scale, so use --bf16" if fp16 else ""
        return f"the forward pass overflowed in {place}{advice}"

    def _in_forward_order(self, names: Sequence[str]) -> list[str]:
        """Every rank's `names` of layers and parameters, sorted from the input to the output."""
        places: dict[str, tuple[int, int]] = {}
        for number, layers in self._trainer.engine.model.stages.items():
            for layer in layers:
                for name in (layer.name, *(sharded.spec.name for sharded in layer.sharded_params)):
                    places.setdefault(name, (number, len(places)))
        everyone = self._trainer.topology.world.all_gather_object([(places[n], n) for n in names])
        ordered = sorted(entry for theirs in everyone for entry in theirs)
        return list(dict.fromkeys(name for _, name in ordered))
