"""The balancing losses and the bias, against their formulas on transformers' router logits."""

import pytest
import torch
import torch.nn.functional as F

from tests.experts.support import train
from tests.ranks import run_ranks
from tests.training.harness import BATCH, LENGTH, assert_agree, global_batch
from tests.training.oracle import masked_loss, tiny_model, train_plainly

COEFFICIENTS = {"seq_load_balancing_loss": 0.3, "global_load_balancing_loss": 0.2, "z_loss": 0.05}
RATE = 0.03
FLAGS = (
    "--moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.3 0.2 "
    f"--moe-z-loss-coeff 0.05 --moe-router-bias-update-rate {RATE} --moe-per-layer-logging"
)


class Formulas:
    """One step's loss at each call. What a step counts takes effect in the next."""

    def __init__(self, model):
        self.model, self.k, self.metrics = model, model.config.num_experts_per_tok, []
        self.routers = {
            number: block.mlp.gate
            for number, block in enumerate(model.model.layers)
            if hasattr(block.mlp, "gate")
        }
        self.shares = dict.fromkeys(self.routers, torch.full((12,), 1 / 12))
        self.outputs = {}
        for router in self.routers.values():
            router.register_forward_hook(lambda module, _, out: self.outputs.update({module: out}))

    def __call__(self, step):
        loss, by_layer = masked_loss(self.model, *global_batch(step)), {}
        for number, router in self.routers.items():
            by_layer[number] = values = self._of_layer(number, router)
            loss = loss + sum(factor * values[name] for name, factor in COEFFICIENTS.items())
        metrics = {
            f"moe/{name}_layer_{number}": value.item()
            for number, values in by_layer.items()
            for name, value in values.items()
        }
        for name in values:
            metrics[name] = sum(each[name].item() for each in by_layer.values()) / len(by_layer)
        self.metrics.append(metrics)
        return loss

    def _of_layer(self, number, router):
        logits, _, chosen = self.outputs[router]
        biased = hasattr(router, "e_score_correction_bias")
        p = F.normalize(logits.sigmoid(), p=1, dim=1) if biased else logits.softmax(1)
        c = F.one_hot(p.topk(self.k).indices, 12).sum(1).float()
        p_rows, c_rows = (x.view(BATCH, LENGTH, 12).sum(1) for x in (p, c))
        load = chosen.flatten().bincount(minlength=12).float()
        values = {
            "seq_load_balancing_loss": 12 / (self.k * LENGTH**2) * (c_rows * p_rows).sum(1).mean(),
            "global_load_balancing_loss": 12 * self.shares[number] @ p.mean(0),
            "z_loss": logits.logsumexp(1).square().mean(),
            "load_imbalance": load.max() / load.mean(),
        }
        self.shares[number] = c.sum(0) / c.sum()
        if biased:
            router.e_score_correction_bias += RATE * (load.mean() - load).sign()
        return values


@pytest.mark.parametrize("style", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_gradients_metrics_and_the_bias_follow_the_formulas(style, tmp_path):
    model = tiny_model(style, layers=3)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} {FLAGS} --ep 2 --micro-batch-size 3"
    steps, buffers = run_ranks(2, train, flags, 3)[0]

    formulas = Formulas(model)
    wanted = train_plainly(model, steps=3, loss_of=formulas)
    for step, metrics in zip(steps, formulas.metrics, strict=True):
        assert step.metrics == pytest.approx(metrics, rel=1e-5)
    added = [
        sum(x[name] * factor for name, factor in COEFFICIENTS.items()) for x in formulas.metrics
    ]
    assert_agree(  # Our loss is the language model's alone.
        steps,
        [
            type(step)(step.loss - len(formulas.routers) * more, step.norm, step.gradients)
            for step, more in zip(wanted, added, strict=True)
        ],
    )
    for number, router in formulas.routers.items():
        if style == "deepseek_v3":
            ours = buffers[f"layers.{number}.mlp.router.expert_bias"]
            torch.testing.assert_close(ours, router.e_score_correction_bias)


def test_aux_loss_runs_as_the_loss_of_each_sample(tmp_path):
    tiny_model("mixtral", layers=2).save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} --moe-aux-loss-coeff 0.3"
    ((plain, _),) = run_ranks(1, train, f"{flags} --micro-batch-size 12")
    ((named, _),) = run_ranks(1, train, f"{flags} --moe-router-load-balancing-type seq_aux_loss")
    assert_agree(plain, named)
    wanted = named[0].metrics["seq_load_balancing_loss"]
    assert plain[0].metrics["load_balancing_loss"] == pytest.approx(wanted, rel=1e-5)
