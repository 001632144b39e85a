"""Damaged datasets, small ones, fingerprints and the index cache."""

import resource
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from megazero.config.data import Blend, DataConfig
from megazero.data.indexed import IndexedDocuments, write_documents
from megazero.data.sources import check_sources
from megazero.errors import UsageError
from tests.data.helpers import VOCAB, random_documents, rows, splits_of, write_dataset


@pytest.fixture
def prefix(tmp_path):
    return write_dataset(tmp_path / "web_text_document", random_documents(60))


def config_of(*prefixes, weights=None, **settings):
    return DataConfig(8, blend=Blend(tuple(map(str, prefixes)), weights), **settings)


def overwrite(path, offset, content):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda b: b[:-2], "is truncated"),
        (".bin", lambda b: b"", "is truncated"),
        (".bin", lambda b: b + b"\0\0", "is too long"),
        (".idx", lambda b: b[:-8], "is truncated"),
        (".idx", lambda b: b[:20], "is truncated"),
        (".idx", lambda b: b"", "is truncated"),
        (".idx", lambda b: b"version https://git-lfs", "is not a Megatron index"),
        (".idx", lambda b: b"TNTIDX\0\0" + b[8:], "is in Megatron's old"),
        (".idx", lambda b: b[:9] + b"\2" + b[10:], "has format version 2"),
        (".idx", lambda b: b[:17] + b"\6" + b[18:], "does not describe integer"),
        (".idx", lambda b: b[:18] + struct.pack("<QQq", 0, 1, 0), "lists no documents"),
    ],
)
def test_a_damaged_file_is_named(prefix, suffix, damage, message):
    path = Path(prefix + suffix)
    check_sources(config_of(prefix))
    path.write_bytes(damage(path.read_bytes()))
    for check in (check_sources, splits_of):
        with pytest.raises(UsageError, match=f"{path.name} {message}"):
            check(config_of(prefix))


@pytest.mark.parametrize("given", ["web", "web_text_document.bin", "."])
def test_a_wrong_prefix_gets_the_right_one(prefix, tmp_path, given):
    with pytest.raises(UsageError, match=f"does not exist.*such as {prefix}$"):
        check_sources(config_of(tmp_path / given))


def test_all_missing_datasets_are_reported_at_once(prefix):
    config = DataConfig(8, train_blend=Blend((prefix, "no/a")), test_blend=Blend(("no/b",)))
    with pytest.raises(UsageError, match=r"(?s)no/a\.idx.*no/b\.idx"):
        check_sources(config)


def test_a_token_beyond_the_vocabulary_is_named_at_start_up(tmp_path):
    prefix = write_dataset(tmp_path / "a", [[1] * 50, [2, 70000, 3]], 100_000)
    with pytest.raises(UsageError, match=r"a\.bin has token 70000 in document 1, .* of 101"):
        splits_of(config_of(prefix))


def test_documents_beyond_four_gibibytes_are_read(tmp_path):
    lengths, marker = [2**31 - 1, 2**30, 3], [7, 8, 9]
    offsets = [0, 2 * lengths[0], 2 * sum(lengths[:2])]
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 3, 4)
    (tmp_path / "a.idx").write_bytes(header + struct.pack("<3i7q", *lengths, *offsets, 0, 1, 2, 3))
    (tmp_path / "a.bin").touch()
    overwrite(tmp_path / "a.bin", offsets[2], struct.pack("<3H", *marker))  # A sparse file.
    assert IndexedDocuments(str(tmp_path / "a"), VOCAB).read(2, 0, 3).tolist() == marker
    samples = splits_of(DataConfig(2**20, train_blend=Blend((str(tmp_path / "a"),)))).train
    assert len(samples) == (sum(lengths) - 1) // 2**20
    assert len(samples[len(samples) - 1]) == 2**20 + 1


def test_a_tiny_corpus_trains_without_the_default_validation(tmp_path):
    prefix = write_dataset(tmp_path / "a", [[1, 2, 3]] * 40)
    splits = splits_of(config_of(prefix), 100, 10, 10)
    assert len(splits.train) >= 100
    assert splits.valid is None
    assert splits.test is None
    assert "validation part" in splits.notices[0]
    assert "has 3 tokens" in splits.notices[0]
    assert len(splits_of(config_of(prefix, split=(38, 1, 1)), 100, 10).valid) >= 10


def test_a_blend_validates_on_the_datasets_that_have_a_validation_part(prefix, tmp_path):
    small = write_dataset(tmp_path / "small", [[1] * 30] * 2)
    splits = splits_of(config_of(prefix, small, weights=(1, 1), split=(9, 1, 0)), 10, 10)
    assert len(splits.valid) == 10
    assert [1] * 9 in rows(splits.train)
    assert [1] * 9 not in rows(splits.valid)
    assert "small" in splits.notices[0]


def test_a_weight_of_zero_leaves_a_dataset_out(prefix, tmp_path):
    other = write_dataset(tmp_path / "other", [[1] * 30] * 40)
    assert [1] * 9 not in rows(splits_of(config_of(other, prefix, weights=(0, 1))).train)


def test_splits_that_are_not_read_are_none(prefix):
    splits = splits_of(config_of(prefix, split=(1, 0, 1)), 0, 5, 5)
    assert (splits.train, splits.valid, splits.notices) == (None, None, ())
    assert len(splits.test) >= 5


def test_too_little_training_data_is_refused(prefix):
    with pytest.raises(UsageError, match="one sample takes 5001"):
        splits_of(replace(config_of(prefix), seq_length=5000))
    with pytest.raises(UsageError, match=r"needs 9999 training samples.*put a weight"):
        splits_of(config_of(prefix, prefix), 9999)
    with pytest.raises(UsageError, match="no training data"):
        splits_of(config_of(prefix, split=(0, 1, 0)))


@pytest.mark.parametrize("name", ["eod_mask_loss", "reset_position_ids", "reset_attention_mask"])
def test_document_settings_need_an_end_token(prefix, name):
    with pytest.raises(UsageError, match=f"--{name.replace('_', '-')} needs a tokenizer"):
        splits_of(config_of(prefix, **{name: True}), eod=None)


def test_the_fingerprint_follows_content_and_not_paths(prefix, tmp_path):
    copy = str(tmp_path / "copy")
    for suffix in (".bin", ".idx"):
        shutil.copy(prefix + suffix, copy + suffix)
    original = splits_of(config_of(prefix)).fingerprint
    assert splits_of(config_of(copy), train=999).fingerprint == original
    assert splits_of(config_of(copy, split=(1, 1, 1))).fingerprint != original
    overwrite(f"{copy}.bin", 500, bytes([Path(f"{copy}.bin").read_bytes()[500] ^ 1]))
    assert splits_of(config_of(copy)).fingerprint != original


def test_hundreds_of_datasets_blend_under_the_usual_file_limit(tmp_path):
    prefixes = [write_dataset(tmp_path / f"p{n}", [[n % 100] * 20]) for n in range(150)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        samples = splits_of(DataConfig(8, train_blend=Blend(tuple(prefixes))), 150).train
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [row[0] for row in rows(samples)] == [n % 100 for n in range(150)]


def test_cached_samples_equal_fresh_ones_whatever_changes(prefix, tmp_path):
    def check(config, **arguments):
        cached = replace(config, cache_path=str(tmp_path / "cache"))
        fresh = rows(splits_of(config, **arguments).train)
        assert rows(splits_of(cached, **arguments).train) == fresh
        assert rows(splits_of(cached, **arguments).train) == fresh

    config = config_of(prefix)
    check(config)
    check(config, seed=5)
    check(config, train=170)
    check(config, train=290)
    check(replace(config, seq_length=9))
    check(replace(config, split=(1, 1, 1)))
    check(config_of(prefix, prefix, weights=(1, 2)), train=1500)
    write_dataset(prefix, random_documents(60, seed=1))
    check(config)


def test_large_indexes_are_cached_beside_the_data_where_that_is_possible(prefix, monkeypatch):
    expected = rows(splits_of(config_of(prefix)).train)
    assert not Path(prefix).exists()
    monkeypatch.setattr("megazero.data.indexer._WORTH_CACHING", 0)
    Path(prefix).touch()  # Blocks the cache folder even for root, who may write anywhere.
    Path(prefix).parent.chmod(0o555)
    splits = splits_of(config_of(prefix))
    Path(prefix).parent.chmod(0o755)
    assert rows(splits.train) == expected
    assert "give a writable --data-cache-path" in splits.notices[0]
    Path(prefix).unlink()
    assert splits_of(config_of(prefix)).notices == ()
    assert len(list(Path(prefix, "cache").glob("*.index"))) == 1


def test_the_writer_gives_offsets_beyond_four_gibibytes(tmp_path):
    lengths = [2**31 - 1, 2**30, 3]
    with write_documents(str(tmp_path / "a"), VOCAB) as writer:
        writer.add(np.array([], int), np.array(lengths))  # The index needs only the lengths.
    offsets = np.frombuffer((tmp_path / "a.idx").read_bytes(), "<i8", 3, 34 + 4 * 3)
    assert offsets.tolist() == [0, 2 * lengths[0], 2 * (lengths[0] + lengths[1])]
