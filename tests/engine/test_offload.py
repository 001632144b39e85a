"""Offload gives the same update, keeps devices apart, and orders its streams."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import megazero
from megazero.distributed.work import Work
from megazero.optim.optimizer import ShardedOptimizer
from megazero.zero.offload import OffloadStreams
from tests.engine.stand_ins import DeviceMixUp, SecondDevice, move_to_second_device
from tests.engine.support import (
    CLIP,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    Routed,
    assert_same,
    on_ranks,
    own_route,
    settings,
    start,
    train,
)

MODES = [
    *((stage, OFFLOAD_OPTIMIZER) for stage in (1, 2, 3)),
    (3, OFFLOAD_PARAM),
    (3, OFFLOAD_OPTIMIZER | OFFLOAD_PARAM),
]
VARIANTS = [
    {"gradient_clipping": CLIP},
    {"gradient_clipping": 0, "bf16": {"enabled": True}},
    {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}, "bf16": {"enabled": True}},
]


def on_two_devices(config, topology, folder):
    """Everything that touches the shards: building, training, editing, saving and loading."""
    with SecondDevice():
        with megazero.zero.Init(topology=topology, config_dict_or_path=config):
            model = Routed()
        engine = start(model, config, topology)
        train(engine, own_route, steps=1)
        with megazero.zero.GatheredParameters(model.parameters(), modifier_rank=0):
            pass
        if folder:
            engine.save_checkpoint(folder)
            engine.load_checkpoint(folder)
        return engine, train(engine, own_route, steps=1)


@pytest.mark.parametrize("variant", VARIANTS)
@on_ranks(2)
def test_offload_changes_no_bit_and_mixes_no_devices(topology, variant, tmp_path):
    expected = {
        stage: train(start(Routed(), settings(stage, 1, **variant), topology), own_route, steps=2)
        for stage in (1, 2, 3)
    }
    move_to_second_device(topology)
    for stage, zero in MODES:
        config = settings(stage, 1, zero, **variant)
        engine, weights = on_two_devices(config, topology, tmp_path if stage == 3 else None)
        assert_same(weights, expected[stage])
        for unit in engine._model.state.units:
            assert SecondDevice.on_host(unit.parameters.shard) == ("offload_param" in zero)
            places = {SecondDevice.on_host(state) for state in unit.state.values()}
            assert places == {"offload_optimizer" in zero}


@on_ranks(2)
def test_the_second_device_shows_an_update_of_state_that_is_on_the_host(topology):
    move_to_second_device(topology)
    with (
        mock.patch.object(ShardedOptimizer, "_offloaded", return_value={}),
        pytest.raises(DeviceMixUp, match="_fused_adamw_ got tensors on two devices"),
    ):
        on_two_devices(settings(2, 1, OFFLOAD_OPTIMIZER), topology, None)


class Recorded:
    """A stream, an event or a tensor, which writes down what is done with it."""

    def __init__(self, name, log, current):
        self.name, self._log, self._current = name, log, current

    def __getattr__(self, method):
        def call(*args, **_):
            self._log.append(" ".join([self.name, method, *(arg.name for arg in args)]))
            if method == "copy_":
                self._log[-1] += f" on {self._current[-1].name}"
            return Recorded("event", self._log, self._current)

        return call


@pytest.fixture
def recorded(monkeypatch):
    log, current = [], []
    names = iter(["inbound", "outbound"])

    def make(name):
        return Recorded(name, log, current)

    @contextmanager
    def on_stream(stream):
        current.append(stream)
        yield
        current.pop()

    current.append(make("compute"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: make(next(names)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    return OffloadStreams(torch.device("cuda", 0)), make, log


def test_a_fetch_waits_for_compute_and_stores_and_compute_waits_for_it(recorded):
    offload, make, log = recorded

    def gather():
        log.append(f"gather behind {torch.cuda.current_stream().name}")
        return Work(lambda: log.append("gather awaited"))

    pending = offload.fetch(make("target"), make("host"), gather)
    assert log == [
        "inbound wait_stream compute",
        "inbound wait_stream outbound",
        "target copy_ host on inbound",
        "gather behind inbound",
        "inbound record_event",
    ]
    pending.wait()
    assert log[5:] == ["compute wait_event event", "gather awaited"]


def test_a_store_waits_for_compute_and_compute_waits_before_it_reuses_the_memory(recorded):
    offload, make, log = recorded
    offload.store(make("host"), make("source")).wait()
    offload.synchronize()
    assert log == [
        "outbound wait_stream compute",
        "host copy_ source on outbound",
        "outbound record_event",
        "compute wait_event event",
        "inbound synchronize",
        "outbound synchronize",
    ]
