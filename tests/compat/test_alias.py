"""What `import deepspeed` gives after replace_deepspeed(), and that nothing changes without it."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch

import megazero
from megazero.compat.names import MODULES
from megazero.errors import UsageError
from tests.engine.support import Pair, Routed, inputs, settings
from tests.ranks import run_ranks


@pytest.fixture
def installed(tmp_path):
    """A folder for sys.path, with a package that stands for the real DeepSpeed."""
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed" / "__init__.py").write_text("real = True")
    return str(tmp_path)


def _replaced():
    megazero.replace_deepspeed()
    return importlib.import_module("deepspeed")


def _without_the_call(installed):
    sys.path.append(installed)
    assert importlib.import_module("deepspeed").real
    with pytest.raises(UsageError, match=r"deepspeed has been imported already.*megazero launch"):
        megazero.replace_deepspeed()


def test_an_installed_deepspeed_is_shadowed_only_on_request_and_in_time(installed):
    run_ranks(1, _without_the_call, installed)


def _every_name(installed, log):
    sys.path.insert(0, installed)
    with log.open("a", buffering=1) as sys.stderr:
        deepspeed = _replaced()
        megazero.replace_deepspeed()
    assert not hasattr(deepspeed, "real") and importlib.util.find_spec("deepspeed")
    assert importlib.metadata.version("deepspeed") == deepspeed.__version__
    for module, names in MODULES.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names), module


def test_every_name_resolves_and_one_line_says_so(installed, tmp_path):
    run_ranks(2, _every_name, installed, log := tmp_path / "log")
    (line,) = log.read_text().splitlines()
    assert "`import deepspeed` gives megazero" in line


def _missing_names():
    deepspeed = _replaced()
    for statement, advice in (
        ("from deepspeed.pipe import PipelineModule", "megazero pretrain"),
        ("from deepspeed.ops.lamb import FusedLamb", "use ops.adam"),
        ("from deepspeed.comm import all_gather_coalesced", "use torch.distributed"),
        ("deepspeed.init_inference", "generate with the model itself"),
        ("deepspeed.get_accelerator().create_op_builder", "use torch.cuda"),
        ("deepspeed.unheard_of", "docs/deepspeed-scripts.md"),
    ):
        with pytest.raises((ImportError, AttributeError), match=advice):
            exec(statement, {"deepspeed": deepspeed})


def test_a_missing_name_says_what_to_use():
    run_ranks(1, _missing_names)


def _plain_script():
    deepspeed = _replaced()
    deepspeed.init_distributed()
    deepspeed.checkpointing.configure(None, partition_activations=False)

    def recomputed(model, *place):
        return deepspeed.checkpointing.checkpoint(model, inputs(*place))

    def adam(model):
        kind = deepspeed.ops.adam.FusedAdam if model is ours else torch.optim.AdamW
        return kind(model.parameters(), 1e-2, weight_decay=0.1, eps=1e-3)

    with deepspeed.zero.Init():
        ours = Routed()
    engine = Pair(ours, settings(3), megazero.Topology(), Routed(), adam).train(recomputed)
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    weight, status = ours.first.weight, deepspeed.zero.ZeroParamStatus
    assert weight.ds_status == status.NOT_AVAILABLE
    with deepspeed.zero.GatheredParameters([weight]):
        assert weight.ds_status == status.AVAILABLE
    assert not hasattr(torch.ones(1), "ds_status")

    schedule = deepspeed.runtime.lr_schedules.WarmupLR(engine.optimizer, 0, 0.4, 4, "linear")
    rates = []
    for _ in range(3):
        schedule.step()
        rates += schedule.get_last_lr()
    assert rates == pytest.approx([0, 0.1, 0.2])


def test_a_plain_script_has_deepspeeds_optimizer_recomputation_and_schedule():
    run_ranks(2, _plain_script)
