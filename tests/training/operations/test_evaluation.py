"""`megazero evaluate`, and validation during training, against transformers."""

import functools
import shutil
import signal

import pytest
import torch
import transformers

from megazero import cli
from megazero.pipeline.engine import PipelineEngine
from tests.data.helpers import read_dataset
from tests.metrics.runs import tensorboard_scalars
from tests.training.operations import runs
from tests.training.operations.runs import RUN, held, metrics, snapshot, start

TRAIN = f"{RUN} --seq-length 7 --init-method-std 0.3 --save-interval 5 --valid-data-path d"
EVALUATE = "--load run --valid-data-path c d --metrics-file result.jsonl"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "work"
    runs.write_datasets(folder)
    start(folder, TRAIN)
    assert cli.main(["export", "--load", f"{folder}/run", "--to", f"{folder}/exported"]) == 0
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "work")


def transformers_losses(model_folder, folder, names, length=7):
    """Each token but a dataset's first is predicted once, in consecutive windows."""
    model, sums = transformers.AutoModelForCausalLM.from_pretrained(model_folder).eval(), {}
    for name in names:
        tokens = torch.tensor([t for document in read_dataset(folder / name) for t in document])
        windows = [tokens[at : at + length + 1] for at in range(0, len(tokens) - 1, length)]
        with torch.no_grad():
            logits = torch.cat([model(window[None, :-1]).logits[0] for window in windows])
        loss = torch.nn.functional.cross_entropy(logits.double(), tokens[1:], reduction="sum")
        sums[name] = loss.item(), len(tokens) - 1
    total, count = map(sum, zip(*sums.values(), strict=True))
    return total / count, {name: loss / count for name, (loss, count) in sums.items()}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (3, "--zero-stage 3 --micro-batch-size 2"),  # 29 and 13 samples, in batches of 6.
        (4, "--tp 2 --pp 2 --sequence-parallel --micro-batch-size 2"),
    ],
)
def test_evaluate_gives_transformers_loss(folder, ranks, layout):
    for name in ("a.bin", "b.idx"):  # The training data is not needed.
        (folder / name).unlink()
    before = snapshot(folder)
    output = start(folder, f"{EVALUATE} {layout}", ranks=ranks, command="evaluate").output
    overall, each = transformers_losses(folder / "exported", folder, "cd")
    assert metrics(folder, "result.jsonl") == [
        {
            "iteration": 10,
            "validation_loss": pytest.approx(overall, abs=1e-5),
            "validation_losses": pytest.approx(each, abs=1e-5),
        }
    ]
    assert snapshot(folder).keys() - before.keys() == {"result.jsonl"}
    assert snapshot(folder).items() >= before.items()
    assert "dataset: c" in output and "dataset: d" in output and "no effect" not in output


def test_evaluate_says_that_it_reads_more_than_eval_iters(folder):
    output = start(folder, f"{EVALUATE} --eval-iters 1", command="evaluate").output
    assert "--eval-iters has no effect on an evaluation" in output


def test_skip_train_on_the_training_command_changes_nothing_of_the_run(folder):
    before, lines = snapshot(folder / "run"), metrics(folder)
    outcome = start(folder, f"{TRAIN} --skip-train --ckpt-step 5 --test-data-path c")
    start(folder, "--load run/iter_0000005 --metrics-file result.jsonl", command="evaluate")
    *kept, added = metrics(folder)
    assert kept == lines and snapshot(folder / "run") == before and not outcome.steps
    assert (added["iteration"], [*added["validation_losses"]]) == (5, ["d"]) and added["test_loss"]
    (result,) = metrics(folder, "result.jsonl")
    assert result["validation_loss"] == pytest.approx(added["validation_loss"], abs=1e-6)


def test_an_imported_model_is_evaluated_without_its_source(folder):
    rope = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0, "rope_type": "llama3"}
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=16,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.5,
        rope_scaling=rope | {"original_max_position_embeddings": 16},
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    expected, _ = transformers_losses(folder / "llama", folder, "cd", length=30)
    model = "--init-from-hf llama --tokenizer-type NullTokenizer --seq-length 30"
    start(folder, EVALUATE.replace("--load run", model), command="evaluate")
    frozen = "--lr 0 --train-iters 1 --micro-batch-size 1 --train-data-path a --save imported"
    start(folder, f"{model} {frozen}")
    shutil.rmtree(folder / "llama")
    start(folder, f"{EVALUATE} --load imported", command="evaluate")
    losses = runs.column(folder, "validation_loss", "result.jsonl")
    assert losses == pytest.approx([expected] * 2, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--valid-data-path c", "--load is required"),
        ("--load rnu --valid-data-path c", "--load rnu holds no checkpoint"),
        ("--load run --ckpt-step 7", "the nearest are 5, 10"),
        ("--load run --data-path c --split 1,0,0", "nothing to evaluate"),
        ("--load run --data-path c --split 1e6,1,0", "has 0 tokens"),
        ("--load run --valid-data-path e", "e.idx does not exist"),
        ("--load run --num-layers 1", "--num-layers is 1; the checkpoint has 2"),
        ("--load run --seq-lenght 4", "did you mean --seq-length"),
    ],
)
def test_a_wrong_evaluation_is_refused(folder, flags, message):
    assert message in start(folder, flags, command="evaluate", status=2).output


def test_full_validation_and_the_final_losses_reach_the_file_and_the_trackers(folder):
    flags = f"{TRAIN} --ckpt-step 5 --valid-data-path c d --test-data-path b --eval-iters 1"
    flags += " --full-validation --eval-interval 5 --tensorboard-dir board"
    start(folder, flags)
    overall, each = transformers_losses(folder / "exported", folder, "cd")
    lines, scalars = metrics(folder), tensorboard_scalars(folder / "board")
    assert [line["iteration"] for line in lines] == list(range(1, 11))
    assert lines[-1]["validation_losses"] == pytest.approx(each, abs=1e-5)
    assert lines[-1]["final_validation_loss"] == pytest.approx(overall, abs=1e-5)
    assert scalars["lm loss validation/c"] == {10: pytest.approx(each["c"], abs=1e-5)}
    assert scalars["final/lm loss validation"] == {10: pytest.approx(overall, abs=1e-5)}
    assert scalars["final/lm loss test"] == {10: pytest.approx(lines[-1]["test_loss"])}
    start(folder, flags)  # A requeue of the finished run.
    assert metrics(folder) == lines


def test_each_of_several_validation_sets_gets_the_loss_that_it_has_alone(folder):
    flags = f"{TRAIN} --ckpt-step 5 --eval-iters 2 --eval-interval 2"
    found = {}
    for names in ("c", "d", "1 c 9 d --multiple-validation-sets"):
        own = f"--save {len(found)} --metrics-file {len(found)}.jsonl"
        start(folder, f"{flags} {own} --valid-data-path {names}")
        found[names] = metrics(folder, f"{len(found)}.jsonl")[::2]
    for c, d, both in zip(*found.values(), strict=True):
        assert both["validation_losses"] == {"c": c["validation_loss"], "d": d["validation_loss"]}
        assert both["validation_loss"] == pytest.approx(sum(both["validation_losses"].values()) / 2)


def signal_in_an_evaluation():
    evaluate, send = PipelineEngine.evaluate, functools.partial(runs.send, signal.SIGTERM)

    def hooked(engine, batches):
        runs.record(evaluated=True)
        send(None)
        return evaluate(engine, batches)

    PipelineEngine.evaluate = hooked


@pytest.mark.parametrize(("flags", "saved"), [("--eval-interval 7", 7), ("", 10)])
def test_a_signal_does_not_wait_for_a_long_evaluation(folder, flags, saved):
    flags = f"{TRAIN} --ckpt-step 5 --full-validation {flags}"
    outcome = start(folder, flags, hook=(signal_in_an_evaluation,))
    assert held(folder / "run") == [5, saved]
    assert sum("evaluated" in event for event in outcome.events) == 1
    assert "validation loss" not in outcome.output
    start(folder, flags)
    assert "final_validation_loss" in metrics(folder)[-1]


def test_a_result_is_not_joined_to_a_torn_line(folder):
    lines = metrics(folder)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 11, "lo')
    start(folder, "--load run --metrics-file metrics.jsonl", command="evaluate")
    *kept, added = metrics(folder)
    assert kept == lines and added["iteration"] == 10
