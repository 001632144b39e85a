"""The two ends of the decoder: tokens in, loss out."""

from torch import Tensor

from megazero.models.context import Blueprint, Context, Seeds
from megazero.models.norm import Norm
from megazero.pipeline.layers import Layer, LossLayer
from megazero.sharding.slot import Slot
from megazero.sharding.spec import Normal, ParamSpec
from megazero.tensor.embedding import look_up
from megazero.tensor.loss import output_loss

EMBEDDING_NUMBER = -1  # Where the embedding's dropout seeds stand among the blocks'.


def vocabulary_table(blueprint: Blueprint, name: str, pad_to: int) -> Slot:
    config = blueprint.config
    return blueprint.parallel.declare(
        ParamSpec(
            f"{name}.weight",
            (config.vocab_size, config.hidden_size),
            Normal(config.init_std),
            split_dim=0,
            pad_to=pad_to,
            tied=config.tied_embeddings,
            embedding=True,
        )
    )


def _own_unit(table: Slot) -> dict[str, list[Slot]]:
    """Alone in its unit, a tied table has the same shards on the first stage and the last."""
    return {table.spec.name: [table]}


class Embedding(Layer):
    backward_reads_parameters = False

    def __init__(self, blueprint: Blueprint, words: Slot) -> None:
        super().__init__()
        config, parallel = blueprint.config, blueprint.parallel
        self.blueprint, self.words, self.positions = blueprint, words, None
        self.units = _own_unit(words)
        if config.positions == "learned":
            self.positions = parallel.declare(
                ParamSpec(
                    "positions.weight",
                    (config.max_positions, config.hidden_size),
                    Normal(config.init_std),
                    partial_gradient=parallel.sequence_parallel,
                )
            )
            self.units |= _own_unit(self.positions)

    def forward(self, _: None, context: Context) -> Tensor:
        batch, parallel = context.batch, self.blueprint.parallel
        x = look_up(self.words, batch.tokens.flatten(), parallel)
        if self.positions is not None:
            x = x + look_up(self.positions, batch.positions.flatten(), parallel)
        if (seeds := context.seeds.get(EMBEDDING_NUMBER, Seeds()).mlp_rows) is None:
            return x
        dropout = self.blueprint.config.hidden_dropout
        return self.blueprint.kernels.bias_dropout_add(x, None, None, dropout, seeds)


class Output(LossLayer):
    def __init__(self, blueprint: Blueprint, table: Slot) -> None:
        super().__init__()
        self.blueprint, self.table = blueprint, table
        self.norm = Norm(blueprint, "final_norm")
        self.units = {"final_norm": self.norm.slots} | _own_unit(table)

    def loss(self, x: Tensor, context: Context, grad_scale: Tensor | None) -> Tensor:
        hidden = self.norm(x)
        total, grad = output_loss(
            hidden,
            self.table,
            context.batch.labels.flatten(),
            context.batch.loss_mask.flatten(),
            grad_scale,
            self.blueprint.parallel,
            self.blueprint.kernels,
        )
        if grad is not None:
            hidden.backward(grad)
        return total
