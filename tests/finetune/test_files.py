"""Every ordinary form of a chat file gives the same tokens, or a message with file and line."""

import csv
import gzip
import io
import json
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from megazero.config.data import ChatConfig, DataConfig, TokenizerConfig
from megazero.data import corpus, records
from megazero.data.chat import tokenized
from megazero.data.chat.dataset import ChatFiles
from megazero.errors import UsageError
from tests.finetune.support import make_chats, write_chats
from tests.finetune.test_masks import WITH_TOOLS

PAIRS = [("Add:\n\n1, 2", "3"), ('Say "hi"; now', "hi,\nthere"), ("[1]", "{a}\t")]
MESSAGES = [
    {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
    for q, a in PAIRS
]
FORMATS = {
    "messages": MESSAGES,
    "sharegpt": [
        {"id": 1, "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
        for q, a in PAIRS
    ],
    "completion": [{"prompt": q, "completion": a} for q, a in PAIRS],
    "alpaca": [
        {"Instruction": q.partition("\n\n")[0], "input": q.partition("\n\n")[2], "output": a}
        for q, a in PAIRS
    ],
    "completion as messages": [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in MESSAGES
    ],
    "parts": [
        {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in turns]}
        for turns in (row["messages"] for row in MESSAGES)
    ],
}


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows, delimiter=","):
    quoting = csv.QUOTE_ALL if delimiter == "|" else csv.QUOTE_MINIMAL
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerow(rows[0])
    writer.writerows([x if isinstance(x, str) else json.dumps(x) for x in r.values()] for r in rows)
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


CONTAINERS = {
    "a.jsonl": lambda rows: json_lines(rows).encode(),
    "windows.json": lambda rows: ("\n" + json_lines(rows)).replace("\n", "\r\n").encode("utf-16"),
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented.json.gz": lambda rows: gzip.compress(json.dumps(rows, indent=1).encode("utf-8-sig")),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "a.csv": lambda rows: as_csv(rows).encode("utf-8-sig"),
    "excel.csv.gz": lambda rows: gzip.compress(as_csv(rows, ";").encode()),
    "spaced.csv": lambda rows: as_csv(rows, "|").replace("|", ", ").encode(),
    "a.tsv": lambda rows: as_csv(rows, "\t").encode(),
    "a.parquet": as_parquet,
}


@pytest.fixture
def read(shelf, tmp_path):
    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = DataConfig(64, chats=ChatConfig((str(tmp_path / name),), **options))
        return ChatFiles(config, TokenizerConfig("huggingface", str(shelf / "llama")), trains=True)

    return read


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_format_in_every_container_gives_the_same_tokens(read, monkeypatch, name):
    monkeypatch.setattr(records, "_CHUNK", 7)  # Records then span reads.
    clean = read("clean.jsonl", json_lines(MESSAGES)).train
    assert clean.count == len(PAIRS)
    for rows in FORMATS.values():
        assert read(name, CONTAINERS[name](rows)).train.fingerprint == clean.fingerprint


def test_tool_calls_read_alike_from_openais_sharegpts_and_parquets_forms(read):
    def openai(arguments):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "q"}, call], "tools": [{"name": "f"}]}

    def sharegpt(arguments):
        call = {"from": "function_call", "value": json.dumps({"name": "f", "arguments": arguments})}
        return {"conversations": [{"from": "human", "value": "q"}, call], "tools": '[{"name":"f"}]'}

    calls = [{"a": 1}, {"b": "x"}]  # Parquet gives each the other's key too.
    files = [
        json_lines(map(openai, calls)),
        json_lines(openai(json.dumps(call)) for call in calls),
        json_lines(map(sharegpt, calls)),
        as_parquet(list(map(openai, calls))),
    ]
    assert len({read("a", x, template=WITH_TOOLS).train.fingerprint for x in files}) == 1


GOOD = json.dumps(MESSAGES[0]) + "\n"
USER = {"role": "user", "content": "q"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + "\n" + GOOD[:40], "line 3: this is not valid JSON"),
        ("a.jsonl", GOOD + '{"text": "x"}', "line 2: its keys are ['text'], and a chat has"),
        ("a.jsonl", GOOD + json.dumps({"messages": [USER]}), "line 2: it has no assistant's"),
        ("a.jsonl", '{"messages": [{"role": "bot"}]}', "line 1: a message has the role 'bot'"),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "q"}]}', "line 1: a message has no"),
        ("a.jsonl", '{"messages": "hello"}', "line 1: messages must be a list"),
        (
            "a.jsonl",
            '{"prompt": "q", "completion": " "}',
            "line 1: its message 2 (assistant) is empty",
        ),
        ("a.jsonl", '{"prompt": "q", "completion": NaN}', "line 1: its message 2 (assistant) is"),
        ("a.jsonl", '{"prompt": "q", "completion": "a", "label": false}', "line 1: its label is"),
        ("a.jsonl", '{"messages": [], "images": ["a.png"]}', "line 1: it has images"),
        ("a.jsonl", GOOD[:-2] + ', "chat_template_kwargs": {"tools": 5}}', "line 1: tools must"),
        ("a.csv", "prompt,completion\n[{'role': 'user'}],a", "line 2: a prompt or a completion"),
        ("a.json", f"[\n{'1' * 5000}]", "line 2: this cannot be read as JSON"),
        ("a.jsonl", '{"prompt": "q", "chosen": "a"}', "line 1: it is a preference pair"),
        ("a.jsonl", b'{"prompt": "caf\xe9", "completion": "a"}', "line 1: byte 0xe9 is not UTF-8"),
        ("a.json", f"[\n{GOOD},\n{{}}\n]", "line 4: its keys are []"),
        ("a.json", f"[{GOOD.strip()}, {{}}]", "item 2: its keys are []"),
        ("a.json", f"[\n{GOOD},\n{{\n'a'}}]", "line 5: this is not valid JSON"),
        ("a.json", f"[\n{GOOD},", "line 3: the array has no end"),
        (
            "a.csv",
            'prompt,completion\n"q\nr",a\nq,a,b\n',
            "line 4: it has 3 cells, and the header 2",
        ),
        ("a.csv", 'prompt,completion\nq,a\n"q,a\n', "line 3: this is not valid CSV"),
        ("a.parquet", as_parquet([{"question": "q"}]), "row 1: its keys are ['question']"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_chat_is_named_by_file_and_line(read, name, content, message):
    with pytest.raises(UsageError, match=re.escape(f"{name}, {message}")):
        read(name, content)


@pytest.mark.parametrize("content", ["", "\n", "[]", "prompt,completion\n"])
def test_a_file_without_chats_is_refused(read, content):
    with pytest.raises(UsageError, match="has no chats to read"):
        read("a", content)


def test_skipped_chats_are_counted_at_every_start(read):
    for _ in range(2):
        files = read("a.jsonl", f"{GOOD}{{\n{GOOD}[]\n", skip_bad_lines=True)
        (notice,) = files.packed(DataConfig(64, chats=ChatConfig(()))).notices
        assert re.match(r"skipped 2 of 4 chats; the first is .*a\.jsonl, line 2:", notice)
        assert files.train.count == 2


def test_a_file_is_tokenised_again_only_if_it_its_template_or_the_cache_changes(
    read, monkeypatch, tmp_path
):
    builds, build = [], tokenized._build
    monkeypatch.setattr(tokenized, "_build", lambda *given: builds.append(1) or build(*given))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = read("a.jsonl", GOOD).train.fingerprint
    assert (read("moved.jsonl", GOOD).train.fingerprint, len(builds)) == (first, 1)
    (entry,) = tmp_path.glob("megazero/chats/*.index")
    entry.write_bytes(b"\xff" + entry.read_bytes()[1:])
    assert (read("a.jsonl").train.fingerprint, len(builds)) == (first, 2)
    assert read("a.jsonl", template=WITH_TOOLS).train.fingerprint != first
    assert read("a.jsonl", GOOD.replace("3", "4")).train.fingerprint != first


def test_workers_give_the_same_tokens_as_one_process(read, monkeypatch, tmp_path):
    monkeypatch.setattr(corpus, "_BATCH_RECORDS", 5)
    write_chats(tmp_path / "a.jsonl", make_chats(60))
    found = []
    for cores in (1, 2):
        monkeypatch.setattr(tokenized, "available_cores", lambda cores=cores: cores)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(cores)))
        found.append(read("a.jsonl").train.fingerprint)
    assert found[0] == found[1]


def test_memory_does_not_grow_with_the_text(read, monkeypatch, tmp_path):
    monkeypatch.setattr(tokenized, "available_cores", lambda: 1)
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", 2**13)
    monkeypatch.setattr(records, "_CHUNK", 2**13)
    monkeypatch.setattr("megazero.data.cache_entry._CHUNK", 2**13)
    monkeypatch.setattr("megazero.data.reading._CHUNK", 2**13)
    peaks = []
    for count in (20, 420):
        (tmp_path / "a.json").write_text(
            json.dumps([{"prompt": "q" * 2000, "completion": "a"}] * count)
        )
        tracemalloc.start()
        read("a.json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 400 * 2000 / 2  # The text takes a byte a token, and its ids four.
