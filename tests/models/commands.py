"""megazero's commands in a folder, on real ranks."""

import contextlib
import io
import json
import os
import shlex

from megazero import cli
from tests.ranks import run_ranks

STEP = "--seq-length 12 --micro-batch-size 2 --global-batch-size 4 --train-iters 1 --eval-iters 0"


def _commands(folder, lines):
    os.chdir(folder)
    outcomes = []
    for line in lines:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            outcomes.append((cli.main(shlex.split(line)), out.getvalue()))
    return outcomes


def run(folder, *lines, ranks=1, status=0):
    """The output of all. Several commands on one rank share a process; the last has `status`."""
    results = run_ranks(ranks, _commands, folder, lines)
    output = "".join(text for outcomes in results for _, text in outcomes)
    for outcomes in results:
        assert [ended for ended, _ in outcomes] == [0] * (len(lines) - 1) + [status], output
    return output


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
