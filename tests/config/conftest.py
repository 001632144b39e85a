import shlex

import pytest

from megazero import cli


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Runs a command in tmp_path, and returns its message: short, with status 2, and harmless."""
    monkeypatch.chdir(tmp_path)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(command):
        before = contents()
        status = cli.main(shlex.split(command))
        message = capsys.readouterr().err
        assert status == 2, message
        assert len(message) < 3000
        assert contents() == before
        return message

    return run
