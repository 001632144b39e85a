"""The operations that have more than one implementation, and what each must compute.

Every backend computes the same function, dropout masks included. Sums and statistics are fp32
whatever the inputs' type. So are the gradients of biases and gains, which reach a 16-bit parameter
unrounded if its `grad_dtype` is fp32. Such vectors may themselves be fp32 beside 16-bit inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor


class AttentionOptions(NamedTuple):
    """Which keys a query sees, and how they are weighted. The defaults are causal attention."""

    # int32 [batch, keys]. The token at i sees no key before its start: i, or the start before it.
    document_starts: Tensor | None = None
    dropout: float = 0.0
    # int32 [batch, heads]. Whether a probability is dropped depends only on its head's seed and on
    # its query's and key's positions.
    seeds: Tensor | None = None
    window: int | None = None  # How many keys a query sees, its own included.
    scale: float | None = None  # Of the scores. None is 1 / sqrt(head size).
    # A scaled score s becomes softcap * tanh(s / softcap), before the mask.
    softcap: float | None = None
    first_key: int = 0  # Its position in the sample, for dropout. The starts count from it.


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Causal attention. Returns the shape of `query`.

        query: [batch, queries, heads, size]; key, value: [batch, keys, kv heads, size]. Any of them
        may be a view whose last stride is 1. The queries are those of the last tokens: with context
        parallelism, `past` = keys - queries come before them. A backend hands options that it
        cannot compute to the PyTorch implementation.
        """


class Norm(Protocol):
    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, rms: bool
    ) -> Tensor:
        """RMSNorm or LayerNorm over the last dimension."""


class AddNorm(Protocol):
    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        rms: bool,
        next_bias: Tensor | None,
        copy: bool,
    ) -> tuple[Tensor, Tensor]:
        """Where a branch leaves the residual stream: the norm of x + residual, and the stream.

        The stream is that sum plus `next_bias`, the bias of the branch's last linear. With `copy`
        it has memory of its own, into which that linear may accumulate. One backward pass adds up
        the gradients of both results.
        """


class BiasDropoutAdd(Protocol):
    def __call__(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        dropout: float,
        seeds: Tensor | None,
    ) -> Tensor:
        """residual + dropout(x + bias) for x: [rows, width].

        `seeds` is int32 [rows]: whether an element is dropped depends only on its row's seed and
        its column.
        """


class BiasGelu(Protocol):
    def __call__(self, x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
        """GELU of x + bias, in its tanh form or exactly."""


class Swiglu(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """silu(gate) * up, where x is [rows, gate then up]."""


GeluForm = Literal["tanh", "exact", "quick"]  # The quick form is x * sigmoid(1.702 x).
# By `ModelConfig.activation`.
GEGLU_FORMS: dict[str, GeluForm] = {"geglu_tanh": "tanh", "geglu": "exact", "quick_geglu": "quick"}


class Geglu(Protocol):
    def __call__(self, x: Tensor, form: GeluForm) -> Tensor:
        """gelu(gate) * up, where x is [rows, gate then up]."""


class Rope(Protocol):
    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """Rotate the first 2 * pairs channels of x: [batch, seq, heads, size], which may be a view.

        cos, sin: fp32 [batch, seq, pairs]. Pair i is channels (i, i + pairs), or (2i, 2i + 1)
        when interleaved.
        """


class SplitQkv(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        kv_heads: int,
        bias: Tensor | None,
        rotary: tuple[Tensor, Tensor] | None,
        interleaved: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values of qkv: [batch, seq, heads + 2 * kv_heads, size].

        Given `rotary`, which is cos and sin as for `Rope`, the queries and keys are rotated, and
        no result keeps `qkv` alive. `bias` is already in `qkv`, and is passed to get its gradient.
        Backward may overwrite the gradients that it is given.
        """


class LogitStatistics(Protocol):
    def __call__(self, logits: Tensor, targets: Tensor, columns: int) -> Tensor:
        """fp32 [2, rows]: each row's log-sum-exp, and its target's logit.

        Only the first `columns` columns are real; the rest are padding. A target outside them
        belongs to another rank, and gives 0.
        """


class LogitGradients(Protocol):
    def __call__(
        self, logits: Tensor, targets: Tensor, columns: int, log_sum_exp: Tensor, weights: Tensor
    ) -> None:
        """Overwrite the logits with (softmax - one-hot) * weights[row], and padding with 0."""


Scaling = Literal["1x128", "128x128", "1x32"]  # The block of a matrix that shares a scale.


class Fp8Cast(Protocol):
    def __call__(
        self, x: Tensor, scaling: Scaling, plain: bool, transposed: bool
    ) -> tuple[Tensor, ...]:
        """The bytes and the scales of the matrix x if `plain`, then those of x.T if `transposed`.

        kernels/fp8.py defines both, and every backend gives the same bits.
        """


class SwigluFp8Cast(Protocol):
    def __call__(
        self, x: Tensor, grad: Tensor | None, scaling: Scaling, transposed: bool
    ) -> tuple[Tensor, ...]:
        """`Fp8Cast` of SwiGLU's result or, given the gradient of that, of x's gradient.

        It gives the plain form always. Each half of x is a multiple of 128 wide.
        """


class AddFixedPoint(Protocol):
    def __call__(
        self, total: Tensor, x: Tensor, scale: float, limit: float, overflow: Tensor
    ) -> None:
        """Add x * scale, rounded to the nearest integer or else the even one, to int64 `total`.

        Both are [rows, width] with a last stride of 1, x is fp32, and `scale` is a power of two.
        Unless all of |x * scale| is below `limit`, the int64 scalar `overflow` becomes 1, and
        `total` holds anything.
        """


@dataclass(frozen=True)
class AdamSettings:
    learning_rate: float
    weight_decay: float
    beta1: float
    beta2: float
    epsilon: float


# Ascending, disjoint (start, stop) ranges of a flat buffer; some may be empty. What lies between
# them is padding, which holds anything and must be left alone.
Ranges = tuple[tuple[int, int], ...]


class SumSquares(Protocol):
    def __call__(self, flat: Tensor, ranges: Ranges) -> Tensor:
        """fp32 [ranges]: the sum of squares of each, which is not finite if an element is not."""


class AdamWKernel(Protocol):
    def __call__(
        self,
        master: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        half: Tensor | None,
        ranges: Ranges,
        settings: Sequence[AdamSettings | None],
        steps: Tensor,
        grad_divisor: Tensor,
        skip: Tensor,
    ) -> None:
        """One AdamW update of flat fp32 buffers with grad / grad_divisor, copied into `half`.

        A range whose settings are None is left alone. `steps` is fp32 [ranges] and already counts
        this update. `grad_divisor` and `skip` are fp32 scalars on the device; nothing changes
        where `skip` is 1. Neither is read by the host. `grad` holds anything afterwards.
        """


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation."""

    attention: Attention
    norm: Norm
    add_norm: AddNorm
    bias_dropout_add: BiasDropoutAdd
    bias_gelu: BiasGelu
    swiglu: Swiglu
    geglu: Geglu
    rope: Rope
    split_qkv: SplitQkv
    logit_statistics: LogitStatistics
    logit_gradients: LogitGradients
    fp8_cast: Fp8Cast
    swiglu_fp8_cast: SwigluFp8Cast
    add_fixed_point: AddFixedPoint
    sum_squares: SumSquares
    adamw: AdamWKernel
