"""Corpora as people have them, through `megazero preprocess`."""

import bz2
import gzip
import io
import json
import lzma
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
import zstandard

from tests.data.helpers import EOD, NULL, command, json_lines, random_documents, read_dataset

SCRIPT = Path(__file__).parents[2] / "tools/preprocess_data.py"
TEXTS = ["The café opened.", "  Indented,\u2028and 日本語 😀", "Last one"]
JSONL, PLAIN = json_lines(TEXTS), "\n".join(TEXTS) + "\n"


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=2)
    return file.getvalue()


def in_two(compress):
    return compress(JSONL.encode()[:30]) + compress(JSONL.encode()[30:])


def as_text(documents):
    return json_lines(" ".join(map(str, document[:-1])) for document in documents)


@pytest.fixture
def preprocess(tmp_path, sentencepiece_model, capsys):
    """Returns the documents as text, or the message of a refusal that left no files."""
    library = sentencepiece.SentencePieceProcessor(str(sentencepiece_model))

    def run(name, content, *flags):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        paths = ("--input", tmp_path / name, "--output-prefix", tmp_path / "out/a")
        tokenizer = ("--tokenizer-model", sentencepiece_model, "--append-eod")
        status = command("preprocess", *paths, *tokenizer, *flags)
        if status:
            assert status == 2
            assert not list(tmp_path.glob("out/*"))
            return capsys.readouterr().err
        documents = read_dataset(tmp_path / "out/a_text_document")
        assert all(ids.index(library.eos_id()) == len(ids) - 1 for ids in documents)
        return library.decode(documents)

    return run


VARIANTS = {
    "clean.jsonl": JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank-lines.json": "\n" + JSONL.replace("\n", "\n \n\n"),
    "no-final-newline.jsonl": JSONL.rstrip(),
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "joined-marks.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-big-endian.jsonl": f"\ufeff{JSONL}".encode("utf-16-be"),
    "utf16-unmarked.txt": PLAIN.encode("utf-16-le"),
    "utf16.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "escaped.jsonl": "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS),
    "empty-documents.jsonl": json_lines(["", TEXTS[0], None, *TEXTS[1:]]),
    "misnamed.txt": JSONL,
    "no-suffix": JSONL,
    "odd[name].JSONL": JSONL,
    "a.jsonl.gz": in_two(gzip.compress),
    "a.jsonl.zst": in_two(zstandard.compress),
    "a.jsonl.xz": in_two(lzma.compress),
    "a.jsonl.bz2": in_two(bz2.compress),
    "compressed.jsonl": gzip.compress(JSONL.encode("utf-8-sig")),
    "unpacked.jsonl.gz": JSONL,
    "plain.txt": PLAIN,
    "windows.txt": PLAIN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "plain.txt.zst": zstandard.compress(PLAIN.encode()),
    "a.parquet": parquet(id=[1, 2, 3, 4], text=[*TEXTS, None]),
    "binary-column": parquet(text=[text.encode() for text in TEXTS]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_form_of_a_corpus_gives_the_same_documents(preprocess, name):
    assert preprocess(name, VARIANTS[name]) == TEXTS


REFUSED = {
    "bad.jsonl": (JSONL + "\n{'text': 1}\n", "line 5: this is not valid JSON"),
    "cut.jsonl": (JSONL[:-5], "line 3: this is not valid JSON"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "line 1: this is not valid JSON"),
    "key.jsonl": (JSONL + '{"body": "x"}', "line 4: there is no key 'text'; choose among ['body']"),
    "number.jsonl": (json_lines(["a", 5]), "line 2: 'text' must be a string, not 5"),
    "array.json": (json.dumps([{"text": "a"}]), "line 1: JSON Lines has one whole object"),
    "indented.json": (json.dumps({"text": "a"}, indent=2), "line 1: JSON Lines has one whole"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: \\ud83d is half of a surrogate pair"),
    "latin.jsonl": (json_lines(["a", "café"]).encode("latin-1"), "line 2: byte 0xe9 is not UTF-8"),
    "latin.txt": ("a\n\ncafé".encode("latin-1"), "line 3: byte 0xe9 is not UTF-8"),
    "archive.txt": (b"corpus.txt".ljust(100, b"\0") + PLAIN.encode(), "is not UTF-8 text"),
    "cut-utf16.txt": (PLAIN.encode("utf-16")[:-1], "damaged or truncated"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "truncated"),
    "cut.jsonl.zst": (zstandard.compress(JSONL.encode())[:-5], "truncated"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-5], "truncated"),
    "garbled.zst": (zstandard.compress(JSONL.encode())[:4] + b"\xff" * 40, "damaged"),
    "cut.parquet": (parquet(text=TEXTS)[:-20], "as Parquet"),
    "column.parquet": (parquet(body=TEXTS), "has no column 'text'; choose among ['body']"),
    "list.parquet": (parquet(text=[None, ["a"]]), "row 2: 'text' must be a string"),
    "table.csv": ("id,text\n1,a\n", "cannot tell the format"),
    "empty.jsonl": ("", "has no documents"),
    "all-empty.jsonl": (json_lines(["", ""]), "has no documents under 'text' (2 empty"),
    "absent*.jsonl": (None, "matches no file"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_corpus_is_refused_by_file_and_cause(preprocess, name):
    content, cause = REFUSED[name]
    message = preprocess(name, content)
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", ["a", " b", "c"]),
        ("paragraph", ["a\n b", "c"]),
        ("file", ["a\n b\n\n\nc"]),
    ],
)
def test_plain_text_is_cut_as_asked(preprocess, unit, expected):
    flags = ("--input-format", "text", "--text-document", unit)
    assert preprocess("a.py", "\r\na\r\n b\r\n\r\n\r\nc\r\n\r\n", *flags) == expected


def test_text_is_kept_as_it_is(preprocess):
    texts = ["a stray\0", "cafe\u0301\xa0 ", "\x1b[1m<b>bold</b>\x0c"]
    assert preprocess("a.txt", "\n".join(texts)) == texts


def test_globs_are_read_in_name_order(preprocess, tmp_path):
    for name, text in zip(("a/2.txt", "b/1.txt", "b/c/0.txt"), TEXTS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    assert "is a folder" in preprocess("b", None)
    assert preprocess("**/*.txt", None) == TEXTS


def test_each_key_gets_a_dataset(preprocess, tmp_path):
    line = '{"text": "one\ttwo", "title": "x"}\n'
    assert preprocess("a.jsonl", line * 2, "--json-keys", "title", "text") == ["one\ttwo"] * 2
    assert len(read_dataset(tmp_path / "out/a_title_document")) == 2


def test_skipped_documents_are_counted(preprocess, capsys):
    content = "{oops\n" + json_lines(["", "x" * 500]) + JSONL
    assert preprocess("a.jsonl", content, "--skip-bad-lines", "--max-document-size", 99) == TEXTS
    printed = capsys.readouterr()
    assert "3 documents" in printed.out
    assert "skipped 1 empty; skipped 2 bad" in printed.out
    assert "line 3: the document is over the limit" in printed.err


@pytest.mark.parametrize(("piece", "unit"), [(b"x", "line"), (b"x" * 999 + b"\n", "file")])
def test_an_oversized_document_is_refused_without_reading_it(preprocess, piece, unit):
    frame = zstandard.compress(piece * (2**22 // len(piece)))
    padding = b"\x50\x2a\x4d\x18" + (2048).to_bytes(4, "little") + bytes(2048)
    content = (frame + padding) * 2**10  # Four gibibytes of text.
    tracemalloc.start()
    message = preprocess("a.txt.zst", content, "--text-document", unit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "line 1: the document is over the limit of 16777216 characters" in message
    assert peak < 2**28


@pytest.mark.parametrize(
    ("name", "package"), [("a.parquet", "pyarrow"), ("a.jsonl.zst", "zstandard")]
)
def test_a_missing_optional_package_is_named(preprocess, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"needs the {package} package" in preprocess(name, VARIANTS[name])


def test_megatrons_other_flags_get_a_notice_or_a_refusal(preprocess, capsys):
    assert "--split-sentences" in preprocess("a.jsonl", JSONL, "--split-sentences")
    assert "usage" not in preprocess("a.jsonl", JSONL, "--workers", 0)
    flags = ("--partitions", 2, "--keep-sequential-samples", "--dataset-impl", "mmap")
    unread = ("--tokenizer-type", "Llama2Tokenizer", "--vocab-file", "vocab.json")
    assert preprocess("a.jsonl", JSONL, *flags, *unread, "--log-interval", 2) == TEXTS
    printed = capsys.readouterr().err
    assert printed.count("has no effect") == 3
    assert "--vocab-file has no effect with --tokenizer-type Llama2Tokenizer" in printed
    assert "processed 3 documents, 100% of the input" in printed


def test_a_terminal_gets_a_progress_bar(preprocess, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert preprocess("a.jsonl", JSONL) == TEXTS
    assert "3 documents" in capsys.readouterr().err


def run_null(folder, content, *flags):
    (folder / "in.jsonl").write_text(content)
    paths = ("--input", folder / "in.jsonl", "--output-prefix", folder / "out")
    return command("preprocess", *paths, *NULL, "--append-eod", *flags)


def written(folder):
    return {path.name: path.read_bytes() for path in folder.glob("out*")}


def test_any_number_of_workers_writes_the_same_bytes_or_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megazero.data.corpus._BATCH_RECORDS", 7)
    documents = random_documents(500)
    assert run_null(tmp_path, as_text(documents), "--workers", 1) == 0
    assert read_dataset(tmp_path / "out_text_document") == [d for d in documents if d != [EOD]]
    alone = written(tmp_path)
    assert run_null(tmp_path, as_text(documents), "--workers", 3) == 0
    assert written(tmp_path) == alone
    assert run_null(tmp_path, as_text(documents[:400]) + "{\n" * 50, "--workers", 2) == 2
    assert "in.jsonl, line 401: " in capsys.readouterr().err
    assert written(tmp_path) == alone


def test_no_id_wraps(tmp_path, capsys):
    content = json_lines(["1", "70000"])
    assert run_null(tmp_path, content) == 2
    assert "line 2: token 70000 is beyond --vocab-size 101" in capsys.readouterr().err
    assert run_null(tmp_path, json_lines(["-1"])) == 2
    assert run_null(tmp_path, content, "--vocab-size", 70002) == 0
    assert read_dataset(tmp_path / "out_text_document") == [[1, 70001], [70000, 70001]]


def test_an_output_that_cannot_be_written_is_refused(tmp_path, capsys):
    assert run_null(tmp_path, JSONL, "--output-prefix", tmp_path / "in.jsonl/a") == 2
    assert "cannot write to --output-prefix" in capsys.readouterr().err


def start_script(folder, *flags):
    words = [SCRIPT, "--input", "/dev/stdin", "--output-prefix", "out", *NULL, *flags]
    (folder / "torch.py").write_text("raise ImportError('preprocessing must not need torch')")
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def test_the_script_reads_a_pipe_from_any_folder_without_torch(tmp_path):
    with start_script(tmp_path, "--workers", 2) as script:
        _, errors = script.communicate(json_lines(["1 2 3"] * 40_000).encode(), timeout=60)
    assert script.returncode == 0, errors
    assert read_dataset(tmp_path / "out_text_document") == [[1, 2, 3]] * 40_000


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_stopped_run_leaves_no_dataset_and_no_workers(tmp_path, stop):
    with start_script(tmp_path, "--workers", 2) as script:
        while not any(path.stat().st_size for path in tmp_path.glob("out*.bin.*")):
            script.stdin.write(json_lines(["1 2 3"] * 10_000).encode())
            time.sleep(0.01)
        script.send_signal(stop)
        script.communicate(timeout=30)  # Returns once the workers, who share stderr, are gone.
    assert script.returncode != 0
    left = {path.suffix for path in tmp_path.glob("out*")}
    assert left == ({".partial"} if stop == signal.SIGKILL else set())
    assert run_null(tmp_path, json_lines(["1"])) == 0
    assert sorted(written(tmp_path)) == ["out_text_document.bin", "out_text_document.idx"]
