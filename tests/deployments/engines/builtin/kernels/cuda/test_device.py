"""What must hold around the calls that only a GPU can make."""

import gc
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import torch

from lorafleet_deployments.engines.builtin.kernels.cuda import device


class ClosedEngine:
    def __init__(self):
        self.cycle = self


def test_no_garbage_is_collected_in_a_capture(monkeypatch):
    pool, survivals = device.GraphPool(), []
    monkeypatch.setattr(device, "IS_REAL", True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())

    def launch():
        gc.collect(0)  # so that the engine is not made older before it is garbage
        engine = weakref.ref(ClosedEngine())
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        survivals.append(engine() is not None)

    pool.capture(launch)
    launch()
    assert survivals == [False, True, False]  # before, in and after the capture
