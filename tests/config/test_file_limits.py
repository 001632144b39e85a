"""Whatever a file of settings holds, the answer is quick and short."""

import json
import time

import pytest

from megazero.config.files import MAX_FILE_BYTES, read_mapping
from tests.config.runs import BASE_FLAGS, config

CPU_SECONDS = 5  # The slowest takes under one. Work that grows faster than the text takes minutes.


def filled(unit, start="", end=""):
    return start + unit * ((MAX_FILE_BYTES - 100) // len(unit)) + end


def numbered(line, count):
    return "".join(map(line.format, range(count)))


def doubling_aliases():
    levels = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(400))
    return "a0: &a0 [x, x]\n" + "".join(levels)


def wide_aliases():
    return f"a: &a [{'x,' * 1000}]\nb: &b [{'*a,' * 1000}]\ndata_path: [{'*b,' * 1000}]\n"


TOO_MANY = "more than 70,000 keys and values"
FILES = {
    "aliases that double.yaml": (doubling_aliases, "with its aliases expanded"),
    "aliases that multiply.yaml": (wide_aliases, "with its aliases expanded"),
    "aliases of long text.yaml": (lambda: f"a: &a {'x' * 500_000}\nb: [{'*a,' * 999}]", "4 MiB"),
    "an alias of itself.yaml": (lambda: "data_path: &a [*a]", "*a, which is not defined"),
    "nesting.yaml": (lambda: filled("["), "the limit is 32 levels"),
    "nested blocks.yaml": (lambda: filled("- "), "the limit is 32 levels"),
    "a long list.yaml": (lambda: filled("a,", "data_path: [", "]"), TOO_MANY),
    "many words.yaml": (lambda: filled("a ", "test_data_path: "), "at most 65,536 values"),
    "unknown users.yaml": (lambda: "x: 1\ntest_data_path: " + numbered("~no{} ", 65_000), "key x"),
    "unknown keys.yaml": (lambda: numbered("key{}: 1\n", 30_000), "beyond these 20 problems"),
    "a long key.yaml": (lambda: filled("a", "? ", "\n: 1"), "unknown key aaa"),
    "a long number.yaml": (lambda: filled("1_", "seed: ", "x"), "seed must be a whole number"),
    "a long path.yaml": (lambda: filled("${", "save: "), "shorter than 4,096 characters"),
    "tags.yaml": (lambda: numbered("%TAG !a{}! b\n", 60_000) + "---\n", "100 %TAG directives"),
    "documents.yaml": (lambda: filled("---\n"), "starts a second document"),
    "a ramp.yaml": (lambda: "rampup_batch_size: 2 2 1e9\nglobal_batch_size: 2e9", "16,777,216"),
    "an unclosed string.json": (lambda: '{"save": "' + '\\"' * 60_000, "Unterminated string"),
    "an unclosed comment.json": (lambda: filled("/* "), "not valid JSON"),
    "strings and comments.json": (lambda: filled('""#\n'), TOO_MANY),
    "spaces.json": (lambda: filled(" ", "[,", "x"), "not valid JSON"),
    "a long number.json": (lambda: filled("9", '{"seed": ', "}"), "more than 400 digits"),
    "a long list.json": (lambda: filled("1,", '{"split": [', "]}"), TOO_MANY),
    "a dotted key.toml": (lambda: "a." * 60_000 + "a = 1", "the limit is 32 levels"),
    "nesting.toml": (lambda: "a = " + "[" * 1500, "the limit is 32 levels"),
    "tables.toml": (lambda: numbered("[a{}]\n", 69_000), "more than 2,000 keys"),
    "an unclosed string.toml": (lambda: filled("a", 'save = """'), "not valid TOML"),
    "a long number.toml": (lambda: filled("9", "seed = "), "more than 400 digits"),
}


def timed(refused, flags):
    start = time.process_time()
    message = refused(f"pretrain {BASE_FLAGS} {flags}")
    assert time.process_time() - start < CPU_SECONDS
    return message


@pytest.fixture(autouse=True)
def imported(refused):
    """The command's imports are not the file's cost."""
    refused("pretrain")


@pytest.mark.parametrize("name", FILES)
def test_a_costly_file_is_refused_quickly(name, refused, tmp_path):
    content, problem = FILES[name]
    (tmp_path / name).write_text(content())
    assert problem in timed(refused, f"--config '{name}'")


@pytest.mark.parametrize("flag", ["--topology", "--deepspeed_config"])
def test_the_other_files_are_as_quick(flag, refused, tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps({f"key{n}": 1 for n in range(50_000)}))
    (tmp_path / "open.json").write_text(FILES["an unclosed string.json"][0]())
    assert "key0" in timed(refused, f"{flag} keys.json")
    assert "Unterminated string" in timed(refused, f"{flag} open.json")


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_megatrons_largest_blend_is_within_the_limits(suffix, tmp_path):
    blend = json.dumps([word for n in range(32_767) for word in (0.5, f"part{n}")])
    form = {"yaml": "data_path: %s", "json": '{"data_path": %s}', "toml": "data_path = %s"}
    file = tmp_path / f"run.{suffix}"
    file.write_text(form[suffix] % blend)
    read = config(f"--config {file} --tokenizer-type NullTokenizer").data.blend
    assert (len(read.prefixes), read.prefixes[-1], set(read.weights)) == (32767, "part32766", {0.5})


def test_ordinary_yaml_keeps_its_meaning(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "---\nsave: &folder run\nload: *folder\nsplit: [0:2, 1K:4]\n"
        "a: ~\nb: 'null'\nc: !!str null\nd: !!null x\ne: >\n  1 x\n  2 y\n...\n"
    )
    assert read_mapping(file) == {
        "save": "run",
        "load": "run",
        "split": ["0:2", "1K:4"],
        "a": None,
        "b": "null",
        "c": "null",
        "d": None,
        "e": "1 x 2 y\n",
    }
