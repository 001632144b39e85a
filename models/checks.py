"""Refuses, by name, the mistakes in a user's layer that would make the layout change the result."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megazero.distributed.group import Group
from megazero.errors import UsageError
from megazero.models.assembly import make_layer
from megazero.models.context import BuildContext, ForwardContext
from megazero.models.dropout import DROPOUT, misplaced_dropout
from megazero.models.spec import ModelSpec
from megazero.pipeline.layers import FusedLoss, Layer
from megazero.sharding.parameter import ShardedParam
from megazero.tensor_parallel.regions import uses_in_graph


def check_shapes(layer: Layer, spec: ModelSpec, build: BuildContext, number: int) -> None:
    """Whole tensors must have the shapes that they have on one rank."""
    alone = replace(build.parallel, group=Group.alone(), sequence_parallel=False, declared=[])
    reference, _ = make_layer(spec, replace(build, parallel=alone, tables={}), number, seed=0)
    ours, theirs = (
        {sharded.spec.name: sharded.spec.shape for sharded in each.sharded_params}
        | {name: tuple(buffer.shape) for name, buffer in each.buffers().items()}
        for each in (layer, reference)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise UsageError(
                f"{name} has the shape {ours.get(name)} with --tensor-model-parallel-size "
                f"{build.tp_size}, and {theirs.get(name)} without, so its split is not declared; "
                "make it with build.parameter(whole_shape, split_dim=...) or a parallel linear"
            )
    inits = {sharded.spec.name: sharded.spec.init for sharded in reference.sharded_params}
    for sharded in layer.sharded_params:
        if not sharded.spec.tied and sharded.spec.init != inits[sharded.spec.name]:
            raise UsageError(
                f"{sharded.spec.name} is initialised from the shape of one rank's share; give "
                "nn.init.normal_ a std that follows from the whole shape"
            )


def check_tie(embedding: Layer, head: Layer) -> None:
    for end, kind in ((embedding, "Embedding"), (head, "LMHead")):
        if not any(sharded.spec.tied for sharded in end.sharded_params):
            raise UsageError(
                f"the embedding and the output layer are tied, but the model's {end.name} has no "
                f"megazero.nn.{kind}; add --untie-embeddings-and-output-weights"
            )


class CheckedForward:
    """Stands between the pipeline and a user's layer.

    It also finds out where each parameter that all tensor-parallel ranks hold is used. Inside the
    tensor-parallel region a rank sees a part of its gradient, and outside it the whole, so the
    user has nothing to declare.
    """

    def __init__(self, layer: Layer, build: BuildContext) -> None:
        self.forward: Callable[..., Any] = layer.module  # Or its compiled form.
        self._layer, self._parallel = layer, build.parallel
        self._hidden_size = build.config.hidden_size
        self._sharded = {id(sharded.param): sharded for sharded in layer.sharded_params}
        replicated = [s for s in layer.sharded_params if s.spec.split_dim is None]
        for sharded in replicated:
            sharded.spec = replace(sharded.spec, partial_gradient=True)
        # With sequence parallelism, both regions give a rank a part of the gradient.
        self._regions_differ = build.tp_size > 1 and not build.parallel.sequence_parallel
        self._unseen = {s for s in replicated if self._regions_differ and s.param.requires_grad}
        self._forwards = 0  # In training.
        self._may_draw = False
        self._context_group, self._calls = build.context_parallel.group, 0

    def __call__(self, x: Tensor | None, context: ForwardContext) -> Any:
        module, compiled = self._layer.module, self.forward is not self._layer.module
        if module.training != context.training:
            module.train(context.training)
        self._forwards += context.training
        first = context.training and self._forwards == 1
        generators, context.fused_losses = self._generator_states() if first else [], 0
        result = self.forward(x, context)
        self._check_result(result, context)
        if first and self._parallel.device.type != "meta":
            drew = not all(map(torch.equal, generators, self._generator_states()))
            # The check runs the layer's collectives, so its ranks must agree to make it.
            self._may_draw = self._on_any_rank(drew)
        # At each power of two, as a weight that starts at zero hides a draw at first.
        if self._may_draw and context.training and self._forwards.bit_count() == 1:
            self._check_repeatable(_outputs(result, context), x, context)
        self._calls += self._context_group.size > 1 and self._parallel.device.type != "meta"
        if self._calls.bit_count() == 1:
            self._check_tokens_apart(x, context)
        if first and compiled:  # A compiled graph shows nothing of its inside.
            self._check_graph(x, self._run_again(x, context))
        elif context.training and compiled and self._unseen:
            self._refuse_late_use(_outputs(result, context))
        elif first or (context.training and self._unseen):
            self._check_graph(x, _outputs(result, context))
        # As it would come from another stage: the next layer's rounding may follow the strides.
        return result.contiguous() if isinstance(result, Tensor) else result

    def _check_result(self, result: object, context: ForwardContext) -> None:
        parallel, head = self._parallel, self._layer.kind == "head"
        tokens = context.batch.tokens.numel() // parallel.token_slices
        if context.fused_losses > isinstance(result, FusedLoss):
            raise UsageError(
                "head calls LMHead.forward without returning its result, but that call already "
                "adds the output layer's gradient; compute other losses from logits(x)"
            )
        got = type(result).__name__
        if isinstance(result, Tensor):
            got = f"{result.dtype} {tuple(result.shape)}"
            if result.shape == ((tokens,) if head else (tokens, self._hidden_size)) and (
                result.dtype == (torch.float32 if head else parallel.dtype)
            ):
                return
        if head and isinstance(result, FusedLoss):
            return
        wanted = f"{parallel.dtype} {(tokens, self._hidden_size)}: its tokens x --hidden-size"
        if head:
            wanted = f"LMHead's result, or torch.float32 {(tokens,)}: a loss for each token"
        raise UsageError(f"{self._layer.name} returned {got}, and must return {wanted}")

    def _on_any_rank(self, found: bool) -> bool:
        """Of those that take part in the layer's collectives."""
        for group in (self._parallel.group, self._context_group):
            found = any(group.all_gather_object(found))
        return found

    @torch.no_grad()
    def _check_tokens_apart(self, x: Tensor | None, context: ForwardContext) -> None:
        """Only DotProductAttention sees other ranks' tokens, so nothing else may mix them.

        With that taken out, changing every third token must leave the others' results alone.
        """
        tokens, module = context.batch.tokens, self._layer.module
        changed = (torch.arange(tokens.numel(), device=tokens.device) % 3 == 0).view_as(tokens)
        own = self._parallel.own_tokens(changed.flatten())[:, None]
        # Even ids become odd and odd ones even, all within the vocabulary.
        batch = replace(context.batch, tokens=tokens.where(~changed, (tokens - 1).abs()))
        alone = replace(context, other_attention=_each_token_alone)
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        before = self._run_again(x, alone)
        after = self._run_again(x if x is None else x.where(~own, -x), replace(alone, batch=batch))
        for buffer, values in buffers:
            buffer.copy_(values)
        # A matmul over another number of rows, as an expert's, may round otherwise.
        tolerance = max(1e-4, 4 * torch.finfo(self._parallel.dtype).eps)
        mixes = any(
            bool((((a - b).reshape(len(own), -1).abs() > tolerance * a.abs().max()) & ~own).any())
            for a, b in zip(before, after, strict=True)
            if a.dim()
        )
        if self._on_any_rank(mixes):
            raise UsageError(
                f"{self._layer.name} mixes tokens outside megazero.nn.DotProductAttention, but "
                "with --context-parallel-size a rank holds only some of a sample's; leave it out"
            )

    def _generator_states(self) -> list[Tensor]:
        device = self._parallel.device
        on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def _run_again(self, x: Tensor | None, context: ForwardContext) -> list[Tensor]:
        again = replace(context)
        again.recomputing = True
        return _outputs(self._layer.module(x, again), again)

    def _check_repeatable(
        self, outputs: list[Tensor], x: Tensor | None, context: ForwardContext
    ) -> None:
        """Another thread may have drawn from the generator, so the results decide."""
        for ours, again in zip(outputs, self._run_again(x, context), strict=True):
            if not torch.allclose(ours, again, rtol=1e-2, atol=1e-6, equal_nan=True):
                raise UsageError(
                    f"{self._layer.name} draws from PyTorch's random generator, so its result "
                    "would depend on the layout; use megazero.nn.Dropout, or a hash of "
                    'context.batch["seeds"]'
                )

    def _check_graph(self, x: Tensor | None, outputs: list[Tensor]) -> None:
        name, parallel = self._layer.name, self._parallel
        regions: dict[ShardedParam, set[bool]] = {}
        for source, inside, splits_output in uses_in_graph(outputs):
            if not isinstance(source, Tensor) and splits_output is None:
                self._check_node(source, inside)
                continue
            sharded = self._sharded.get(id(source))
            if splits_output is None and source is not x and sharded is None:
                raise UsageError(
                    f"{name} uses a parameter of shape {tuple(source.shape)} that is not among "
                    "its modules' parameters, and so would never be trained or saved; assign it "
                    "to an attribute, or keep it in an nn.ModuleList or an nn.ParameterList"
                )
            if parallel.group.size == 1:
                continue
            if sharded is None:
                if inside != bool(splits_output):
                    raise UsageError(_wrong_region(name, source, inside))
            elif sharded.spec.split_dim is None:
                regions.setdefault(sharded, set()).add(inside)
            elif not inside:
                raise UsageError(
                    f"{name} treats {sharded.spec.name} as whole, but each tensor-parallel rank "
                    "has only its share; use it only on a rank's own heads or channels"
                )
        for sharded, used in regions.items() if self._regions_differ else ():
            if len(used) > 1:
                raise UsageError(
                    f"{sharded.spec.name} is used both on a rank's own heads or channels and on "
                    "whole rows, so its gradient cannot be summed over the tensor-parallel "
                    "ranks; use two parameters, or --sequence-parallel"
                )
            sharded.contributes = True in used or parallel.group.rank == 0
            self._unseen.discard(sharded)

    def _check_node(self, node: Any, inside: bool) -> None:
        if node.name() == "CheckpointFunctionBackward":
            raise UsageError(
                f"{self._layer.name} calls torch.utils.checkpoint in its reentrant form, which "
                "hides where parameters are used; pass use_reentrant=False"
            )
        if inside and self._parallel.group.size > 1 and (path := node.metadata.get(DROPOUT)):
            raise misplaced_dropout(path)

    def _refuse_late_use(self, outputs: Iterable[Tensor]) -> None:
        for use in uses_in_graph(outputs):
            if (sharded := self._sharded.get(id(use.source))) and sharded in self._unseen:
                raise UsageError(
                    f"{sharded.spec.name} was not used in the first micro-batch, so under "
                    "--compile it is not known how to sum its gradient over the tensor-parallel "
                    "ranks; add --sequence-parallel, or leave out --compile"
                )


def _each_token_alone(query: Tensor, key: Tensor, value: Tensor, _: object) -> Tensor:
    return query + (key + value).sum(dim=2, keepdim=True)


def _outputs(result: Any, context: ForwardContext) -> list[Tensor]:
    main = result.hidden if isinstance(result, FusedLoss) else result
    return [main, *(reported.values for reported in context.reported)]


def _wrong_region(layer: str, source: Any, inside: bool) -> str:
    linear = getattr(source, "layer", None)
    what = "a result of megazero.nn" if not isinstance(source, Tensor) else "its input"
    if linear is not None:
        what = f"the result of {linear.sharded_params[0].spec.name.removesuffix('.weight')}"
    if inside:
        return (
            f"{layer} mixes {what} with a rank's own heads or channels, so each tensor-parallel "
            "rank would get only a part of its gradient; pass it through a ColumnParallelLinear "
            "or copy_to_tensor_parallel_region first"
        )
    return (
        f"{layer} treats {what} as whole, but each tensor-parallel rank has only its share; pass "
        "it through a RowParallelLinear or reduce_from_tensor_parallel_region first"
    )
