"""A user's dataset: what its items may be, and the order in which they are read."""

import numpy as np
import pytest
import torch

from megazero.config.data import DataConfig
from megazero.data.custom import CustomSamples, DatasetContext, open_custom
from megazero.data.loader import load_step
from megazero.errors import UsageError

ABOUT = DatasetContext("train", seq_length=4, vocab_size=10, seed=0, tokenizer=None)


def opened(items):
    return open_custom(lambda _: items, ABOUT)


def batch_of(items, rows=None):
    rows, samples = rows or len(items), CustomSamples(opened(items), len(items))
    place = {"data_rank": 0, "data_size": 1, "micro_batch_size": rows}
    (batch,) = load_step(
        samples, DataConfig(4), first=0, count=rows, seed=0, eod=None, pad=True, **place
    )
    return {key: value.tolist() for key, value in batch.items() if key != "seeds"}


@pytest.mark.parametrize("kind", [list, torch.tensor, lambda ids: np.array(ids, np.uint16)])
def test_a_sequence_predicts_each_token_but_its_first(kind):
    batch = batch_of([kind([1, 2, 3, 4, 5]), kind([6, 7])])
    assert batch["tokens"] == [[1, 2, 3, 4], [6, 0, 0, 0]]
    assert batch["labels"] == [[2, 3, 4, 5], [7, 0, 0, 0]]
    assert batch["loss_mask"] == [[1, 1, 1, 1], [1, 0, 0, 0]]


def test_a_mapping_brings_labels_weights_positions_and_fields_of_its_own():
    item = {"tokens": [1, 2, 3], "labels": [-100, 5, 6], "loss_mask": [1, 1, 0.5]}
    batch = batch_of([item | {"positions": [1, 2, 3], "kind": [7, 8, 9], "score": 0.25}], rows=2)
    assert batch == {
        "tokens": [[1, 2, 3, 0], [0] * 4],
        "labels": [[0, 5, 6, 0], [0] * 4],
        "loss_mask": [[0, 1, 0.5, 0], [0] * 4],
        "positions": [[1, 2, 3, 0], [0] * 4],
        "token_indices": [[0, 1, 2, 3]] * 2,
        "kind": [[7, 8, 9, 0], [0] * 4],
        "score": [0.25, 0],
    }


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        ("some text", "has something other than numbers as its tokens"),
        ({"input_ids": [1, 2]}, 'has no "tokens", only input_ids'),
        ([1.0, 2.0], "has tokens that are not a flat list of integers"),
        ([1] * 6, "predicts 5 tokens, more than --seq-length 4"),
        ([1, 10], "has 10 among its labels, outside 0 to 9"),
        ({"tokens": [1, 2], "loss_mask": [1, 1]}, "predicts 1 tokens, and its loss_mask are (2,)"),
        ({"tokens": [1, 2], "loss_mask": [-1]}, "has a loss_mask that is negative or not finite"),
        ({"tokens": [1, 2], "seeds": 3}, "has the key seeds, which is megazero's"),
        ({"tokens": [1, 2], "score": 3}, "score int64[], tokens int64[4], and item 0 has labels"),
    ],
)
def test_a_bad_item_is_named(item, problem):
    with pytest.raises(UsageError) as caught:
        batch_of([[1, 2], item])
    assert str(caught.value).startswith("item 1 of --dataset (train)")
    assert problem in str(caught.value)


def test_a_stream_is_refused():
    with pytest.raises(UsageError, match="gave a generator for train"):
        opened(item for item in [[1, 2]])


def test_each_epoch_has_every_item_once_in_an_order_that_is_frozen():
    samples = CustomSamples(opened([[1, 2]] * 5), 10, seed=1234)
    order = [samples.locate(number) for number in range(10)]
    assert sorted(order[:5]) == sorted(order[5:]) == list(range(5))
    assert order == [4, 1, 2, 0, 3, 0, 3, 1, 2, 4]  # Checkpoints go on by it.


@pytest.mark.parametrize("counts", [(2, 3), (3, 2)])
def test_a_fixed_shape_is_not_padded_where_it_is_as_long_as_the_item(counts):
    items = [
        {"tokens": [1] * (count + 1), "style": [5, 6], "kind": [7] * count} for count in counts
    ]
    batch = batch_of(items)
    assert batch["style"] == [[5, 6], [5, 6]]
    assert sorted(batch["kind"]) == [[7, 7, 0, 0], [7, 7, 7, 0]]


def test_labels_that_are_not_shifted_are_refused():
    with pytest.raises(UsageError, match="has labels that equal its tokens"):
        opened([{"tokens": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}])
