"""Stand-ins for a slow network and for a second device."""

import random
import time

import torch
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megazero.distributed.work import Work


class SlowTransport:
    """An operation's output is NaN until it is awaited, and its input counts as read only then.

    A gradient buffer that has been reduced is filled with NaN, as if its memory had been reused.
    """

    def __init__(self, transport):
        self._transport = transport
        self._delays = random.Random(transport.rank)

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def all_reduce(self, tensor, reduction):
        if not tensor.is_floating_point():
            return self._transport.all_reduce(tensor, reduction)
        return self._late(
            tensor, tensor, lambda o, i: self._transport.all_reduce(o.copy_(i), reduction)
        )

    def all_gather(self, whole, part):
        if not whole.is_floating_point():
            return self._transport.all_gather(whole, part)
        return self._late(whole, part, self._transport.all_gather)

    def reduce_scatter(self, part, whole):
        return self._late(part, whole, self._transport.reduce_scatter)

    def _late(self, target, source, start):
        sent, received = source.clone(), torch.empty_like(target)
        pending = start(received, sent)
        target.fill_(torch.nan)
        untouched = source.clone()

        def finish():
            time.sleep(self._delays.random() * 1e-3)
            pending.wait()
            if not torch.equal(source.view(torch.uint8), untouched.view(torch.uint8)):
                received.fill_(torch.nan)
            if len(source) > len(target):
                source.fill_(torch.nan)
            target.copy_(received)

        return Work(finish)


def slow_down(topology):
    """Also fills every new buffer with NaN."""
    torch.use_deterministic_algorithms(True)
    for group in topology._groups.values():
        if group._transport and not isinstance(group._transport, SlowTransport):
            group._transport = SlowTransport(group._transport)


DEVICE = torch.device("cpu", 1)
_FACTORIES = {
    "zeros",
    "ones",
    "empty",
    "full",
    "tensor",
    "arange",
    "randn",
    "frombuffer",
    "linspace",
}
_CROSSINGS = {"copy_", "__setitem__", "to", "cpu", "__set__", "_has_compatible_shallow_copy_type"}


class DeviceMixUp(RuntimeError):
    pass


class SecondDevice(TorchFunctionMode):
    """Makes `DEVICE` a device of its own, with real values. As in CUDA, only copies cross over.

    Host memory is marked on its storage. What autograd makes is unmarked, and so on the device.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func == torch.Tensor.device.__get__:
            return torch.device("cpu") if self.on_host(args[0]) else DEVICE
        if func is torch.Tensor.backward:  # With this mode still on, for the hooks.
            with self:
                seed = (torch.ones_like(args[0]),)
                return _engine_run_backward(args[:1], seed, False, False, (), True, True)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        sides = {self.on_host(t) for t in tensors if self._dimensions(t) or not self.on_host(t)}
        if len(sides) > 1 and name not in _CROSSINGS:
            raise DeviceMixUp(f"{name} got tensors on two devices")
        result = func(*args, **kwargs)
        if name in ("copy_", "__setitem__", "__get__", "__set__"):
            return result
        named = [x for x in leaves if isinstance(x, torch.device | str) and "cpu" in str(x)]
        if name in ("to", "cpu") or named:
            host = name == "cpu" or (named[0] != DEVICE if named else self.on_host(tensors[-1]))
            if args and result is args[0] and host != self.on_host(result):
                result = result.clone()
        else:
            host = all(map(self.on_host, tensors)) if tensors else name in _FACTORIES
        for leaf in tree_leaves(result):
            if host and isinstance(leaf, torch.Tensor):
                self._storage(leaf).on_host = True
        return result

    @classmethod
    def on_host(cls, tensor):
        return hasattr(cls._storage(tensor), "on_host")

    @staticmethod
    def _storage(tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage()

    @staticmethod
    def _dimensions(tensor):
        with torch._C.DisableTorchFunction():
            return tensor.dim()


class DeviceTransport:
    """Like NCCL, it refuses host memory."""

    device = DEVICE

    def __init__(self, transport):
        self._transport = transport

    def __getattr__(self, name):
        def checked(*args):
            if any(isinstance(arg, torch.Tensor) and SecondDevice.on_host(arg) for arg in args):
                raise DeviceMixUp(f"{name} got a tensor on the host")
            return getattr(self._transport, name)(*args)

        return checked


def move_to_second_device(topology):
    topology.device = DEVICE
    for key, group in topology._groups.items():
        if group._transport and not key.on_host:
            group._transport = DeviceTransport(group._transport)
