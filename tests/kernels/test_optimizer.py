import pytest
import torch

from megazero.kernels import optimizer
from megazero.kernels.interface import AdamSettings
from tests.kernels.oracle import DEVICE, normal

LENGTH = 20_011
RANGES = ((3, 4), (4, 4), (7, 2048), (2050, 2100), (2100, 19_001), (19_003, LENGTH))
DECAYED = AdamSettings(0.1, 0.2, 0.9, 0.999, 1e-8)
SETTINGS = (DECAYED, DECAYED, AdamSettings(0.03, 0.0, 0.0, 0.95, 1e-3), None, DECAYED, DECAYED)
STEPS = (1, 0, 7, 0, 2, 5000)


def scalar(value):
    return torch.tensor(value, dtype=torch.float32, device=DEVICE)


def padded(values):
    """NaN between the ranges."""
    flat = torch.full_like(values, torch.nan)
    for start, stop in RANGES:
        flat[start:stop] = values[start:stop]
    return flat


def optimizer_state(dtype):
    master, grad, exp_avg, root = map(padded, normal(4, LENGTH))
    return [
        master,
        grad,
        exp_avg,
        root.square() + 0.1,
        None if dtype.itemsize == 4 else master.to(dtype),
    ]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_updates_as_pytorch_does(adamw, dtype):
    master, grad, exp_avg, exp_avg_sq, half = state = optimizer_state(dtype)
    expected = [x.double() for x in (master, exp_avg, exp_avg_sq)]
    for (start, stop), own, step in zip(RANGES, SETTINGS, STEPS, strict=True):
        if own is not None and stop > start:
            weight, mean, square = (x[start:stop] for x in expected)
            weight.grad = grad[start:stop].double() / 3
            betas = own.beta1, own.beta2
            plain = torch.optim.AdamW(
                [weight], own.learning_rate, betas, own.epsilon, own.weight_decay
            )
            plain.state[weight] = {
                "step": torch.tensor(step - 1.0),
                "exp_avg": mean,
                "exp_avg_sq": square,
            }
            plain.step()
    adamw(*state, RANGES, SETTINGS, scalar(STEPS), scalar(3), scalar(0))
    for actual, wanted in zip((master, exp_avg, exp_avg_sq), expected, strict=True):
        torch.testing.assert_close(actual.double(), wanted, rtol=1e-6, atol=1e-6, equal_nan=True)
    if half is not None:
        assert_same(half, master.to(dtype))


def assert_skips(adamw):
    state = optimizer_state(torch.bfloat16)
    state[1][100] = torch.inf
    before = [x.clone() for x in state]
    adamw(*state, RANGES, SETTINGS, scalar(STEPS), scalar(torch.nan), scalar(1))
    for index in (0, 2, 3, 4):
        assert_same(state[index], before[index])


def test_adamw_gives_each_range_its_own_update_and_leaves_the_rest(kernels, dtype):
    assert_updates_as_pytorch_does(kernels.adamw, dtype)


def test_a_skipped_step_changes_nothing(kernels):
    assert_skips(kernels.adamw)


def test_an_update_does_not_depend_on_where_an_element_lies(kernels):
    values = normal(4, 5000).abs()
    results = []
    for start in (0, 1001):
        state = torch.nn.functional.pad(values, (start, 0)).unbind()
        ranges = ((start, start + 5000),)
        kernels.adamw(*state, None, ranges, [DECAYED], scalar([3]), scalar(2), scalar(0))
        results.append(state[0][start:])
    torch.testing.assert_close(*results, rtol=3e-7, atol=1e-7)


def test_sums_of_squares_cover_each_range_and_no_padding(kernels, dtype):
    flat = padded(100 * normal(LENGTH, dtype=dtype))
    expected = torch.stack([flat[start:stop].double().square().sum() for start, stop in RANGES])
    torch.testing.assert_close(
        kernels.sum_squares(flat, RANGES), expected.float(), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_one_bad_element_spoils_its_own_sum(kernels, poison):
    flat = normal(LENGTH)
    flat[9000] = poison
    assert kernels.sum_squares(flat, RANGES).isfinite().tolist() == [1, 1, 1, 1, 0, 1]


@pytest.mark.parametrize("ranges", [(), ((0, 0), (0, 0))])
def test_a_shard_may_hold_nothing(kernels, ranges):
    empty, count = normal(0), len(ranges)
    rest = ranges, [DECAYED] * count, scalar([1] * count), scalar(1), scalar(0)
    kernels.adamw(empty, empty, empty, empty, None, *rest)
    assert kernels.sum_squares(empty, ranges).tolist() == [0] * count


def test_the_cpus_sum_of_squares_is_accurate_on_a_hundred_million_elements():
    piece = torch.rand(1_000_003)
    total = optimizer.sum_squares(piece.repeat(100), ((0, 100 * len(piece)),))
    assert total.item() == pytest.approx(100 * piece.double().square().sum().item(), rel=5e-7)
