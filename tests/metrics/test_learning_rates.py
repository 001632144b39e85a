"""From flags to rates, against megatron-core's scheduler."""

from types import SimpleNamespace

import pytest

from megazero.optim.learning_rate import learning_rate
from tests.config.runs import config
from tests.metrics.runs import metrics, run

pytestmark = pytest.mark.filterwarnings("ignore")
megatron = pytest.importorskip("megatron.core.optimizer_param_scheduler")

BATCH = 4
STYLES = [
    *((style, None) for style in ("constant", "linear", "cosine", "inverse-square-root")),
    *(("WSD", last) for last in ("exponential", "linear", "cosine", "minus_sqrt")),
]
# Flags, and the warm-up and decay in samples that Megatron's training script makes of them.
LENGTHS = [
    ("", 0, 400),
    ("--lr-warmup-iters 7 --lr-decay-iters 80", 28, 320),
    ("--train-samples 400 --lr-warmup-samples 30 --lr-decay-samples 333", 30, 333),
    ("--lr-warmup-fraction 0.033 --lr-decay-iters 90", 0.033 * 360, 360),
]


def megatron_rates(iterations, style, warmup, decay, last=None):
    """Each update's rates: the ordinary one, and the embeddings'."""
    groups = [{}, {"max_lr": 0.05, "min_lr": 0.02}]
    scheduler = megatron.OptimizerParamScheduler(
        SimpleNamespace(param_groups=groups),
        init_lr=0.0005,
        max_lr=0.01,
        min_lr=0.002,
        lr_warmup_steps=warmup,
        lr_decay_steps=decay,
        lr_decay_style=style,
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=20 * BATCH,
        lr_wsd_decay_style=last,
    )
    for _ in range(iterations):
        yield [group["lr"] for group in groups]
        scheduler.step(BATCH)


RATES = "--min-lr 0.002 --lr-warmup-init 0.0005 --decoupled-lr 0.05 --decoupled-min-lr 0.02"


@pytest.mark.parametrize(("lengths", "warmup", "decay"), LENGTHS)
@pytest.mark.parametrize(("style", "last"), STYLES)
def test_every_schedule_equals_megatrons(style, last, lengths, warmup, decay):
    flags = f"--global-batch-size {BATCH} {RATES} --lr-decay-style {style} {lengths}"
    if last:
        unit = f"samples {20 * BATCH}" if "samples" in lengths else "iters 20"
        flags += f" --lr-wsd-decay-style {last} --lr-wsd-decay-{unit}"
    schedule = config(flags).learning_rate
    for done, rates in enumerate(megatron_rates(105, style, warmup, decay, last)):
        ours = [learning_rate(schedule, done * BATCH, embedding=own) for own in (False, True)]
        assert ours == pytest.approx(rates, rel=1e-12, abs=0), done


def test_a_run_follows_the_schedule_and_skipped_steps_do_not_move_it(tmp_path):
    flags = "--train-iters 16 --lr-warmup-iters 3 --lr-decay-style cosine"
    run(tmp_path, f"{flags} {RATES} --fp16 --initial-loss-scale {2**21} --hysteresis 1")
    lines = metrics(tmp_path)
    rates = [line["learning_rate"] for line in lines if not line["skipped"]]
    assert 4 < len(rates) < len(lines)
    expected = [rate for rate, _ in megatron_rates(len(rates), "cosine", 3 * BATCH, 16 * BATCH)]
    assert rates == pytest.approx(expected, rel=1e-12, abs=0)
