import pytest

from tests.metrics.runs import COUNTING, write_counting


@pytest.fixture
def flags(tmp_path):
    """A small GPT on short documents. Runs share these sizes, and so Triton's compiled kernels."""
    write_counting(tmp_path)
    return (
        "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --lr 1e-3 "
        "--micro-batch-size 2 --global-batch-size 8 --train-iters 3 --eval-iters 1 "
        "--log-interval 1 " + COUNTING.replace("counting", str(tmp_path / "counting"))
    )
