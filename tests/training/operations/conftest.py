import pytest

from tests.training.operations.runs import write_datasets


@pytest.fixture
def folder(tmp_path):
    """The working folder of a run, with the datasets in it."""
    write_datasets(tmp_path / "work")
    return tmp_path / "work"
