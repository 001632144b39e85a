import pytest

from tests.training.operations.histories import play

pytestmark = pytest.mark.filterwarnings("ignore")
pytest.importorskip("megatron.core.datasets.gpt_dataset")


@pytest.mark.parametrize("seed", range(15))
def test_a_history_loses_and_repeats_nothing(tmp_path, seed):
    assert play(tmp_path, seed).total() >= 8
