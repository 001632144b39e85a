"""The writer and the reader, on parameters of every awkward shape."""

import errno
import json
import math
import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from megazero import __version__
from megazero.checkpoint import storage, tensor_file
from megazero.checkpoint.errors import DamagedCheckpoint
from megazero.checkpoint.manifest import Manifest, _sealed
from megazero.checkpoint.reader import Checkpoint, load_state, open_checkpoint
from megazero.checkpoint.tagged import latest_first
from megazero.checkpoint.writer import Contents, Save, save_checkpoint
from megazero.config.layout import ZeroConfig
from megazero.distributed.topology import Topology
from megazero.errors import RunError, UsageError
from megazero.sharding.boxes import Box
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import ParamSpec
from megazero.zero.param_group import FlatParamGroup, Placement
from megazero.zero.state import ShardedState
from tests.ranks import run_ranks

UNITS = {
    "trained": {
        "conv": (5, 3, 4, 7),
        "scalar": (),
        "empty": (0, 4),
        "matrix": (9, 31),
        "one": (1,),
    },
    "frozen": {"table": (13, 11)},
    "nothing": {"void": (0,)},
}
SHAPES = {name: shape for unit in UNITS.values() for name, shape in unit.items()}
RULE = {"moment": 0.5}
BUFFERS = {
    "count": torch.tensor(2**40 + 1),
    "mask": torch.tensor([[True, False, True]]).T,
    "phases": torch.tensor([1 + 2j, 3j], dtype=torch.complex128),
    "half": torch.arange(12).view(3, 4).bfloat16()[:, 1],
    "none": torch.zeros(0, 3),
}


def values(name, offset=0.0):
    """Not representable in 16 bits, and different in every place."""
    return torch.arange(math.prod(SHAPES[name])).view(SHAPES[name]) + len(name) / 7 + offset


def build(stage=0, dtype=torch.float32, units=UNITS):
    placement = Placement.of(ZeroConfig(stage), Topology())

    def sharded(unit, name, shape):
        param = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=unit != "frozen")
        return ShardedParam(ParamSpec(name, shape), param)

    made = [
        FlatParamGroup(unit, [sharded(unit, *entry) for entry in shapes.items()], placement, dtype)
        for unit, shapes in units.items()
    ]
    return ShardedState(made, placement)


def trained(stage=0, dtype=torch.float32, offset=0.0):
    state = build(stage, dtype)
    state.fill(lambda part: part.view.copy_(values(part.spec.name, offset)[part.box.slices]))
    unit = state.units[0]
    unit.steps.copy_(torch.tensor([3, 2, 3, 3, 0]))
    for part in unit.local_chunks(unit.add_state("moment")):
        part.view.copy_(-values(part.spec.name)[part.box.slices])
    return state


def save_on_ranks(folder):
    contents = Contents(trained(3, torch.bfloat16), {"epoch": 3}, BUFFERS, {"a/b.txt": b"hello"})
    save_checkpoint(contents, folder, ("latest", folder.name))


def load_on_ranks(folder):
    state = build(1, torch.bfloat16)
    load_state(open_checkpoint(folder, state.placement.topology), state, RULE)
    weights = state.assemble(lambda unit: unit.weights)
    moments = state.assemble(lambda unit: unit.state.get("moment"))
    return (
        weights,
        moments,
        state.units[0].steps.tolist(),
        state.units[0].sharded_params[0].param.data,
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format") / "tag"
    run_ranks(3, save_on_ranks, folder)
    return folder


def test_three_ranks_save_what_two_load(saved):
    for weights, moments, steps, conv in run_ranks(2, load_on_ranks, saved):
        for name in UNITS["trained"]:
            assert torch.equal(weights[name], values(name)), name
            never_updated = torch.full(SHAPES[name], RULE["moment"])
            assert torch.equal(moments[name], never_updated if name == "one" else -values(name))
        assert torch.equal(weights["table"], values("table").bfloat16().float())
        assert "table" not in moments
        assert steps == [3, 2, 3, 3, 0]
        assert torch.equal(conv, values("conv").bfloat16())


def test_buffers_metadata_and_files_come_back(saved):
    checkpoint = Checkpoint(saved)
    for name, tensor in BUFFERS.items():
        torch.testing.assert_close(checkpoint.read(name), tensor, rtol=0, atol=0)
    assert checkpoint.metadata == {"epoch": 3}
    assert json.loads((saved / "manifest.json").read_text())["written_by"] == __version__
    assert checkpoint.path("a/b.txt").read_bytes() == b"hello"
    assert sorted(path.name for path in saved.parent.iterdir()) == ["latest", "tag"]
    assert (saved.parent / "latest").read_text() == "tag"


def test_the_safetensors_library_reads_each_element_once(saved):
    whole, count = torch.zeros(SHAPES["conv"]), 0
    for path in saved.glob("model_*.safetensors"):
        for key, tensor in load_file(path).items():
            if key.startswith("conv["):
                spans = [slice(*map(int, span.split(":"))) for span in key[5:-1].split(",")]
                whole[tuple(spans)], count = tensor, count + tensor.numel()
    assert torch.equal(whole, values("conv"))
    assert count == whole.numel()


@pytest.mark.parametrize("gap", [4, 4096])
@pytest.mark.parametrize("piece", [40, 2**23])
def test_any_box_is_read_in_pieces_of_any_size(saved, monkeypatch, gap, piece):
    monkeypatch.setattr(tensor_file, "_GAP_BYTES", gap)
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", piece)
    checkpoint, random = Checkpoint(saved), torch.Generator().manual_seed(0)
    for name in ("conv", "matrix") * 30:
        ends = [torch.randperm(n + 1, generator=random)[:2].sort()[0] for n in SHAPES[name]]
        box = Box(tuple(int(a) for a, _ in ends), tuple(int(b - a) for a, b in ends))
        expected, roomy = values(name)[box.slices], torch.zeros(SHAPES[name])
        for target in (torch.empty(box.shape), torch.empty(box.shape).double(), roomy[box.slices]):
            checkpoint.read_into(target, name, box)
            assert torch.equal(target.float(), expected)
        assert roomy.count_nonzero() == expected.count_nonzero()


LARGE = {"trained": {"matrix": (1024, 1024)}}


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def count_what_loading_reads(folder):
    state, checkpoint = build(3, units=LARGE), Checkpoint(folder)
    world, before = state.placement.topology.world, bytes_read()
    checkpoint.verify(rank=world.rank, ranks=world.size)
    checked = bytes_read()
    load_state(checkpoint, state)
    return checked - before, bytes_read() - checked


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="no count of bytes read")
def test_each_rank_checks_and_reads_its_share_of_one_large_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_SIZE", 2**16)
    save_checkpoint(Contents(build(units=LARGE)), tmp_path / "tag")
    for counts in run_ranks(4, count_what_loading_reads, tmp_path / "tag"):
        assert counts == pytest.approx((2**20, 2**20), rel=0.15)


def test_a_background_save_holds_the_state_as_it_was(tmp_path):
    state = trained()
    save = Save(Contents(state), tmp_path / "tag", background=True)
    state.fill(lambda part: part.view.zero_())
    assert not (tmp_path / "tag").exists()
    save.finish()
    assert torch.equal(Checkpoint(tmp_path / "tag").read("conv"), values("conv"))


def test_saving_again_keeps_other_files_in_the_folder(tmp_path):
    save_checkpoint(Contents(trained()), tmp_path / "tag")
    (tmp_path / "tag/model_1.safetensors").write_text("mine")
    save_checkpoint(Contents(trained(offset=1)), tmp_path / "tag")
    assert torch.equal(Checkpoint(tmp_path / "tag").read("conv"), values("conv", 1))
    assert (tmp_path / "tag/model_1.safetensors").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["tag"]


def test_a_save_under_one_of_deepspeeds_tags_is_found_again(tmp_path):
    (tmp_path / "tag").mkdir()
    (tmp_path / "tag/mp_rank_00_model_states.pt").touch()
    save_checkpoint(Contents(trained()), tmp_path / "tag", ("latest", "tag"))
    assert latest_first(tmp_path) == ["tag"]


def test_a_checkpoint_that_does_not_fit_names_the_tensor_and_changes_nothing(tmp_path):
    save_checkpoint(Contents(trained(offset=1), leave_out=["table"]), tmp_path / "tag")
    checkpoint, state = Checkpoint(tmp_path / "tag"), trained()
    with pytest.raises(UsageError, match="it has no tensor table"):
        load_state(checkpoint, state)
    with pytest.raises(UsageError, match=r"kept \['moment'\] for conv.* keeps \['other'\]"):
        load_state(checkpoint, state, {"other": 0.0}, strict=False)
    with pytest.raises(UsageError, match=r"conv has the shape \(5, 3, 4, 7\).*no parameter scalar"):
        load_state(checkpoint, build(units={"trained": {"conv": (5, 84)}}))
    assert torch.equal(state.units[0].sharded_params[0].param, values("conv"))
    load_state(checkpoint, state, strict=False)
    assert torch.equal(state.units[0].sharded_params[0].param, values("conv", 1))
    assert torch.equal(state.units[1].sharded_params[0].param, values("table"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def drop_a_tensor(path):
    save_file({k: v for k, v in load_file(path).items() if not k.startswith("matrix")}, path)


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


SHARD = "model_00000.safetensors"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SHARD, flip_a_bit, "fails its checksum"),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-9]), "and was saved with"),
        (SHARD, drop_a_tensor, r"it lacks matrix\[0:9,0:31\]"),
        ("optimizer_00000.safetensors", lambda path: path.unlink(), "is missing"),
        ("manifest.json", lambda path: path.write_text("[]"), "is damaged"),
        ("manifest.json", replacing('"steps": 2', '"steps": 4'), "does not match its checksum"),
    ],
)
def test_damage_is_named(tmp_path, monkeypatch, name, damage, message):
    monkeypatch.setattr(storage, "BLOCK_SIZE", 1000)
    save_checkpoint(Contents(trained()), tmp_path / "tag")
    open_checkpoint(tmp_path / "tag", Topology())
    damage(tmp_path / "tag" / name)
    with pytest.raises(DamagedCheckpoint, match=f"{name} .*{message}"):
        open_checkpoint(tmp_path / "tag", Topology())


@pytest.mark.parametrize("name", ["../other", "{root}/other", "a/../../other"])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, name):
    folder = tmp_path / "tag"
    save_checkpoint(Contents(trained()), folder)
    outside = storage.write_file(tmp_path / "other", [b"beside the checkpoint"])
    manifest = Manifest.read(folder)
    files = {**manifest.files, name.format(root=tmp_path): outside}
    (folder / "manifest.json").write_bytes(replace(manifest, files=files).encode())
    with pytest.raises(DamagedCheckpoint, match="points outside"):
        Checkpoint(folder)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text(
        json.dumps({"format": "megazero checkpoint", "version": 2})
    )
    with pytest.raises(UsageError, match=r"format 2.*upgrade") as refusal:
        Checkpoint(tmp_path)
    assert not isinstance(refusal.value, DamagedCheckpoint)


def test_keys_that_a_later_release_adds_to_the_manifest_are_passed_over(tmp_path):
    save_checkpoint(Contents(trained()), tmp_path / "tag")
    content = (path := tmp_path / "tag/manifest.json").read_bytes()
    for key in (b'"shape":', b'"size":', b'"cuts":'):
        content = content.replace(key, b'"note": 1, ' + key)
    path.write_bytes(_sealed(content[content.index(b",") :]))
    assert torch.equal(open_checkpoint(path.parent, Topology()).read("conv"), values("conv"))


def test_a_file_system_that_cannot_sync_folders_takes_a_checkpoint(tmp_path, monkeypatch):
    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_only_files)
    save_checkpoint(Contents(trained()), tmp_path / "tag")
    assert torch.equal(Checkpoint(tmp_path / "tag").read("conv"), values("conv"))


def save_after_a_mismatch(folder):
    state = trained(1)
    topology = state.placement.topology
    topology.watchdog.leave()  # As if it had not noticed yet.
    topology.world.all_reduce(torch.ones(8), "max" if topology.world.rank else "sum")
    with pytest.raises(RunError) as failure:
        save_checkpoint(Contents(state), folder)
    return str(failure.value)


def test_nothing_is_saved_after_a_mismatched_collective(tmp_path):
    for message in run_ranks(2, save_after_a_mismatch, tmp_path / "tag"):
        assert "ranks 0 and 1 have issued different collectives" in message
    assert not any(tmp_path.iterdir())


def fill_one_disk(folder):
    state, messages = trained(1), []
    save_checkpoint(Contents(state), folder)
    if state.placement.topology.world.rank == 1:

        def full(_):
            raise OSError(28, "No space left on device")

        storage.os.fsync = full
    for background in (False, True):
        with pytest.raises(RunError) as failure:
            Save(Contents(trained(1, offset=1)), folder, background=background).finish()
        messages.append(str(failure.value))
    return messages


def test_a_full_disk_on_one_rank_is_heard_by_all_and_loses_nothing(tmp_path):
    for messages in run_ranks(2, fill_one_disk, tmp_path / "tag"):
        assert all("on rank 1" in text and "No space left" in text for text in messages)
    assert [path.name for path in tmp_path.iterdir()] == ["tag"]
    checkpoint = open_checkpoint(tmp_path / "tag", Topology())
    assert torch.equal(checkpoint.read("conv"), values("conv"))
