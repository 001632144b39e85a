"""A large model's weights reach one rank or one file, and no other rank holds them."""

import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from megazero import cli
from megazero.checkpoint import series
from megazero.compat import zero_to_fp32
from megazero.errors import RunError, UsageError
from megazero.zero.state import ShardedState
from tests.engine.support import Routed, assert_same, on_ranks, settings, start, train

BF16 = {"bf16": {"enabled": True}}


def tied_and_frozen(seed=0):
    model = Routed(seed)
    model.branches[1].weight = model.branches[0].weight
    model.first.requires_grad_(False)
    model.register_buffer("count", torch.tensor(seed + 2**40))
    model.register_buffer("turns", torch.tensor([1j, seed]))
    return model


@on_ranks(2)
def test_the_state_dict_goes_to_one_rank_in_one_type(topology):
    engine = start(tied_and_frozen(), settings(3, **BF16), topology)
    whole = train(engine, steps=1)
    trained = {k: x.bfloat16() for k, x in whole.items() if k.startswith(("branches", "last"))}
    got = engine.full_state_dict(root=1, dtype=torch.bfloat16, trainable_only=True)
    assert_same(got, trained if topology.world.rank == 1 else {})
    assert {x.dtype for x in got.values()} <= {torch.bfloat16}
    for arguments, message in (({"root": 2}, "use 0 to 1"), ({"dtype": "bf16"}, "torch.dtype")):
        with pytest.raises(UsageError, match=message):
            engine.full_state_dict(**arguments)


@on_ranks(2)
def test_only_what_is_asked_for_is_gathered_and_other_ranks_let_go_of_it(topology):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8)))
    model[:6].requires_grad_(False)
    engine = start(model, settings(3), topology)
    each_full, made, alive = ShardedState.each_full, [], []

    def counted(*args):
        for name, full in each_full(*args):
            alive.append(sum(ref() is not None for ref in made))
            made.append(weakref.ref(full))
            yield name, full

    ShardedState.each_full = counted
    engine.full_state_dict(root=0, trainable_only=True)
    assert len(made) == 2
    engine.full_state_dict(root=0)
    assert len(made) == 10 and (topology.world.rank == 0 or max(alive) <= 1)


@on_ranks(2)
def test_save_16bit_model_writes_what_a_plain_model_loads(topology, tmp_path):
    for stage, name, load in ((3, "a.bin", torch.load), (1, "b.safetensors", load_file)):
        engine = start(tied_and_frozen(), settings(stage, **BF16), topology)
        want = tied_and_frozen(1).bfloat16()
        want.load_state_dict(train(engine, steps=1))
        assert engine.save_16bit_model(tmp_path / "new", name)
        assert_same(saved := load(tmp_path / "new" / name), want.state_dict())
        assert saved["last.bias"].dtype == torch.bfloat16
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="file"):  # On every rank.
        engine.save_16bit_model(tmp_path / "file")


@on_ranks(2)
def _save(topology, folder):
    engine = start(tied_and_frozen(), settings(3, **BF16), topology)
    for tag in ("early", "late"):
        torch.save(train(engine, steps=1), folder / f"{tag}{topology.world.rank}.pt")
        engine.save_checkpoint(folder / "run", tag, {"secret": torch.ones(2)})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    _save(folder=(folder := tmp_path_factory.mktemp("engine")))
    return folder / "run", *(torch.load(folder / f"{tag}0.pt") for tag in ("early", "late"))


def test_export_writes_an_engines_state_dict(saved, tmp_path):
    run, early, late = saved
    assert cli.main(["export", "--load", str(run), "--to", str(tmp_path / "a")]) == 0
    assert_same(load_file(tmp_path / "a" / "model.safetensors"), late)
    words = ["--load", str(run / "early"), "--to", str(tmp_path / "b"), "--dtype", "bfloat16"]
    assert cli.main(["export", *words]) == 0
    want = {k: x.bfloat16() if x.is_floating_point() else x for k, x in early.items()}
    assert_same(load_file(tmp_path / "b" / "model.safetensors"), want)


def test_zero_to_fp32_reads_an_engines_checkpoint(saved, tmp_path):
    run, early, late = saved
    read = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    assert_same(read(run), late)
    assert_same(read(run, "early", True), {k: x for k, x in early.items() if "first" not in k})
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(tied_and_frozen(1), run)
    assert_same(model.state_dict(), late)
    for safe, name, load in (
        (False, "pytorch_model.bin", torch.load),
        (True, "model.safetensors", load_file),
    ):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(run, tmp_path, "1GB", safe)
        assert_same(load(tmp_path / name), late)


def test_pretraining_says_what_to_do_with_an_engines_or_deepspeeds_folder(saved, tmp_path):
    with pytest.raises(UsageError, match=r"`megazero export`.*--init-from-hf"):
        series.candidates(saved[0])
    (tmp_path / "global_step5").mkdir()
    (tmp_path / "global_step5" / "mp_rank_00_model_states.pt").touch()
    (tmp_path / "latest").write_text("global_step5")
    for folder in (tmp_path, tmp_path / "global_step5"):
        with pytest.raises(UsageError, match=r"zero_to_fp32\.py beside it.*--init-from-hf"):
            series.candidates(folder)
    with pytest.raises(UsageError, match=r"zero_to_fp32\.py beside it"):
        series.open_weights(tmp_path)
