import pytest

from megazero.config.files import read_mapping
from tests.config.runs import config, parse, refusal, reloaded

FLAGS = "--lr 1e-4 --swiglu --tp 2 --seed 10"
CLEAN = {
    "yaml": "lr: 0.0001\nswiglu: true\ntp: 2\nseed: 10\n",
    "json": '{\n"lr": 0.0001,\n"swiglu": true,\n"tp": 2,\n"seed": 10\n}\n',
    "toml": "lr = 0.0001\nswiglu = true\ntp = 2\nseed = 10\n",
}
VARIANTS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "comments": lambda text: text.replace("\n", ' # "why"\n').encode(),
    "exponent": lambda text: text.replace("0.0001", "1e-4").encode(),
    "capital True": lambda text: text.replace("true", "True").encode(),
    "quoted number": lambda text: text.replace("10", '"10"').encode(),
    "dashes": lambda text: text.replace("tp", "tensor-model-parallel-size").encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("syntax", CLEAN)
def test_ordinary_variant_gives_the_command_lines_run(syntax, variant, write):
    file = write(f"run.{syntax}", VARIANTS[variant](CLEAN[syntax]))
    assert config(f"--config {file}") == config(FLAGS)


def test_json_takes_comments_and_trailing_commas_but_not_inside_strings(write):
    file = write("run.json", '/* a\nb */ {"save": "x//y,}#True", // c\n}')
    assert config(f"--config {file}").checkpoint.save == "x//y,}#True"


NO_BREAK = {  # Each · stands for a no-break space.
    "plain.yaml": "# é日😀·\nsave:·a·b-·c,·d··#·why\nsplit·:\n··-·1\n··-·2·\n",
    "quoted.yaml": "save:·&name·'a·b-·c,·d'·\nsplit:·[·1,·\"2\"·]\n",
    "folded.yaml": "save:·>-\n··a·b-·c,·d\nsplit:·[1,\n··2]\n",
    "run.json": '{·//·"why\n··"save":·"a·b-·c,·d",\n··"split"·:·["1",·"2",·]·}',
    "run.toml": '#·"why\n··save·=·"a·b-·c,·d"·\nsplit·=·[\'1\',·"""2"""]',
}


@pytest.mark.parametrize("name", NO_BREAK)
def test_a_no_break_space_stays_inside_a_value_and_is_a_space_outside(name, write):
    file = write(name, NO_BREAK[name].replace("·", "\xa0"))
    assert read_mapping(file) == {"save": "a\xa0b-\xa0c,\xa0d", "split": ["1", "2"]}


def test_a_path_keeps_its_no_break_space(write):
    file = write("run.yaml", "save:\xa0my\xa0run\n")
    assert config(f"--config {file}").checkpoint.save == "my\xa0run"


def test_yaml_does_not_guess_types(write):
    text = "seed: 010\nstep_batch_size_schedule: 0:32\nwandb_project: no\nsave: 2026-01-01\n"
    run = config(f"--config {write('run.yaml', text)}")
    assert (run.training.seed, run.training.batch.final_size) == (10, 32)
    assert (run.logging.wandb_project, run.checkpoint.save) == ("no", "2026-01-01")


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.yaml", "recompute_granularty: full", "did you mean recompute_granularity?"),
        ("a.yaml", "seed: 1\nseed: 2", "the key seed is repeated"),
        ("a.json", '{"seed": 1, "seed": 2}', "the key seed is repeated"),
        ("a.toml", "seed = 1\nseed = 2", "(the key is repeated): seed = 2"),
        ("a.yaml", "tp: 1\ntensor-model-parallel-size: 2", "tensor-model-parallel-size repeats tp"),
        ("a.toml", "[model]\nnum_layers = 2", "settings go at the top level"),
        ("a.yaml", "swiglu: [false]", "swiglu must be true or false"),
        ("a.json", '{"num_layers": true}', "num_layers must be a whole number"),
        ("a.yaml", "lr: 0,001", "lr must be a number"),
        ("a.yaml", "fp4_format: e2m1", "fp4_format is refused"),
        ("a.yaml", "config: b.yaml", "pass it as --config"),
        ("a.yaml", "- seed", "expected keys with values"),
        ("a.yaml", "seed: 1\n\ttp: 2", "line 2 is not valid YAML"),
        ("a.json", '{"seed": 1\n"tp": 2}', "line 2 is not valid JSON"),
        ("a.yaml", "\n", "is empty"),
        ("a.yaml", "seed: 1\nsave: café".encode("latin-1"), "line 2 is not UTF-8"),
        ("a.yaml", b"\xef\xbb\xbfseed: 1\n\xe9", "line 2 is not UTF-8"),
        ("a.yaml", "seed: 1\ntp: 2".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="nested"),
        pytest.param("a.yaml", "#" * (2**20 + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_bad_file_is_named_with_its_cause(name, content, problem, write):
    file = write(name, content)
    message = refusal(f"--config {file}")
    assert message.startswith(str(file))
    assert problem in message


def test_missing_file_is_the_only_problem_reported(tmp_path):
    message = refusal(f"--config {tmp_path}/absent.yaml", defaults=None)
    assert message == f"cannot read {tmp_path}/absent.yaml: No such file or directory"


def test_command_line_beats_topology_beats_later_file_beats_earlier(write):
    first = write("1.yaml", "seed: 1\nlr: 1\ntp: 1\npp: 1\nswiglu: on\nsave: s\nclip_grad: 3")
    second = write("2.toml", "seed = 2\ntp = 2\npp = 2")
    third = write("3.yaml", "save: null")
    topology = write("t.json", '{"tp": 3, "pp": 3}')
    run = config(
        f"--pp 4 --topology {topology} --config {first} --config {second} --config {third} "
        "--swiglu=false"
    )
    assert (run.optimizer.clip_norm, run.training.seed) == (3, 2)
    assert (run.layout.tensor, run.layout.pipeline) == (3, 4)
    assert (run.model.activation, run.checkpoint.save) == ("gelu_tanh", None)


def test_another_unit_on_the_command_line_replaces_the_files(write):
    file = write("run.yaml", "train_tokens: 1e9\nlr_warmup_tokens: 1e6\nbf16: true")
    run = config(f"--config {file} --train-iters 5 --lr-warmup-iters 0 --fp16")
    assert (run.training.iterations, run.learning_rate.warmup_samples) == (5, 0)
    assert run.precision.dtype == "float16"


def test_topology_file_takes_layout_keys_only(write):
    file = write("topology.yaml", "tp: 2\nglobal_batch_size: 8")
    assert "global_batch_size is not a layout key" in refusal(f"--topology {file}")


def test_saved_settings_keep_the_batch_on_another_world(tmp_path):
    reloaded(parse("--dp 4"), tmp_path)
    run = config(f"--config {tmp_path}/saved.json", world_size=2, defaults=None)
    assert (run.layout.data, run.training.batch.final_size) == (2, 8)
