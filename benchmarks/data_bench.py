"""The processor time to open a dataset and its sample order, and to read a sample.

python -m benchmarks.data_bench [--documents N] [--mean-length N] [--epochs N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from megazero.data.cache import IndexCache
from megazero.data.indexed import IndexedDocuments, write_documents
from megazero.data.samples import Order, PackedSamples

VOCAB, SEQ_LENGTH, READS = 50257, 2048, 5000


def write_dataset(prefix: str, documents: int, mean_length: int) -> int:
    """Returns its count of tokens."""
    random = np.random.default_rng(0)
    with write_documents(prefix, VOCAB) as writer:
        for first in range(0, documents, 10_000):
            lengths = random.integers(1, 2 * mean_length, min(10_000, documents - first))
            writer.add(np.ones(lengths.sum(), np.uint16), lengths)
    return writer.tokens


def open_samples(prefix: str, wanted: int) -> PackedSamples:
    documents, cache = IndexedDocuments(prefix, VOCAB), IndexCache(Path(prefix, "cache"), [])
    part = range(len(documents.lengths))
    return PackedSamples(documents, part, Order(0, wanted), SEQ_LENGTH, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10_000_000)
    parser.add_argument("--mean-length", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/dataset"
        tokens = write_dataset(prefix, options.documents, options.mean_length)
        for start in ("first start", "cached start"):
            began = time.process_time()
            samples = open_samples(prefix, options.epochs * tokens // SEQ_LENGTH - 1)
            print(f"{start}: {time.process_time() - began:.2f} s")
        began = time.process_time()
        for index in range(READS):
            samples[index % len(samples)]
        print(f"a sample: {(time.process_time() - began) / READS * 1e6:.0f} us")


if __name__ == "__main__":
    main()
