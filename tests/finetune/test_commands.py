"""`megazero finetune`, and the other commands on what it saves."""

import io
import json
import os
import re
import shutil
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

from megazero import cli
from megazero.checkpoint.reader import Checkpoint
from megazero.diagnostics.dry_run import dry_run
from megazero.training.job import prepare_job
from tests.finetune.support import CHATS, TEMPLATE, answer_loss, make_chats, write_chats
from tests.models.commands import _commands, lines_of, run
from tests.ranks import run_ranks

DATA = "--data chats.jsonl --data-cache-path cache"
TUNE = f"finetune {DATA} --init-from-hf llama --lr 0.02 --epochs 2 --global-batch-size 4"
LORA = "--lora-rank 4 --lora-alpha 6"


@pytest.fixture
def folder(shelf, tmp_path):
    shutil.copytree(shelf, tmp_path, dirs_exist_ok=True)
    return tmp_path


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def losses(path):
    return [line["loss"] for line in lines_of(path)]


@pytest.mark.parametrize(
    ("style", "targets"), [("llama", "k_proj v_proj down_proj"), ("gpt2", "all-linear")]
)
def test_peft_loads_the_adapter_and_the_merged_model_gives_the_same_logits(folder, style, targets):
    write_chats(folder / "valid.jsonl", valid := make_chats(5, seed=1))
    flags = f"--init-from-hf {style} {LORA} --lora-targets {targets} --valid-data-path valid.jsonl"
    run(folder, f"{TUNE} {flags} --tp 2 --zero-stage 3 --save out --metrics-file m", ranks=4)
    run(
        folder,
        "export --load out --to adapter",
        "export --load out --to merged --merge-lora",
        "evaluate --load out --data-cache-path cache --metrics-file again",
    )
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    saved = safetensors.torch.load_file(folder / "adapter/adapter_model.safetensors")
    assert saved.keys() == peft.get_peft_model_state_dict(adapted).keys()
    ids = torch.arange(40)[None]
    with torch.no_grad():
        logits, merged, base = (
            m(ids).logits for m in (adapted, *map(load, (folder / "merged", folder / style)))
        )
        wanted = answer_loss(adapted, valid).item()
    assert (
        (merged - logits).abs().max()
        < 1e-5 * logits.abs().max()
        < (base - logits).abs().max() / 1e3
    )
    assert lines_of(folder / "m")[-1]["final_validation_loss"] == pytest.approx(wanted, rel=1e-5)
    assert lines_of(folder / "again")[0]["validation_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("lora", ["", f"{LORA} --lora-dropout 0.1"], ids=["full", "lora"])
def test_a_resume_in_another_layout_gives_the_unbroken_run(folder, lora):
    tune = f"{TUNE} {lora} --load out --save out --metrics-file parts"
    output = run(folder, f"{TUNE} {lora} --metrics-file whole", f"{tune} --exit-interval 1")
    assert "only the tokens in [[ ]] have a loss: <bos><turn>" in output
    assert "there is no --save" in output
    run(folder, f"{tune} --pp 2 --zero-stage 2 --async-save --save-interval 1", ranks=4)
    assert losses(folder / "parts") == pytest.approx(losses(folder / "whole"), rel=1e-5)
    names = Checkpoint(folder / "out/iter_0000001").tensors
    assert all((".lora." in name) == bool(lora) for name in names)

    write_chats(folder / "chats.jsonl", CHATS[1:])
    assert "cannot go on with other chats" in run(folder, tune, status=2)
    assert "starting at iteration 0" in run(folder, f"{tune} --finetune --save next --epochs 1")


def test_adapters_are_refused_on_another_base_and_follow_one_that_has_moved(folder):
    run(folder, f"{TUNE} {LORA} --save out", "export --load out --to before --merge-lora")
    (folder / "llama").rename(folder / "moved")
    export = "export --load out --to after --merge-lora"
    assert "If that has moved, give --base" in run(folder, export, status=2)
    run(folder, f"{export} --base moved")
    assert "give its place with --init-from-hf" in run(folder, "evaluate --load out", status=2)
    before, after = (folder / name / "model.safetensors" for name in ("before", "after"))
    assert before.read_bytes() == after.read_bytes()
    for command in (
        f"{TUNE} {LORA} --load out --init-from-hf before",
        "generate --load out --base before",
        "export --load out --to peft --base before",
    ):
        assert "does not have the weights that the adapters" in run(folder, command, status=2)
    output = run(folder, f"{TUNE} --load out --init-from-hf moved", status=2)
    assert "--lora-rank is off; the checkpoint has 4" in output


def converse(folder, command, lines):
    sys.stdin = io.StringIO(lines)
    return _commands(folder, [command])


def test_a_resume_with_another_batch_reads_the_rest_of_the_epochs(folder):
    write_chats(folder / "chats.jsonl", make_chats(40))
    tune = f"finetune {DATA} --init-from-hf llama --save out --load out --metrics-file m"
    output = run(folder, f"{tune} --exit-interval 2", f"{tune} --global-batch-size 7")
    samples = int(re.search(r"packed into (\d+) samples", output)[1])
    assert lines_of(folder / "m")[-1]["consumed_samples"] == 3 * samples


@pytest.mark.parametrize("lora", ["", LORA], ids=["full", "lora"])
def test_it_learns_another_template_and_chats_in_it_as_transformers_does(folder, lora):
    turns = [("user", "a"), ("assistant", "yes"), ("user", "b"), ("assistant", "no")]
    chat = [{"role": role, "content": text} for role, text in turns]
    write_chats(folder / "chats.jsonl", [chat])
    (folder / "own.jinja").write_text(template := TEMPLATE.replace(":", "="))
    run(folder, f"{TUNE} {lora} --epochs 60 --seq-length 40 --chat-template own.jinja --save out")
    (folder / "own.jinja").unlink()
    ask = "generate --load out --chat --temperature 0"
    assert run_ranks(1, converse, folder, ask, "a\n\nb\n") == [[(0, "yes\nno\n")]]
    output = run(
        folder, f"{ask} --prompt a", "export --load out --to hf" + " --merge-lora" * bool(lora)
    )
    assert output.startswith("yes\n")

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    assert tokenizer.chat_template == template
    prompt = tokenizer.apply_chat_template(
        chat[:3], add_generation_prompt=True, return_tensors="pt"
    )
    (ids,) = load(folder / "hf").generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(ids).endswith("<turn>a=no<end>")


def in_ascii(folder, command):
    os.chdir(folder)
    sys.stdout = io.TextIOWrapper(output := io.BytesIO(), "ascii", write_through=True)
    return cli.main(command.split()), output.getvalue()


def test_a_character_that_the_locale_lacks_is_shown_escaped(folder):
    tokenizer = folder / "llama/tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"~"', '"\\u00e9"'))
    (folder / "chats.jsonl").write_text('{"prompt": "q", "completion": "\\u00e9"}')
    ((status, output),) = run_ranks(1, in_ascii, folder, TUNE)
    assert status == 0 and rb"[[\xe9<end>]]" in output


def test_verify_plan_samples_and_a_dry_run_know_chats_and_lora(folder):
    flags = f"{DATA} --init-from-hf llama {LORA} --lora-dropout 0.1 --tp 2 --sequence-parallel"
    assert "computes what one process does" in run(folder, f"verify {flags} --save .", ranks=2)
    output = run(
        folder,
        f"finetune {flags} --tp 1 --dry-run",
        f"plan {flags} --gpus 2 --gpu h200 --seq-length 128 --global-batch-size 4",
        f"samples {flags} --iteration 1",
    )
    assert "peak memory" in output and "<end>]]" in output


def test_with_lora_in_bf16_an_8b_model_takes_under_two_and_a_half_bytes_a_parameter(folder):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    flags = f"--hf-config {folder} --mock-data --seq-length 64 --micro-batch-size 1 --bf16"
    flags += " --lora-rank 16 --lr 1 --train-iters 1 --kernel-backend torch --dry-run"
    state = dry_run(prepare_job(flags.split()).config, 0).state_bytes
    base, adapters = 8_030_261_248, 41_943_040  # As PEFT counts Llama 3 8B's.
    assert state == pytest.approx(2 * base + (2 + 4 + 4 + 8) * adapters, rel=1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("finetune --init-from-hf llama", "--data is required"),
        (f"finetune {DATA} --load x", "--init-from-hf is required"),
        (f"pretrain {DATA} --hf-config llama {LORA}", "--lora-rank needs --init-from-hf"),
    ],
)
def test_the_command_says_what_it_lacks(folder, command, message):
    assert message in run(folder, command, status=2)
