import pytest
import torch
import torch.nn.functional as F

from megazero.kernels import cross_entropy
from tests.kernels.oracle import DEVICE, assert_near, normal


@pytest.mark.parametrize(
    ("vocabulary", "width", "ranks"), [(101, 101, 1), (1025, 1152, 1), (8300, 4224, 2), (5, 4, 3)]
)
def test_shards_give_pytorchs_loss_and_gradient(kernels, dtype, vocabulary, width, ranks):
    logits = 4 * normal(7, ranks * width, dtype=dtype) + 50
    logits[:, vocabulary:] = torch.nan  # Padding may hold anything.
    targets = torch.randint(vocabulary, (7,)).to(DEVICE)
    targets[:2] = torch.tensor([0, vocabulary - 1])
    weights = torch.tensor([1, 2, 0, 1, 0.5, 1, 1], device=DEVICE)
    real = logits[:, :vocabulary].double().requires_grad_()
    losses = F.cross_entropy(real, targets, reduction="none")
    losses.backward(weights.double())

    shards = [
        (shard, targets - rank * width, max(0, min(width, vocabulary - rank * width)))
        for rank, shard in enumerate(logits.split(width, dim=1))
    ]
    sums, target_logits = torch.stack([kernels.logit_statistics(*s) for s in shards]).unbind(1)
    log_sum_exp = sums.logsumexp(0)
    assert_near(log_sum_exp, real.logsumexp(1))
    assert_near(log_sum_exp - target_logits.sum(0), losses)
    for shard in shards:
        kernels.logit_gradients(*shard, log_sum_exp, weights)
    assert_near(logits[:, :vocabulary], real.grad)
    assert (logits[:, vocabulary:] == 0).all()


def test_a_logit_that_is_not_finite_reaches_the_loss(kernels):
    logits = normal(3, 50)
    logits[0, 7], logits[1, 7], logits[2, 7] = torch.nan, torch.inf, -torch.inf
    targets = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    finite = kernels.logit_statistics(logits, targets, 50)[0].isfinite()
    assert finite.tolist() == [False, False, True]


def test_rows_in_several_blocks_give_the_same_result(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_BLOCK", 100)
    logits, targets = torch.randn(11, 30), torch.arange(11)
    expected = logits.double().softmax(1) - F.one_hot(targets, 30)
    log_sum_exp, _ = cross_entropy.logit_statistics(logits, targets, 30)
    cross_entropy.logit_gradients(logits, targets, 30, log_sum_exp, torch.ones(11))
    assert_near(logits, expected)
