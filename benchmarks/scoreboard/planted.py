"""The simulated device as a plug-in with the fault that PLANTED names. As a script, it is that fault's program."""

import os

import torch

from scoreboard.simulated import FAULTS
from ulprit import simulator

CASES = {str(case): case for case in FAULTS}

if __name__ == "__main__":
    torch.manual_seed(0)
    case = CASES[os.environ["PLANTED"]]
    case.program(case.dtype)
else:
    simulator.plant(CASES[os.environ["PLANTED"]].kernels() if "PLANTED" in os.environ else {})
