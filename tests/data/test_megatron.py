"""Files, samples, blends and masks against megatron-core's own."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megazero.config.data import Blend, DataConfig
from megazero.data import samples as samples_module
from megazero.data.blend import BlendOrder, normalized
from megazero.data.indexed import IndexedDocuments
from megazero.data.loader import load_step
from tests.data.helpers import EOD, VOCAB, random_documents, rows, splits_of, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore")
gpt = pytest.importorskip("megatron.core.datasets.gpt_dataset")
indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
builder = pytest.importorskip("megatron.core.datasets.blended_megatron_dataset_builder")
helpers = pytest.importorskip("megatron.core.datasets.helpers")


def write_with_megatron(prefix, documents, dtype=np.uint16, multimodal=False):
    writer = indexed.IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for document in documents:
        writer.add_document(document, [len(document)], [0] if multimodal else None)
    writer.finalize(f"{prefix}.idx")
    return str(prefix)


def megatron_splits(config, sizes, seed=1234):
    def listed(blend):
        return blend and (list(blend.prefixes), blend.weights and list(blend.weights))

    each = [listed(blend) for blend in (config.train_blend, config.valid_blend, config.test_blend)]
    settings = gpt.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=config.seq_length,
        blend=listed(config.blend),
        blend_per_split=each if any(each) else None,
        split=",".join(map(str, config.split)) if config.blend else None,
        tokenizer=SimpleNamespace(vocab_size=VOCAB, eod=EOD, unique_identifiers={}),
        reset_position_ids=config.reset_position_ids,
        reset_attention_mask=config.reset_attention_mask,
        eod_mask_loss=config.eod_mask_loss,
        create_attention_mask=config.reset_attention_mask,
    )
    kind = gpt.MockGPTDataset if config.mock else gpt.GPTDataset
    return builder.BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, settings).build()


def assert_same_samples(config, sizes, seed=1234, limit=400):
    ours = splits_of(config, *sizes, seed=seed)
    theirs = megatron_splits(config, list(sizes), seed)
    for mine, reference in zip((ours.train, ours.valid, ours.test), theirs, strict=True):
        assert (mine is None) == (reference is None)
        if mine is not None:
            # Megatron rounds each share of a blend up, and no run reads the surplus.
            assert len(mine) == len(reference) or len(reference) > len(mine) == sizes[0]
            for index in np.unique(np.linspace(0, len(mine) - 1, limit).astype(int)):
                item = reference[index]
                assert mine[index].dtype == np.int64
                assert mine[index].tolist() == [*item["tokens"].tolist(), item["labels"][-1].item()]


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    return tuple(
        write_with_megatron(folder / f"part{seed}", random_documents(count, seed))
        for seed, count in enumerate((101, 57, 230))
    )


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65499, np.uint16), (65500, np.int32)])
def test_written_files_are_megatrons_byte_for_byte(tmp_path, monkeypatch, vocab_size, dtype):
    monkeypatch.setattr("megazero.data.indexed._CHUNK", 7)
    documents = [*random_documents(30), [vocab_size - 1]]
    ours = write_dataset(tmp_path / "ours", documents, vocab_size)
    theirs = write_with_megatron(tmp_path / "theirs", documents, dtype)
    for suffix in (".bin", ".idx"):
        assert Path(ours + suffix).read_bytes() == Path(theirs + suffix).read_bytes()
    reader = indexed.IndexedDataset(ours)  # Must outlive its arrays, whose memory it unmaps.
    assert [document.tolist() for document in reader[:]] == documents


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_files_are_read_in_every_integer_type(tmp_path, dtype):
    documents = random_documents(9)
    prefix = write_with_megatron(tmp_path / "a", documents, dtype, multimodal=dtype == np.int32)
    ours = IndexedDocuments(prefix, VOCAB)
    assert [ours.read(n, 0, int(size)).tolist() for n, size in enumerate(ours.lengths)] == documents


# Under one epoch, a last epoch that is kept apart, one that is not, and many.
@pytest.mark.parametrize("train", [1, 50, 130, 205, 1000])
@pytest.mark.parametrize("split", [(80, 15, 5), (90.0, 10.0, 0.0)])
def test_samples_are_megatrons(prefixes, monkeypatch, train, split):
    monkeypatch.setattr(samples_module, "_CHUNK", 13)
    config = DataConfig(16, blend=Blend(prefixes[:1]), split=split)
    assert_same_samples(config, (train, 30, 8), seed=train)


def test_every_run_length_gets_megatrons_epochs(tmp_path):
    # Forty tokens in samples of four put many runs exactly on an epoch's edge.
    documents = [[1, 2, 3], [], [4], list(range(5, 21)), [], list(range(21, 41))]
    prefix = write_with_megatron(tmp_path / "a", documents)
    for train in range(1, 42):
        assert_same_samples(DataConfig(4, train_blend=Blend((prefix,))), (train, 0, 0))


@pytest.mark.parametrize("weights", [(0.3, 0.5, 0.2), (1.0, 1.0, 1.0), (7.0, 1.0, 93.0), None])
def test_blends_are_megatrons(prefixes, weights):
    config = DataConfig(8, blend=Blend(prefixes, weights), split=(8, 1, 1))
    assert_same_samples(config, (2500 if weights else 700, 500, 17))


def test_a_lone_weighted_dataset_is_megatrons(prefixes):
    blend = Blend(prefixes[:1], (1.0,))
    assert_same_samples(DataConfig(8, blend=blend, split=(8, 1, 1)), (400, 30, 5))
    assert_same_samples(DataConfig(8, train_blend=blend), (400, 0, 0))


def test_separate_paths_are_megatrons(prefixes):
    config = DataConfig(
        8,
        train_blend=Blend(prefixes[:2], (2.0, 1.0)),
        valid_blend=Blend(prefixes[1:]),
        test_blend=Blend(prefixes[2:]),
    )
    assert_same_samples(config, (300, 40, 20))


@pytest.mark.parametrize(
    "weights",
    [
        [1, 1, 1],
        [0.1] * 10,
        [1, 1e-4, 3e-5, 0.5],
        np.random.default_rng(0).random(40) ** 6,
        np.random.default_rng(1).integers(1, 9, 300),
    ],
    ids=["even", "tenths", "rare", "skewed", "many"],
)
def test_long_blends_draw_in_megatrons_order(weights):
    size = 200_003
    parts, numbers = np.zeros(size, np.int16), np.zeros(size, np.int64)
    helpers.build_blending_indices(parts, numbers, normalized(weights), len(weights), size, False)
    blend = BlendOrder(weights, size, None)
    for first in range(0, size, 10_000):
        indices = range(first, min(first + 300, size))
        assert [blend.locate(i) for i in indices] == [(parts[i], numbers[i]) for i in indices]
        assert blend.counts(first) == np.bincount(parts[:first], minlength=len(weights)).tolist()


def test_mock_data_is_megatrons():
    assert_same_samples(DataConfig(1024, mock=True), (100, 10, 10), limit=60)


@pytest.mark.parametrize("flags", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1), (0, 0, 0)])
def test_masks_and_positions_are_megatrons(prefixes, flags):
    names = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
    settings = dict(zip(names, map(bool, flags), strict=True))
    config = DataConfig(48, train_blend=Blend(prefixes[:1]), **settings)
    samples, reference = splits_of(config, 40).train, megatron_splits(config, [40, 0, 0])[0]
    assert any(row[0] == EOD or row[-2] == EOD for row in rows(samples, 40))
    layout = {"data_rank": 0, "data_size": 1, "micro_batch_size": 40}
    (batch,) = load_step(samples, config, first=0, count=40, seed=0, eod=EOD, **layout)
    assert (batch.document_starts is not None) == config.reset_attention_mask
    keys = torch.arange(48)
    for row in range(40):
        item = reference[row]
        for ours, theirs in [
            (batch.tokens, "tokens"),
            (batch.labels, "labels"),
            (batch.loss_mask, "loss_mask"),
            (batch.positions, "position_ids"),
        ]:
            torch.testing.assert_close(ours[row], item[theirs], rtol=0, atol=0)
        if config.reset_attention_mask:
            hidden = (keys > keys[:, None]) | (keys < batch.document_starts[row, :, None])
            assert torch.equal(hidden, item["attention_mask"][0])
