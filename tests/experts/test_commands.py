"""Mixtures in and out, and in the commands around training."""

import io
import json
import math
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import megazero
import megazero.nn as mz
from megazero import cli
from megazero.diagnostics import doctor, verify
from megazero.models import router
from megazero.models.generation import Generator
from megazero.models.registry import model_from_hf
from tests.experts.support import EVERYTHING, EXPERTS, alone, assert_same_run, train
from tests.finetune import support as chats
from tests.models.commands import STEP, _commands, lines_of, run
from tests.models.test_importing import DATA, TOKENS, transformers_loss
from tests.ranks import run_ranks
from tests.training.harness import NO_DROPOUT, assert_agree, global_batch
from tests.training.oracle import MIXTURES, in_our_names, tiny_model, train_plainly

LATENT = (
    "--group-query-attention=false --multi-latent-attention --kv-lora-rank 8 --qk-head-dim 4 "
    "--qk-pos-emb-head-dim 4 --v-head-dim 12 --qk-layernorm --attention-latent-norm-epsilon 1e-6"
)
DEEPSEEK = (
    f"{LATENT} --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
    "--moe-router-bias-update-rate 0.05 --moe-router-num-groups 3 --moe-router-group-topk 2 "
    "--moe-shared-expert-intermediate-size 24 --moe-layer-freq [0,1] "
    "--moe-router-topk-scaling-factor 2"
)


def loaded(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")


@pytest.mark.parametrize("style", MIXTURES)
def test_an_export_has_the_tensors_and_the_config_that_came_in(style, tmp_path):
    tiny_model(style, layers=3).save_pretrained(tmp_path / "in")
    flags = f"--init-from-hf in {STEP} --mock-data --lr 0 --moe-router-bias-update-rate 0"
    run(tmp_path, f"pretrain {flags} --save run --ep 2 --tp 2", ranks=4)
    run(tmp_path, "export --load run --to out")
    before, after = (load_file(tmp_path / x / "model.safetensors") for x in ("in", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    before, after = (json.loads((tmp_path / x / "config.json").read_text()) for x in ("in", "out"))
    heads = before.keys() & {"num_nextn_predict_layers", "num_mtp_layers"}
    assert after.items() >= (before | dict.fromkeys(heads, 0)).items()


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("", "mixtral"),
        ("--qk-layernorm --moe-router-pre-softmax --moe-layer-freq 2", "qwen3_moe"),
        (DEEPSEEK, "deepseek_v3"),
    ],
    ids=list(MIXTURES),
)
def test_megatrons_flags_train_what_the_export_computes(flags, kind, tmp_path):
    flags = f"{EXPERTS} {flags} {DATA} {STEP} --lr 0.05 --save run --moe-aux-loss-coeff 0.1"
    evaluate = f"evaluate --load run {DATA} --metrics-file metrics"
    output = run(tmp_path, f"pretrain {flags}", "export --load run --to out", evaluate)
    assert "will refuse" not in output
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == kind
    (line,) = lines_of(tmp_path / "metrics")
    assert line["validation_loss"] == transformers_loss(tmp_path / "out")


@pytest.mark.parametrize("style", MIXTURES)
def test_generation_gives_transformers_logits(style):
    theirs, tokens = tiny_model(style, layers=3), global_batch(0)[0][:1]
    ours = Generator(model_from_hf(theirs.config.to_dict()), torch.float32, torch.device("cpu"))
    for name, values in in_our_names(theirs, lambda parameter: parameter.detach()).items():
        ours.sharded_params[name].bind(values)
    for name, bias in theirs.named_buffers():
        if name.endswith("correction_bias"):
            ours.buffers[f"layers.{name.split('.')[2]}.mlp.router.expert_bias"].copy_(bias)
    ids = tokens[0].tolist()
    ours.start(len(ids))
    logits = [ours.feed(ids[:7]), *(ours.feed([token]) for token in ids[7:])]
    torch.testing.assert_close(torch.stack(logits), theirs(tokens).logits[0, 6:])


def quantise(source, target, settings):
    """Block-scaled FP8 as DeepSeek stores it. `source` gets the values that it stands for."""
    tensors, stored = load_file(source / "model.safetensors"), {}
    for name, tensor in tensors.items():
        stored[name] = tensor
        if "proj" in name:
            blocks = [
                math.ceil(size / edge) for size, edge in zip(tensor.shape, (5, 7), strict=True)
            ]
            scales = torch.rand(blocks) / 100 + 0.01
            spread = scales.repeat_interleave(5, 0).repeat_interleave(7, 1)
            spread = spread[: tensor.shape[0], : tensor.shape[1]]
            stored[name] = (tensor / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], tensors[name] = scales, stored[name].float() * spread
    target.mkdir()
    for folder, held in ((source, tensors), (target, stored)):
        save_file({name: x.clone() for name, x in held.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | settings))


def test_fp8_weights_are_dequantised_and_exported_as_plain_ones(tmp_path):
    tiny_model("deepseek_v3", layers=2).save_pretrained(tmp_path / "plain")
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [5, 7]}
    quantise(tmp_path / "plain", tmp_path / "fp8", {"quantization_config": settings})
    flags = f"--init-from-hf fp8 {DATA} {STEP} --lr 0 --moe-router-bias-update-rate 0 --save run"
    output = run(tmp_path, f"pretrain {flags} --tp 2 --ep 2 --zero-stage 3", ranks=4)
    assert "no place" not in output
    run(tmp_path, "export --load run --to out")
    wanted, exported = (load_file(tmp_path / x / "model.safetensors") for x in ("plain", "out"))
    torch.testing.assert_close(exported, wanted, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"quantization_config": {"quant_method": "awq"}}, "awq"), ({}, "float8_e4m3fn")],
)
def test_other_quantised_weights_are_refused_by_name(settings, named, tmp_path):
    tiny_model("mixtral", layers=1).save_pretrained(tmp_path / "plain")
    quantise(tmp_path / "plain", tmp_path / "in", settings)
    assert named in run(tmp_path, f"pretrain --init-from-hf in {DATA} {STEP} --lr 0", status=2)


def chats_alone(flags):
    return run_ranks(1, chats.train_each, f"{flags} --micro-batch-size 8")[0][0][0]


@pytest.mark.parametrize("style", ["qwen3_moe", "deepseek_v3"])
def test_packed_chats_equal_transformers_and_with_losses_or_lora_one_process(style, tmp_path):
    model = tiny_model(style, layers=2)
    model.save_pretrained(tmp_path)
    chats.make_tokenizer().save_pretrained(tmp_path)
    data = chats.write_chats(tmp_path / "chats.jsonl", chats.CHATS)
    full = f"--init-from-hf {tmp_path} --data {data} --data-cache-path {tmp_path}"
    balanced = f"{full} --moe-aux-loss-coeff 0.3 --moe-z-loss-coeff 0.1"
    runs = f"{full} --moe-router-bias-update-rate 0", balanced, f"{balanced} --lora-rank 3"
    split = "--ep 2 --tp 2 --sequence-parallel --zero-stage 3 --micro-batch-size 2"
    plain, *others = run_ranks(4, chats.train_each, *(f"{x} {split}" for x in runs))[0]
    wanted = train_plainly(model, loss_of=lambda _: chats.answer_loss(model, chats.CHATS))
    assert_agree(plain[0], wanted)
    for (steps, _), flags in zip(others, runs[1:], strict=True):
        assert_agree(steps, chats_alone(flags))


class ParallelBlock(torch.nn.Module):
    def __init__(self, build, layer):
        super().__init__()
        self.norm = mz.Norm(build)
        self.attention, self.mlp = (
            mz.LatentAttention(build, layer),
            mz.MixtureOfExperts(build, layer),
        )

    def forward(self, x, context):
        normed = self.norm(x)
        return x + self.attention(normed, context) + self.mlp(normed, context)


parallel = megazero.ModelSpec(model_type="parallel", block=ParallelBlock)


def test_a_users_block_may_hold_experts_and_latent_attention():
    flags = f"{EVERYTHING} {LATENT} --model {__name__}:parallel"
    split = f"{flags} --ep 2 --tp 2 --sequence-parallel --recompute-granularity full"
    assert_same_run(run_ranks(4, train, f"{split} --micro-batch-size 3")[0], alone(flags))


def short_items(about):
    return TOKENS[:, :7]


def test_the_padding_of_a_users_items_weighs_on_no_expert(tmp_path):
    flags = f"pretrain {EVERYTHING} {NO_DROPOUT} {STEP} --lr 0 --dataset {__name__}:short_items"
    run(tmp_path, *(f"{flags} --seq-length {n} --metrics-file {n}" for n in (6, 12)))
    (tight,), (padded,) = (lines_of(tmp_path / name) for name in ("6", "12"))
    assert padded["metrics"] == pytest.approx(tight["metrics"], rel=1e-5)


class Scaled(mz.Embedding):
    def __init__(self, build):
        super().__init__(build)
        self.scale, self.watched = torch.nn.Buffer(torch.ones(())), mz.Metric("z_loss")


scaled = megazero.ModelSpec(model_type="scaled", embedding=Scaled)
dense = megazero.ModelSpec(
    model_type="dense", block=lambda build, n: mz.TransformerBlock(build, n, mlp=mz.MLP(build))
)


def test_a_users_own_buffer_need_not_be_in_the_imported_files(tmp_path):
    tiny_model("llama", layers=1).save_pretrained(tmp_path / "in")
    flags = f"--init-from-hf in {DATA} {STEP} --lr 0 --metrics-file metrics"
    run(tmp_path, f"pretrain {flags} --model {__name__}:scaled")
    assert lines_of(tmp_path / "metrics")[0]["loss"] == transformers_loss(tmp_path / "in")


def test_a_users_model_may_not_take_the_experts_metrics_or_balance_without_experts(tmp_path):
    flags = f"pretrain {EXPERTS} {STEP} --mock-data --lr 0 --model {__name__}"
    assert "z_loss is a metric of the experts" in run(tmp_path, f"{flags}:scaled", status=2)
    lines = f"{flags}:dense --log-throughput", f"{flags}:dense --moe-aux-loss-coeff 0.1"
    assert "the model's blocks have none" in run(tmp_path, *lines, status=2)


def doctor_without_kernels(folder):
    doctor._kernels = lambda *_: []
    return _commands(folder, ["doctor --expert-model-parallel-size 2"])


def test_doctor_times_the_all_to_all(tmp_path):
    ((_, output),) = run_ranks(2, doctor_without_kernels, tmp_path)[0]
    assert "GB/s of all-to-all" in output


def verify_with(noise, flags):
    """All scores nearly tie, and the layout's are off by `noise`. With none, its choice is."""
    route, join, joined = router.Router.forward, verify.join_job, []

    def noisy(self, x):
        logits = route(self, x)
        return logits - logits.detach() + 1 + len(joined) * noise * torch.rand_like(logits)

    best = router._best
    router._best = lambda scores, count: best(scores, count) + bool(joined and not noise)
    router.Router.forward = noisy
    verify.join_job = lambda config: joined.append(config) or join(config)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(out):
        return cli.main(["verify", *flags.split()]), out.getvalue()


@pytest.mark.parametrize(
    ("noise", "status", "words"),
    [(1e-6, 0, "They are no fault"), (1e-2, 1, "which is no near tie"), (0, 1, "no near tie")],
)
def test_verify_tells_a_near_tie_from_a_fault(noise, status, words, tmp_path):
    flags = f"{EXPERTS} --ep 2 --save {tmp_path} --seq-length 12"
    outcomes = run_ranks(2, verify_with, noise, flags)
    assert [ended for ended, _ in outcomes] == [status] * 2, outcomes[0][1]
    assert words in outcomes[0][1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--moe-expert-capacity-factor 1.25", "no token is ever dropped"),
        ("--moe-router-load-balancing-type sinkhorn", "sinkhorn"),
        ("--moe-router-topk 1", "add --moe-router-pre-softmax"),
        ("--moe-router-topk 13", "more than --num-experts 12"),
        ("--moe-router-enable-expert-bias", "needs --moe-router-score-function sigmoid"),
        ("--moe-router-num-groups 5", "not divisible by --moe-router-num-groups 5"),
        ("--moe-router-num-groups 3", "needs a --moe-router-group-topk"),
        ("--nproc 4 --ep 3", "use 1, 2 or 4"),
        ("--nproc 6 --tp 6 --expert-tensor-parallel-size 2", "--expert-tensor-parallel-size"),
        ("--moe-aux-loss-coeff 0.1 0.2", "--moe-aux-loss-coeff"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(flags, words, capsys):
    line = f"pretrain {EXPERTS} {STEP} --global-batch-size 24 --mock-data --lr 0 --dry-run {flags}"
    assert cli.main(line.split()) == 2
    assert words in capsys.readouterr().err
