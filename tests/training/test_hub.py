"""A job asks the Hub once on each node, at one revision, and a resumed job asks it nothing."""

import io
import json
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout

import pytest
import tokenizers

from megazero import cli
from megazero.config import hub as hub_client
from tests.metrics.runs import metrics, run, write_counting
from tests.ranks import run_ranks
from tests.training.hub import NAME, serving

FLAGS = (
    f"pretrain --init-from-hf {NAME} --data-path counting --seq-length 8 --micro-batch-size 1 "
    "--global-batch-size 2 --train-iters 3 --lr 0.01 --eval-iters 0 --save run --load run "
    "--exit-interval 1 --metrics-file metrics.jsonl"
)


def export(folder):
    return cli.main(["export", "--load", f"{folder}/saved", "--to", f"{folder}/model"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A small GPT-2. With an index of weights, one file is asked for in vain."""
    folder = tmp_path_factory.mktemp("model")
    run(folder, "--train-iters 1 --save saved")
    assert run_ranks(1, export, folder) == [0]
    words = tokenizers.models.WordLevel({str(n): n for n in range(100)} | {"</s>": 100}, "0")
    return {
        "config.json": (folder / "model/config.json").read_bytes(),
        "shard.safetensors": (folder / "model/model.safetensors").read_bytes(),
        "model.safetensors.index.json": b'{"weight_map": {"all": "shard.safetensors"}}',
        "tokenizer.json": tokenizers.Tokenizer(words).to_str().encode(),
    }


@pytest.fixture
def hub(files, tmp_path):
    write_counting(tmp_path)
    with serving() as server:
        server.publish(files)
        yield server


def pretrain_on(nodes, folder, url, fresh_seconds):
    """Each of the `nodes`, by rank, has its own cache and temporary folder."""
    assert "huggingface_hub" not in sys.modules  # It reads the variables as it loads.
    node = folder / nodes[int(os.environ["RANK"])]
    node.mkdir(exist_ok=True)
    tempfile.tempdir, hub_client._FRESH_SECONDS = str(node), fresh_seconds
    os.environ |= {"HF_ENDPOINT": url, "HF_HOME": str(node), "HF_HUB_CACHE": str(node)}
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    os.chdir(folder)
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        return cli.main(FLAGS.split()), output.getvalue()


def pretrain(hub, folder, nodes, *, status=0, fresh_seconds=3600):
    hub.requests.clear()
    outcomes = run_ranks(len(nodes), pretrain_on, nodes, folder, hub.url, fresh_seconds)
    statuses, outputs = zip(*outcomes, strict=True)
    assert set(statuses) == {status}, outputs
    return "".join(outputs)


def test_a_node_asks_once_at_one_revision_and_a_resume_never(hub, files, tmp_path):
    (first,) = hub.revisions
    hub.after_download = lambda: hub.publish(dict.fromkeys(files, b"newer, and of no use"))
    pretrain(hub, tmp_path, "aa")
    assert len(hub.requests) == len(set(hub.requests))
    assert all(first in request for request in hub.requests if "/config.json" not in request)
    manifest = json.loads((tmp_path / "run/iter_0000001/manifest.json").read_text())
    assert manifest["metadata"]["hub"][NAME]["revision"] == first

    output = pretrain(hub, tmp_path, "bc")  # Nodes with empty caches.
    assert "resumed at iteration 1" in output
    assert "is not the checkpoint's" not in output
    assert hub.requests == []

    (tmp_path / "run/iter_0000002/hub/config.json").write_text("{}")
    assert "falling back" in pretrain(hub, tmp_path, "d")
    assert hub.requests == []
    assert metrics(tmp_path)[-1]["iteration"] == 2


def test_nodes_that_were_told_of_different_revisions_are_refused_until_they_ask_again(
    hub, tmp_path
):
    hub.restless = True
    assert f"the Hub's revision of {NAME} is " in pretrain(hub, tmp_path, "ab", status=2)
    hub.restless = False
    pretrain(hub, tmp_path, "ab", fresh_seconds=0)
