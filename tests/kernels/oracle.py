"""Each operation written from its definition, in fp64, and the comparison with it."""

import torch

from megazero.kernels.dropout import dropped
from megazero.sharding.randomness import derive, mix

# Where there is a GPU, the tests run the compiled kernels on it.
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# Of a tensor's largest element. In 16 bits this is two units in its last place.
TOLERANCE = {torch.float32: 5e-6, torch.bfloat16: 2**-6, torch.float16: 2**-9}


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def random_seeds(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32).to(DEVICE)


def starts_of(*samples):
    """From each sample's document lengths."""
    rows = [[sum(sizes[:i]) for i, n in enumerate(sizes) for _ in range(n)] for sizes in samples]
    return torch.tensor(rows, dtype=torch.int32, device=DEVICE)


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    bound = TOLERANCE[actual.dtype] * max(expected.abs().max().item(), 0.5)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=bound)


def with_gradients(function, *args, wide=False):
    """The outputs, then the gradients of the floating-point arguments."""
    leaves = {
        index: (x.double() if wide else x).detach().requires_grad_()
        for index, x in enumerate(args)
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    outputs = function(*(leaves.get(index, x) for index, x in enumerate(args)))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16, which every type holds exactly.
    grads = [(torch.randint(-32, 33, y.shape, generator=generator) / 16).to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, list(leaves.values()), grads)]


def assert_matches(function, definition, *args):
    actual = with_gradients(function, *args)
    assert actual[0].dtype == args[0].dtype
    for got, expected in zip(actual, with_gradients(definition, *args, wide=True), strict=True):
        assert_near(got, expected)


def attention(query, key, value, options):
    starts, dropout, seeds, window, scale, softcap, first_key = options
    (_, queries, heads, size), length = query.shape, key.shape[1]
    key, value = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (key, value))
    scores = torch.einsum("bqhc,bkhc->bhqk", query, key) * (scale or size**-0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    position = torch.arange(length, device=query.device)
    last = position[-queries:]
    hidden = position > last[:, None]
    if window:
        hidden = hidden | (last[:, None] - position >= window)
    if starts is not None:
        hidden = hidden | (position < starts[:, None, -queries:, None])
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    if dropout:
        gone = dropped(derive(seeds[..., None], first_key + last), length, dropout, first_key)
        weights = weights * ~gone / (1 - dropout)
    return torch.einsum("bhqk,bkhc->bqhc", weights, value)


def norm(x, weight, bias, epsilon, rms):
    x = x if rms else x - x.mean(-1, keepdim=True)
    y = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight
    return y if bias is None else y + bias


def add_norm(x, residual, weight, bias, epsilon, rms, next_bias, copy):
    total = x if residual is None else x + residual
    stream = total if next_bias is None else total + next_bias
    return norm(total, weight, bias, epsilon, rms), stream


def bias_dropout_add(x, bias, residual, dropout, seeds):
    x = x if bias is None else x + bias
    if dropout:
        x = x * ~dropped(mix(seeds), x.shape[-1], dropout) / (1 - dropout)
    return x if residual is None else x + residual


def bias_gelu(x, bias, tanh):
    x = x if bias is None else x + bias
    if tanh:
        return x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return x * torch.special.ndtr(x)


def swiglu(x):
    gate, up = x.chunk(2, dim=-1)
    return gate * gate.sigmoid() * up


def geglu(x, form):
    gate, up = x.chunk(2, dim=-1)
    if form == "quick":
        return gate * (1.702 * gate).sigmoid() * up
    return bias_gelu(gate, None, form == "tanh") * up


def rope(x, cos, sin, interleaved):
    pair = torch.arange(cos.shape[-1], device=x.device)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    turn = torch.complex(cos.double(), sin.double()).unsqueeze(2)
    turned = torch.complex(x[..., real], x[..., imaginary]) * turn
    return x.index_copy(-1, real, turned.real).index_copy(-1, imaginary, turned.imag)


def split_qkv(qkv, kv_heads, rotary, interleaved):
    query, key, value = qkv[:, :, : -2 * kv_heads], *qkv[:, :, -2 * kv_heads :].chunk(2, dim=2)
    if rotary is None:
        return query, key, value
    return rope(query, *rotary, interleaved), rope(key, *rotary, interleaved), value
