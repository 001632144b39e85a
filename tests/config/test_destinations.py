"""A URL or an unset variable never becomes a local folder, and W&B gets a name that it takes."""

import re

import pytest
import torch

import megazero
from megazero import cli
from megazero.errors import UsageError
from tests.config.runs import BASE_FLAGS, config, parse, refusal
from tests.data.helpers import json_lines, read_dataset
from tests.ranks import run_ranks

PRETRAIN = f"pretrain {BASE_FLAGS}"
PREPROCESS = "preprocess --input a.jsonl --tokenizer-type NullTokenizer --vocab-size 9"
PLAN = f"plan {BASE_FLAGS} --global-batch-size 2 --gpus 1 --gpu h200"


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UNSET", raising=False)
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("BUCKET", "s3://bucket")
    monkeypatch.setenv("WANDB_MODE", "offline")
    (tmp_path / "a.jsonl").write_text(json_lines(["1 2 3"]))


@pytest.mark.parametrize(
    "command",
    [
        f"{PRETRAIN} --save",
        f"{PRETRAIN} --save run --load",
        f"{PRETRAIN} --save run --pretrained-checkpoint",
        f"{PRETRAIN} --save run --tensorboard-dir",
        f"{PRETRAIN} --metrics-file",
        f"{PRETRAIN} --data-cache-path",
        f"{PRETRAIN} --wandb-project p --wandb-save-dir",
        f"{PREPROCESS} --output-prefix",
        f"{PLAN} --output",
        f"{PLAN} --svg",
        "train-tokenizer --input a.jsonl --output",
        "export --load run --to",
        "export --to model --load",
        "generate --load",
    ],
    ids=lambda command: f"{command.split()[0]} {command.split()[-1]}",
)
def test_every_destination_refuses_a_url_and_an_unset_variable(command, refused):
    flag = command.split()[-1]
    url, unset = refused(f"{command} s3://bucket/run"), refused(f"{command} $UNSET/run")
    assert flag in url
    assert re.search("s3://bucket/run_? is a URL", url)  # A prefix is shown as it starts a name.
    assert flag in unset
    assert re.search(r"\$UNSET/run_? has \$UNSET, which is not set", unset)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("gs://bucket/run", "is a URL"),
        ("https://example.invalid/run", "is a URL"),
        ("simplecache::s3://bucket/run", "is a URL"),
        ("s3:/bucket/run", "is a URL"),
        ("$BUCKET/run", "s3://bucket/run is a URL"),
        ("$UNSET/run", "has $UNSET, which is not set"),
        ("runs/${UNSET}", "has ${UNSET}, which is not set"),
        ("${UNSET:-runs}/a", "has ${UNSET:-runs}, which only a shell expands"),
        ("runs/$(date)", "has $(date), which only a shell expands"),
        ("~no-such-user/run", "starts with ~no-such-user, which is no user's home"),
    ],
)
def test_a_path_that_a_file_cannot_mean_is_refused(path, problem, refused, tmp_path):
    (tmp_path / "run.yaml").write_text(f"save: {path}")
    assert problem in refused(f"{PRETRAIN} --config run.yaml")


@pytest.mark.parametrize("path", ["run:1/a", "runs/12:30/a", "./s3://a", "a~b", "cost$", "ü/a b"])
def test_an_odd_local_name_is_taken(path):
    run = parse(f"--save '{path}'")
    assert (run.config.checkpoint.save, run.notices) == (path, ())


def test_a_run_that_already_lies_under_such_a_name_goes_on(tmp_path):
    (tmp_path / "s3:/bucket/run").mkdir(parents=True)
    run = parse("--save s3://bucket/run --load s3://bucket/run")
    assert run.config.checkpoint.load == "s3://bucket/run"
    assert run.notices == (f"--save is taken literally, as {tmp_path}/s3:/bucket/run exists",)


@pytest.mark.parametrize("prefix", ["b", "b/", ""])
def test_a_tool_expands_a_variable_and_keeps_a_closing_slash(prefix, tmp_path):
    assert cli.main(f"{PREPROCESS} --output-prefix $SCRATCH/{prefix}".split()) == 0
    assert read_dataset(tmp_path / f"scratch/{prefix}_text_document") == [[1, 2, 3]]


def engine_refusals(folder):
    messages, settings = [], {"train_batch_size": 1, "optimizer": {"type": "SGD"}}
    engine, *_ = megazero.initialize(model=torch.nn.Linear(2, 2), config=settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for call in (engine.save_checkpoint, engine.load_checkpoint):
            with pytest.raises(UsageError) as caught:
                call("s3://bucket/run")
            messages.append(str(caught.value))
    return messages


def test_the_engine_refuses_a_url(tmp_path):
    ((saving, loading),) = run_ranks(1, engine_refusals, tmp_path)
    assert "save_dir s3://bucket/run is a URL" in saving
    assert "load_dir s3://bucket/run is a URL" in loading
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--wandb-project team/project", "use --wandb-entity team --wandb-project project"),
        ("--wandb-project a/b/c", "use another name"),
        ("--wandb-project lr:3e-4", "has :, and W&B takes none of"),
        (f"--wandb-project {'p' * 129}", "W&B's limit is 128"),
        ("--wandb-project p --wandb-entity team/project", "give the name of a team or a user"),
    ],
    ids=["team", "slashes", "colon", "long", "entity"],
)
def test_a_name_that_wandb_never_takes_is_refused_at_once(flags, advice, refused):
    assert advice in refused(f"{PRETRAIN} --save run {flags}")


@pytest.mark.parametrize("name", [*(f"a{c}b" for c in "/\\#?%: .,-_+@é"), "p" * 128, "p" * 129])
def test_a_project_is_refused_exactly_if_wandbs_client_refuses_it(name):
    wandb = pytest.importorskip("wandb")
    try:
        wandb.Settings(project=name)
    except (wandb.errors.UsageError, ValueError):
        assert "--wandb-project" in refusal(f"--wandb-project '{name}'")
    else:
        assert config(f"--wandb-project '{name}'").logging.wandb_project == name
