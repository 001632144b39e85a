"""The real W&B client: offline, against a stand-in server, and with no server at all."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from megazero.config.parse import parse_run
from megazero.training.trainer import Trainer
from tests.metrics.runs import TINY, lines_with, metrics, run, tensorboard_scalars
from tests.metrics.wandb_tools import Server, local_only, stored_runs
from tests.ranks import free_port

pytestmark = pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")

PROJECT = "--wandb-project tests"
NAMES = {
    "loss": "lm loss",
    "grad_norm": "grad-norm",
    "learning_rate": "learning-rate",
    "consumed_samples": "samples vs steps",
    "step_seconds": "iteration-time",
    "tokens_per_second": "tokens-per-second",
    "peak_memory_bytes": "mem-max-allocated-bytes",
    "validation_loss": "lm loss validation",
    "iteration": "iteration",
}


def assert_same_numbers(rows, lines):
    rows = [row for row in rows if "lm loss" in row]
    theirs = [{key: row[name] for key, name in NAMES.items() if name in row} for row in rows]
    assert theirs == [{key: line[key] for key in NAMES if key in line} for line in lines]


def test_one_run_goes_on_across_a_restart_in_another_layout(tmp_path):
    flags = (
        f"{PROJECT} --wandb-exp-name first --wandb-entity team --wandb-save-dir client "
        "--train-iters 8 --save saved --load saved --save-interval 5 --eval-iters 1 "
        "--eval-interval 4 --log-layer-grad-norms --tensorboard-dir board"
    )
    environment = local_only(tmp_path, free_port(), WANDB_MODE="offline")
    run(tmp_path, f"{flags} --pp 2 --zero-stage 1", 4, environment=environment)
    before = metrics(tmp_path)
    shutil.rmtree(tmp_path / "saved" / "iter_0000008")  # As if it had crashed before that save.
    (tmp_path / "saved" / "latest_checkpointed_iteration.txt").write_text("5")
    output = run(tmp_path, flags, environment=environment)
    after = metrics(tmp_path)

    first, second = stored_runs(tmp_path / "client")  # One for each start, not for each rank.
    assert first.run.run_id == second.run.run_id
    named = first.run.project, first.run.display_name, first.run.entity
    assert named == ("tests", "first", "team")
    assert first.axes["*"] == second.axes["*"] == "iteration"
    assert first.exit_codes == second.exit_codes == [0]
    assert "W&B" not in output

    assert [line["iteration"] for line in after] == list(range(1, 9))
    assert after[:5] == before[:5]
    assert_same_numbers(first.rows, before)
    assert_same_numbers(second.rows, after[5:])

    assert parse_run(f"{TINY} {flags}".split()).settings.items() <= second.config.items()
    layouts = [stored.config["topology"] for stored in (first, second)]
    assert [(layout["pipeline"], layout["data"]) for layout in layouts] == [(2, 2), (1, 1)]

    expected = {}
    for row in first.rows + second.rows:
        for name in row.keys() - {"iteration"}:
            if not name.startswith("_"):
                expected.setdefault(name, {})[row["iteration"]] = pytest.approx(row[name])
    board = tensorboard_scalars(tmp_path / "board")
    assert {name: x for name, x in board.items() if not name.endswith(" vs samples")} == expected
    assert {"time/waiting", "grad-norm/layers.1", "throughput"} <= expected.keys()


def test_replayed_steps_reach_the_server(tmp_path):
    flags = f"{PROJECT} --load saved --train-iters 8"
    with Server() as server:
        environment = local_only(tmp_path, server.server_port)
        run(tmp_path, f"{flags} --save saved --save-interval 5", environment=environment)
        shutil.rmtree(tmp_path / "saved" / "iter_0000008")
        (tmp_path / "saved" / "latest_checkpointed_iteration.txt").write_text("5")
        output = run(tmp_path, flags, environment=environment)
    assert len(server.ids) == 1
    assert [row["iteration"] for row in server.rows] == [*range(1, 9), 6, 7, 8]
    assert [row["_step"] for row in server.rows] == list(range(11))
    assert_same_numbers(server.rows[8:], metrics(tmp_path)[5:])
    (notice,) = lines_with("W&B", output)
    assert notice.endswith(f"/team/tests/runs/{server.ids.pop()}")


SAVED = f"{PROJECT} --save saved --load saved --train-iters 8 --exit-interval 2"


def test_a_rewind_happens_once_though_a_requeue_keeps_the_variable(tmp_path):
    with Server() as server:
        environment = local_only(tmp_path, server.server_port)
        run(tmp_path, SAVED, environment=environment)
        (name,) = server.ids
        environment |= {"WANDB_RESUME_FROM": f"{name}?_step=0", "WANDB_RESUME": "allow"}
        run(tmp_path, SAVED, environment=environment)
        output = run(tmp_path, SAVED, environment=environment)
    assert (server.ids, server.rewinds) == ({name}, [(name, 0)])
    assert [row["iteration"] for row in server.rows] == [1, 3, 4, 5, 6]
    assert [row["_step"] for row in server.rows] == list(range(5))
    assert "an earlier start has applied WANDB_RESUME_FROM" in output


def test_a_fork_gets_an_id_of_its_own_which_later_starts_keep(tmp_path):
    with Server() as server:
        environment = local_only(tmp_path, server.server_port, WANDB_RUN_ID="parent")
        forking = environment | {"WANDB_FORK_FROM": "parent?_step=7"}
        for variables in (forking, forking, environment):
            run(tmp_path, SAVED, environment=variables)
    assert server.forks == [("parent", 7)]
    assert len(server.ids) == 1 and "parent" not in server.ids
    assert [(row["iteration"], row["_step"]) for row in server.rows] == [
        (iteration, iteration + 7) for iteration in range(1, 7)
    ]


def test_a_rewind_that_cannot_reach_the_server_waits_for_the_next_start(tmp_path):
    with Server() as server:
        environment = local_only(tmp_path, server.server_port, WANDB_RESUME_FROM="old?_step=3")
        output = run(tmp_path, SAVED, environment=environment | {"WANDB_API_KEY": ""})
        run(tmp_path, SAVED, environment=environment)
    assert "WANDB_RESUME_FROM waits for the next start" in output
    (stored,) = stored_runs(tmp_path)
    assert stored.run.run_id == "old" and not stored.run.HasField("branch_point")
    assert server.rewinds == [("old", 3)]


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"WANDB_TAGS": "x" * 99, "WANDB_RUN_ID": "a/b"}, ["WANDB_TAGS", "the id 'a/b'"]),
        ({"WANDB_CONFIG_PATHS": "absent.yaml", "WANDB_MODE": "offline"}, ["WANDB_CONFIG_PATHS"]),
        ({"WANDB_FORK_FROM": "parent?iteration=3"}, ["is not of the form RUN_ID?_step=N"]),
    ],
    ids=["invalid", "absent", "malformed"],
)
def test_settings_that_the_client_refuses_cost_no_numbers(tmp_path, variables, named):
    with Server() as server:
        environment = local_only(tmp_path, server.server_port, **variables)
        output = run(tmp_path, PROJECT, environment=environment)
    assert all(words in output for words in [*named, "wandb sync"])
    (stored,) = stored_runs(tmp_path)
    assert stored.run.project == "tests"
    assert_same_numbers(stored.rows, metrics(tmp_path))


def test_wandb_sync_joins_offline_starts(tmp_path):
    with Server() as server:
        environment = local_only(tmp_path, server.server_port)
        for _ in range(2):
            run(tmp_path, SAVED, environment=environment | {"WANDB_MODE": "offline"})
        for folder in sorted(tmp_path.rglob("offline-run-*")):
            words = [sys.executable, "-m", "wandb", "sync", folder]
            subprocess.run(words, env=os.environ | environment, check=True, timeout=100)
    assert len(server.ids) == 1
    assert [row["_step"] for row in server.rows] == list(range(4))
    assert_same_numbers(server.rows, metrics(tmp_path))


@pytest.mark.parametrize("trouble", ["logged out", "down", "hanging"])
def test_without_a_server_the_numbers_are_kept_offline(tmp_path, trouble):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if trouble == "hanging":
            port.listen()
        environment = local_only(tmp_path, port.getsockname()[1], WANDB_FINISH_TIMEOUT="1")
        if trouble == "logged out":
            environment["WANDB_API_KEY"] = ""
        output = run(tmp_path, PROJECT, environment=environment)
    (notice,) = lines_with("W&B", output)
    assert "cannot log online" in notice and "wandb sync" in notice
    assert ("API key" in notice) == (trouble == "logged out")
    assert output.index("iteration        4/") < output.index(notice)  # Training did not wait.
    (stored,) = stored_runs(tmp_path)
    assert_same_numbers(stored.rows, metrics(tmp_path))


def test_a_server_that_fails_in_mid_run_costs_no_numbers(tmp_path):
    with Server() as server:
        server.takes_rows = False
        environment = local_only(tmp_path, server.server_port, WANDB_FINISH_TIMEOUT="1")
        output = run(tmp_path, PROJECT, environment=environment)
    assert len(lines_with("wandb sync", output)) == 1
    (stored,) = stored_runs(tmp_path, "run-*")
    assert_same_numbers(stored.rows, metrics(tmp_path))


def die_in_the_third_step():
    step = Trainer.step

    def dying(trainer, *args):
        if trainer.progress.iteration == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(trainer, *args)

    Trainer.step = dying


def test_a_killed_rank_leaves_its_numbers_and_a_failed_run(tmp_path):
    environment = local_only(tmp_path, free_port(), WANDB_MODE="offline")
    with pytest.raises(AssertionError, match="rank 0 died"):
        run(tmp_path, PROJECT, prepare=die_in_the_third_step, environment=environment)
    deadline = time.monotonic() + 60
    while not any(path.stat().st_size > 7 for path in tmp_path.rglob("*.wandb")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    (stored,) = stored_runs(tmp_path)
    assert stored.exit_codes == [1]
    assert len(stored.rows) == 2
    assert_same_numbers(stored.rows, metrics(tmp_path))


@pytest.mark.parametrize(
    ("package", "message"),
    [
        ("raise ModuleNotFoundError(name='wandb')", "the wandb package is not installed"),
        ("import os; os._exit(3)", "its client"),
    ],
    ids=["absent", "crashing"],
)
def test_a_broken_client_is_said_once(tmp_path, package, message):
    (tmp_path / "wandb.py").write_text(package)
    environment = local_only(tmp_path, free_port(), PYTHONPATH=str(tmp_path))
    output = run(tmp_path, f"{PROJECT} --train-iters 30", environment=environment)
    (notice,) = lines_with("W&B", output)
    assert message in notice
    assert len(metrics(tmp_path)) == 30
