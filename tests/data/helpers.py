"""Small datasets and corpora, and readers that share no code with megazero's."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from megazero import cli
from megazero.data import held_out
from megazero.data.indexed import write_documents
from megazero.data.indexer import Indexer
from megazero.data.mix import by_key, plan_mix
from megazero.data.mixed_samples import MixedSamples
from megazero.data.sources import open_sources

VOCAB, EOD = 101, 100
NULL = ("--tokenizer-type", "NullTokenizer", "--vocab-size", VOCAB)


def random_documents(count, seed=0, longest=40):
    random = np.random.default_rng(seed)
    return [
        [*random.integers(0, EOD, random.integers(longest)).tolist(), EOD] for _ in range(count)
    ]


def write_dataset(prefix, documents, vocab_size=VOCAB):
    with write_documents(str(prefix), vocab_size) as writer:
        writer.add(np.concatenate(documents), np.array([len(d) for d in documents]))
    return str(prefix)


def read_dataset(prefix):
    index = Path(f"{prefix}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    lengths = np.frombuffer(index, "<i4", count, 34)
    tokens = np.fromfile(f"{prefix}.bin", {8: "<u2", 4: "<i4"}[code])
    assert lengths.sum() == len(tokens)
    return [document.tolist() for document in np.split(tokens, lengths.cumsum()[:-1])]


def splits_of(config, train=20, valid=0, test=0, seed=1234, vocab_size=VOCAB, eod=EOD):
    """A new run's. Of one dataset, `train` has the whole order, as Megatron's has."""
    sources = open_sources(config, vocab_size, eod)
    indexer, samples = Indexer(config, sources), None
    if train:
        mix = plan_mix(None, sources.train, range(train), seed, indexer)
        if [source.weight for source in sources.train] == [None]:
            train = mix.streams[0].lengths[0]
        samples = MixedSamples(mix, by_key(sources.train), range(train), indexer)
    return SimpleNamespace(
        train=samples,
        valid=held_out.blended("validation", sources.valid, valid, seed, indexer),
        test=held_out.blended("test", sources.test, test, seed, indexer),
        fingerprint=sources.fingerprint,
        notices=tuple(dict.fromkeys(indexer.notices)),
    )


def rows(samples, count=None):
    return [samples[index].tolist() for index in range(count or len(samples))]


def json_lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def command(*words):
    return cli.main([str(word) for word in words])
