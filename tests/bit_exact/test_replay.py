"""`megazero replay` passes a sound run in any layout, and finds where another went wrong."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from megazero import cli
from megazero.bit_exact.engine import BitExactEngine
from megazero.training.trainer import Trainer
from megazero.zero.fixed_point import FixedPointGrads
from tests.bit_exact.support import DOCUMENTS, GPT, pretrain
from tests.checkpoint.runs import keeping, train_here
from tests.metrics.runs import write_counting
from tests.models.commands import _commands, lines_of, run
from tests.ranks import run_ranks

RUN = f"{GPT} {DOCUMENTS} --bit-exact --bf16 --train-iters 8 --save-interval 2 --seed 7"
LARGE = "--tp 2 --zero-stage 2 --nproc 4"
REPLAY = "replay --load run --ckpt-step 2 --against run.jsonl"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    write_counting(folder := tmp_path_factory.mktemp("sound"))
    pretrain(folder, f"{RUN} {LARGE} --iterations-to-skip 4 {keeping('run')}", 4)
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def files(folder):
    return {x: (x.stat().st_mtime_ns, x.read_bytes()) for x in folder.rglob("*") if x.is_file()}


def test_a_sound_run_is_the_same_in_other_layouts_and_no_file_changes(sound):
    before = files(sound)
    verdict = "Iterations 3 to 8 gave the same bits as in run.jsonl, but for 1 that have no"
    assert verdict in run(sound, REPLAY)
    # The run's own command line, with all that it would write.
    own = f"replay {RUN} {keeping('run')} --ckpt-step 2 --against run.jsonl --exit-interval 3"
    assert "Iterations 3 to 3 gave" in run(sound, own)
    command = [sys.executable, "-m", "megazero", *REPLAY.split(), "--pp", "2", "--tp", "2"]
    done = subprocess.run(command, cwd=sound, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.count(verdict)) == (0, 1), done.stderr
    assert files(sound) == before


def flip_a_samples_bit(engine):
    """The last bit of one fp32 element, as a faulty matmul might."""
    add, done = engine._add_gradient, []

    def faulty(name, integers, piece):
        if name == "layers.2.mlp.down.weight" and not done:
            done.append(piece.view(-1).view(torch.int32)[piece.abs().argmax()].bitwise_xor_(1))
        add(name, integers, piece)

    engine._add_gradient = faulty


def flip_a_sums_bit(engine):
    """The last bit of one integer, which the fp32 gradient does not even show."""
    (unit,) = (unit for unit in engine.state.units if unit.name == "layers.1")

    def faulty():
        del unit.gradients.start_reduce
        unit.gradients.views[2][5, 7] ^= 1
        return FixedPointGrads.start_reduce(unit.gradients)

    unit.gradients.start_reduce = faulty


def spoil_an_activations_gradient(engine):
    def spoil(_, inputs):
        inputs[0].register_hook(lambda grad: 1.5 * grad)

    engine.layers[3].module.register_forward_pre_hook(spoil)  # The input of layers.2.


def spoil_a_weight(engine):
    engine.state.synchronize()
    engine.layers[2].sharded_params[2].param.data += 0.5


def train_with_a_fault(folder, plant):
    """On one rank, in iteration 5."""
    step = Trainer.step

    def faulty(trainer, *arguments):
        if trainer.progress.iteration == 4 and trainer.topology.world.rank == 3:
            assert isinstance(trainer.engine, BitExactEngine)
            plant(trainer.engine)
        return step(trainer, *arguments)

    os.chdir(folder)
    Trainer.step = faulty
    train_here(f"{RUN} {LARGE} --exit-interval 6 {keeping('run')}")


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (flip_a_samples_bit, "the loss is the same, but the gradient of layers.2 differs\n"),
        (flip_a_sums_bit, "the loss is the same, but the gradient of layers.1 differs\n"),
        (spoil_an_activations_gradient, "layers.1 differs, and so do those of 2 layers before it"),
        (spoil_a_weight, "so the fault lies in forward, or in the weights"),
    ],
)
def test_a_fault_on_one_rank_is_named_by_step_and_layer(tmp_path, plant, found):
    write_counting(tmp_path)
    run_ranks(4, train_with_a_fault, tmp_path, plant)
    output = run(tmp_path, REPLAY, status=1)
    assert "iteration 4: the same" in output and "iteration 5 differs from run.jsonl" in output
    assert found in output


def test_a_file_that_is_still_being_written_is_read_as_far_as_it_goes(folder):
    lines = (folder / "run.jsonl").read_text().splitlines(keepends=True)
    (folder / "run.jsonl").write_text("".join(lines[:3]) + "\n" + lines[4][:50])
    assert "Iterations 3 to 3 gave" in run(folder, REPLAY)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--ckpt-step 8", "choose an earlier one with --ckpt-step"),
        ("--against nowhere", "cannot read --against nowhere: No such file"),
        ("--against counting.bin", "line 1, is not a line of a --metrics-file"),
        ("--against plain.jsonl", "only a --bit-exact run writes them"),
        ("--load nothing", "holds no checkpoint"),
        ("--tp 4", "does not divide the run's --bit-exact-slices 2"),
        ("--dry-run", "leave out --dry-run"),
        ("--finetune", "leave out --finetune"),
    ],
)
def test_what_cannot_be_replayed_is_refused(folder, flags, problem):
    (folder / "plain.jsonl").write_text('{"iteration": 3, "loss": 1.0}\n')
    assert problem in run(folder, f"{REPLAY} {flags}", status=2)


def test_a_pipe_is_refused_before_ranks_start_that_could_not_read_it(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    os.mkfifo("pipe")
    assert cli.main([*REPLAY.split(), "--against", "pipe", "--nproc", "2"]) == 2
    assert "--against pipe is not a file" in capsys.readouterr().err


def test_a_run_that_was_changed_at_a_resume_is_not_taken_for_a_faulty_one(tmp_path):
    write_counting(tmp_path)
    first = f"{RUN} --train-iters 4 --lr-decay-style constant {keeping('run')}"
    pretrain(tmp_path, first)
    pretrain(tmp_path, f"{first} --train-iters 6 --ckpt-step 2 --iterations-to-skip 3")
    pretrain(
        tmp_path,
        f"{first} --train-iters 7 --global-batch-size 2",
    )
    output = run(tmp_path, REPLAY, status=2)
    assert "iteration 4: the same" in output and "give the length that it got later" in output
    output = run(tmp_path, f"{REPLAY} --train-iters 7", status=1)
    assert "iteration 6: the same" in output and "so the run had other settings by then" in output


def test_a_run_can_take_up_the_flag_at_a_resume(tmp_path):
    write_counting(tmp_path)
    plain = f"{GPT} --train-iters 4 --save-interval 2 {keeping('run')}"
    pretrain(tmp_path, f"{plain} --exit-interval 2")
    output = pretrain(tmp_path, f"{plain} --bit-exact --tp 2", 2)
    assert "--bit-exact is on; the checkpoint has off" in output
    assert "bit-exact: in 2 slices, which every tensor-parallel size must divide" in output
    assert "was trained without --bit-exact" in run(tmp_path, REPLAY, status=2)
    assert "Iterations 3 to 4 gave" in run(tmp_path, f"{REPLAY} --bit-exact --bit-exact-slices 2")


def test_the_checkpoint_keeps_the_slices_and_a_resume_says_what_changes_the_bits(folder):
    settings = json.loads((folder / "run/iter_0000002/settings.json").read_text())
    assert settings["bit_exact_slices"] == 2
    again = f"{RUN} --iterations-to-skip 4 --load run --ckpt-step 2 --exit-interval 3"
    assert "does not divide the run's --bit-exact-slices 2" in pretrain(
        folder, f"{again} --tp 4", 4
    )
    output = pretrain(folder, f"{again} --bit-exact-slices 4 --metrics-file other")
    assert "--bit-exact-slices is 4; the checkpoint has 2" in output
    (other,), ours = lines_of(folder / "other"), lines_of(folder / "run.jsonl")[2]
    assert other["fingerprint"] != ours["fingerprint"]
    assert list(ours["layer_fingerprints"]) == [
        "embedding",
        *map("layers.{}".format, "0123"),
        "head",
    ]


def replay_on_another_cpu(folder):
    torch.backends.cpu.get_cpu_capability = lambda: "Z VECTOR"
    return _commands(folder, [REPLAY])[0][1]


def test_another_kind_of_device_gets_a_notice(folder):
    assert "and this is a CPU with Z VECTOR" in run_ranks(1, replay_on_another_cpu, folder)[0]
