"""A plug-in for rehearsals: the simulated device with the matrix units of an H100, and TF32 by PyTorch's switches."""

import torch

from ulprit import simulator
from ulprit.simulator.gpus import Gpu


def _following_the_switches(name):
    with_tf32, without = (Gpu("H100", tf32=each).kernels()[name] for each in (True, False))
    switch = torch.backends.cudnn if name.startswith("convolution") else torch.backends.cuda.matmul
    return lambda *args, **options: (with_tf32 if switch.allow_tf32 else without)(*args, **options)


simulator.build_on({name: _following_the_switches(name) for name in Gpu("H100").kernels()})
