"""Switches a block's tensor-parallel linears to FP8."""

from megazero.errors import UsageError
from megazero.kernels.fp8 import TILE
from megazero.models.block import TransformerBlock
from megazero.models.context import BuildContext
from megazero.models.mlp import MLP
from megazero.pipeline.layers import Layer
from megazero.tensor_parallel.fp8 import Fp8Matmuls
from megazero.tensor_parallel.fp8_mlp import Fp8Mlp
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear


def use_fp8(layer: Layer, build: BuildContext) -> None:
    """The built-in linears' sizes were checked with the flags. A user's are seen only here."""
    config, parallel = build.fp8, build.parallel
    assert config is not None
    for path, module in layer.module.named_modules(prefix=layer.name):
        if isinstance(module, TransformerBlock):
            module.adds_in_matmul = False
        if not isinstance(module, ColumnParallelLinear | RowParallelLinear):
            continue
        spec = module.sharded_params[0].spec
        edges: list[float] = [*module.weight.shape]
        if build.tp_size > 1:
            edges += [segment.length / build.tp_size for segment in spec.segments]
        if any(edge % config.block for edge in edges):
            raise UsageError(
                f"--fp8-recipe {config.recipe} scales blocks of {config.block}, which do not "
                f"divide {path} of shape {spec.shape} over --tensor-model-parallel-size "
                f"{build.tp_size}"
            )
        module.fp8 = Fp8Matmuls(
            parallel,
            module.sharded_params,
            config,
            build.kernels.fp8_cast,
            weights_stay=build.weights_stay,
        )
    for module in layer.module.modules() if config.wgrad else ():
        if isinstance(module, MLP):
            module.fp8 = _fused(module, build)


def _fused(mlp: MLP, build: BuildContext) -> Fp8Mlp | None:
    up, down = (getattr(linear, "fp8", None) for linear in (mlp.up, mlp.down))
    if not (up and down and mlp.activation == "swiglu") or mlp.down.weight.shape[1] % TILE:
        return None
    trained = all(x.weight.requires_grad and x.bias is None for x in (mlp.up, mlp.down))
    return Fp8Mlp(up, down, build.kernels.swiglu_fp8_cast) if trained else None
