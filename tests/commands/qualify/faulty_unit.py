"""A plug-in for the tests of qualify: the simulated device, with the faults that FAULTS names."""

import os
import time

from ulprit import simulator
from ulprit.frontends.torch.watcher import frontend
from ulprit.simulator import faults


def lacking(op, *args):
    raise NotImplementedError


def crash_under_the_check(op, *args):
    if frontend().sessions:
        os.abort()
    return op(*args)


KERNELS = {
    "scatter": {"scatter.src": faults.now_and_then(faults.scatter_into_shared_input(), rate=0.05)},
    "product": {"mm": faults.product_losing_a_term()},
    "low bit": {"exp": faults.now_and_then(faults.flipped_bit(22), rate=0.02)},
    "crash": {"sin": lambda *args, **options: os.abort()},
    "checker's crash": {"sin": crash_under_the_check},
    "hang": {"cos": lambda *args, **options: time.sleep(1000)},
    "lacking": {"erf": lacking},
    "scaled": {"tanh": faults.scaled(1.5)},
    "other scaled": {"sqrt": faults.scaled(1.5)},
}
simulator.install()
if os.environ.get("RANK") == os.environ.get("FAULTY_RANK"):
    for name in filter(None, os.environ.get("FAULTS", "").split(",")):
        simulator.plant(KERNELS[name])
