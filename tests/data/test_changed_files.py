"""Datasets and cached indices that are damaged before a run, or changed under it."""

import errno
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from megazero.config.data import Blend, DataConfig
from megazero.data.cache import IndexCache
from megazero.data.indexed import IndexedDocuments, write_documents
from megazero.data.reading import ChecksummedFile
from megazero.errors import RunError, UsageError
from tests.data.helpers import VOCAB, random_documents, rows, splits_of, write_dataset

DOCUMENTS = 1500  # Their lengths fill more than one block.
LENGTHS, OFFSETS = 34, 34 + 4 * DOCUMENTS


@pytest.fixture
def prefix(tmp_path):
    prefix = write_dataset(tmp_path / "web", random_documents(DOCUMENTS, longest=10))
    for suffix in (".bin", ".idx"):  # So that a write moves the time, however coarse the clock.
        os.utime(prefix + suffix, (0, 0))
    return prefix


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Large files are not checked in full by every rank."""
    if request.param == "large":
        monkeypatch.setattr("megazero.data.indexed._SMALL_BIN", 0)
        monkeypatch.setattr("megazero.data.cache._SMALL", 0)
    return request.param


def samples_of(prefix, cache=None):
    config = DataConfig(8, train_blend=Blend((prefix,)), cache_path=cache and str(cache))
    return splits_of(config).train


def overwrite(path, offset, content):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(content)


def flip(path, offset):
    overwrite(path, offset, bytes([Path(path).read_bytes()[offset] ^ 2]))


def flip_unseen(path, offset):
    """As a failing disk does it, or a copy that keeps times."""
    status = Path(path).stat()
    flip(path, offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def rewrite(path):
    other = write_dataset(Path(path).with_name("other"), random_documents(2000, seed=1))
    shutil.copyfile(other + Path(path).suffix, path)


CHANGES = {
    "tokens emptied": (".bin", lambda path: os.truncate(path, 0)),
    "last token cut": (".bin", lambda path: os.truncate(path, Path(path).stat().st_size - 2)),
    "one token": (".bin", lambda path: flip(path, 5000)),
    "one token, time kept": (".bin", lambda path: flip_unseen(path, 5000)),
    "tokens rewritten": (".bin", rewrite),
    "index emptied": (".idx", lambda path: os.truncate(path, 0)),
    "offsets cut": (".idx", lambda path: os.truncate(path, OFFSETS + 800)),
    "one length": (".idx", lambda path: flip_unseen(path, LENGTHS + 4 * 1200)),
    "one offset": (".idx", lambda path: flip_unseen(path, OFFSETS + 8 * 700)),
    "offsets zeroed": (".idx", lambda path: overwrite(path, OFFSETS, bytes(8 * DOCUMENTS))),
    "index rewritten": (".idx", rewrite),
}


@pytest.mark.parametrize(("suffix", "change"), CHANGES.values(), ids=CHANGES)
def test_a_dataset_that_changes_is_named_before_a_sample_differs(prefix, size, suffix, change):
    samples = samples_of(prefix)
    expected = rows(samples)
    change(prefix + suffix)
    with pytest.raises(UsageError, match=rf"web\{suffix} (was .* while in use|is damaged)"):
        for index, row in enumerate(expected):
            assert samples[index].tolist() == row


HARMLESS = {
    "chmod": lambda path: path.chmod(0o400),
    "touch -a": lambda path: os.utime(path, ns=(10**18, path.stat().st_mtime_ns)),
    "link": lambda path: path.with_name(f"link{path.suffix}").hardlink_to(path),
    "move": lambda path: path.rename(path.with_stem("moved")),
    "delete": Path.unlink,
    "preprocess": lambda path: write_dataset(path.with_suffix(""), [[1, 2, 3]]),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_what_leaves_the_open_files_intact_stops_nothing(prefix, size, change):
    samples = samples_of(prefix)
    expected = rows(samples, 50)
    for suffix in (".bin", ".idx"):
        change(Path(prefix + suffix))
    assert rows(samples, 50) == expected


def test_a_touch_is_harmless_where_checksums_cover_the_file(prefix, size):
    samples = samples_of(prefix)
    expected = rows(samples, 50)
    Path(f"{prefix}.idx").touch()
    assert rows(samples, 50) == expected
    Path(f"{prefix}.bin").touch()
    if size == "small":
        assert rows(samples, 50) == expected
    else:
        with pytest.raises(UsageError, match=r"web\.bin was overwritten or touched"):
            rows(samples, 1)


def test_a_token_changed_between_the_sampled_ones_of_a_large_file_is_named(tmp_path):
    prefix = str(tmp_path / "large")
    with write_documents(prefix, VOCAB) as writer:
        writer.add(np.ones(10**7, np.uint16), np.full(1000, 10**4))
    os.utime(f"{prefix}.bin", (0, 0))
    documents = IndexedDocuments(prefix, VOCAB)
    overwrite(f"{prefix}.bin", 2 * 10**5, b"\2")
    assert IndexedDocuments(prefix, VOCAB).fingerprint == documents.fingerprint
    with pytest.raises(UsageError, match=r"large\.bin was overwritten"):
        documents.read(10, 0, 1)


def test_a_file_that_the_server_has_lost_is_named(prefix, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    samples = samples_of(prefix)
    monkeypatch.setattr(os, "pread", stale)
    with pytest.raises(UsageError, match=r"web\.idx cannot be read \(Stale file handle\)"):
        rows(samples)


def test_an_offset_that_was_wrong_from_the_start_is_named(prefix):
    flip(f"{prefix}.idx", OFFSETS + 8 * 700)
    with pytest.raises(UsageError, match=r"web\.idx is damaged: the offset of document 700"):
        rows(samples_of(prefix))


def test_an_index_may_leave_out_documents(tmp_path):
    prefix = write_dataset(tmp_path / "a", [[1, 2], [3], [4, 5, 6]])
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 2, 3)
    Path(f"{prefix}.idx").write_bytes(header + struct.pack("<2i5q", 2, 3, 0, 6, 0, 1, 2))
    assert IndexedDocuments(prefix, VOCAB).read(1, 0, 3).tolist() == [4, 5, 6]


def test_lengths_and_the_fingerprint_are_right_across_chunks(tmp_path):
    prefix, lengths = str(tmp_path / "a"), np.arange(300_001) % 23
    with write_documents(prefix, VOCAB) as writer:
        writer.add(np.arange(lengths.sum()) % VOCAB, lengths)
    documents = IndexedDocuments(prefix, VOCAB)
    # As in the checkpoints of the first release.
    assert (
        documents.fingerprint == "f92b339468a296f76903d9462753e702e24829a549050eba55f7e7327fad87a0"
    )
    assert np.array_equal(np.asarray(documents.lengths), lengths)
    for key in (-1, np.uint32(1015), slice(5, 5), slice(-9, None), slice(270_000, 3, -7)):
        assert np.array_equal(documents.lengths[key], lengths[key])
    for part in (range(300_001), range(256, 262_144), range(7, 7), range(300, 299_999)):
        assert documents.count_tokens(part) == lengths[part.start : part.stop].sum()
    assert documents.read(299_999, 0, 1) == lengths[:299_999].sum() % VOCAB


def another_entry(path):
    IndexCache(path.parent / "other", []).get(("key",), lambda: [np.arange(9999)] * 4)
    shutil.copyfile(next((path.parent / "other").glob("*.index")), path)


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeros": lambda path: overwrite(path, 9000, bytes(64)),
    "all zeros": lambda path: overwrite(path, 0, bytes(path.stat().st_size)),
    "first byte": lambda path: flip(path, 0),
    "another entry": another_entry,
}
FOOTER_DAMAGE = {
    f"byte -{back}": lambda path, back=back: flip(path, path.stat().st_size - back)
    for back in (1, 5, 12, 13, 50)
}


@pytest.mark.parametrize("damage", (DAMAGE | FOOTER_DAMAGE).values(), ids=DAMAGE | FOOTER_DAMAGE)
def test_a_damaged_entry_is_rebuilt_at_start_up(prefix, tmp_path, size, damage, capsys):
    expected = rows(samples_of(prefix, tmp_path), 20)
    (entry,) = tmp_path.glob("*.index")
    whole = entry.read_bytes()
    damage(entry)
    os.utime(entry, (0, 0))
    samples = samples_of(prefix, tmp_path)
    assert capsys.readouterr().err == f"megazero: {entry} is damaged; building it again\n"
    assert entry.read_bytes() == whole
    assert rows(samples, 20) == expected


MID_RUN = DAMAGE | {"time kept": lambda path: flip_unseen(path, 9000)}


@pytest.mark.parametrize("damage", MID_RUN.values(), ids=MID_RUN)
def test_an_entry_that_is_damaged_in_use_is_rebuilt_once(prefix, tmp_path, size, damage, capsys):
    ranks = [samples_of(prefix, tmp_path) for _ in range(2)]
    (entry,) = tmp_path.glob("*.index")
    damage(entry)
    assert [rows(samples) for samples in ranks] == [rows(samples_of(prefix))] * 2
    assert capsys.readouterr().err == f"megazero: {entry} is damaged; building it again\n"


@pytest.mark.parametrize("writable", [True, False])
def test_a_cache_that_is_lost_in_use_changes_no_sample(prefix, tmp_path, writable, capsys):
    folder = tmp_path / "cache"
    samples = samples_of(prefix, folder)
    os.truncate(next(folder.glob("*.index")), 0)  # Locally, an open file survives its removal.
    shutil.rmtree(folder)
    if not writable:
        folder.touch()
    assert rows(samples) == rows(samples_of(prefix))
    printed = capsys.readouterr().err
    assert "building it again" in printed
    assert ("give a writable --data-cache-path" in printed) != writable


def test_a_repair_never_changes_the_order(tmp_path):
    results = iter([[np.arange(5)], [np.arange(1, 6)]])
    (array,) = IndexCache(tmp_path, []).get(("key",), lambda: next(results))
    flip(next(tmp_path.glob("*.index")), 0)
    with pytest.raises(RunError, match="now holds another order"):
        array[0]


def test_a_large_entry_is_checked_in_full_only_once_after_a_change(tmp_path, monkeypatch):
    checks, verify = [], ChecksummedFile.verify
    monkeypatch.setattr(ChecksummedFile, "verify", lambda self: checks.append(verify(self)))
    values = np.arange(10**6, dtype=np.uint32)
    IndexCache(tmp_path, []).get(("key",), lambda: [values])
    for expected in (0, 1):
        for _ in range(3):
            (array,) = IndexCache(tmp_path, []).get(("key",), lambda: pytest.fail("rebuilt"))
        assert (len(checks), array[-1]) == (expected, values[-1])
        os.utime(next(tmp_path.glob("*.index")), (0, 0))
