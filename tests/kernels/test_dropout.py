"""The masks pass for independent draws. Each bound is six standard deviations."""

import pytest
import torch

from megazero.kernels.dropout import dropped
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.selection.backends import torch_kernels, triton_kernels
from megazero.sharding.randomness import derive
from tests.kernels.oracle import DEVICE, random_seeds


def standard_mask(rows, columns, rate):
    keys = derive(torch.tensor(7, dtype=torch.int32), torch.arange(rows))
    return (dropped(keys, columns, rate).float() - rate) / (rate * (1 - rate)) ** 0.5


def assert_centred(samples, dim):
    assert samples.sum(dim).abs().max() < 6 * samples.shape[dim] ** 0.5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_every_row_and_column_drops_its_share_and_none_follows_its_neighbours(rate):
    mask = standard_mask(2048, 4096, rate)
    assert_centred(mask.flatten(), 0)
    assert_centred(mask, 0)
    assert_centred(mask, 1)
    for lag in (1, 2, 3, 64):
        assert_centred(mask[:, lag:] * mask[:, :-lag], 1)
        assert_centred(mask[lag:] * mask[:-lag], 0)
    assert_centred((mask[1:, 1:] * mask[1:, :-1] * mask[:-1, 1:] * mask[:-1, :-1]).flatten(), 0)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_two_columns_and_no_two_rows_are_correlated(rate):
    for vectors in (standard_mask(30_000, 256, rate).T, standard_mask(256, 30_000, rate)):
        assert (vectors @ vectors.T).fill_diagonal_(0).abs().max() < 6 * 30_000**0.5


@pytest.mark.parametrize("rate", [1e-12, 0.1, 0.5, 0.999])
def test_both_backends_drop_the_same_elements(rate):
    ones, seeds = torch.ones(40, 300, device=DEVICE), random_seeds(40)
    first, second = (
        kernels.bias_dropout_add(ones, None, None, rate, seeds) == 0
        for kernels in (torch_kernels(), triton_kernels())
    )
    assert torch.equal(first, second)
    assert first.float().mean().item() == pytest.approx(rate, abs=0.03)


def test_both_backends_drop_the_same_attention_weights():
    # With these values, the output is the weights.
    value = torch.eye(64, device=DEVICE)[None, :, None].expand(1, 64, 2, 64)
    arguments = 0 * value, 0 * value, value, AttentionOptions(None, 0.4, random_seeds(1, 2))
    kept = triton_kernels().attention(*arguments) != 0
    assert torch.equal(kept, torch_kernels().attention(*arguments) != 0)
    assert kept.sum().item() == pytest.approx(0.6 * 64 * 65, rel=0.08)
    assert not torch.equal(kept[:, :, 0], kept[:, :, 1])
