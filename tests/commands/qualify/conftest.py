import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


class Searches:
    """Runs the command in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, options, faults="", ranks=0, **variables):
        launcher = []
        if ranks:
            with socket.create_server(("127.0.0.1", 0)) as free:
                loopback = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]} --local-addr 127.0.0.1"
            launcher = f"-m torch.distributed.run --nproc-per-node {ranks} {loopback}".split()
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "FAULTS": faults, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
        command = [sys.executable, *launcher, "-m", "ulprit", "qualify", "--import=faulty_unit", *options.split()]
        return subprocess.Popen(command, cwd=self.folder, env={**os.environ, **own}, stderr=subprocess.PIPE, text=True)

    def report(self, out="ulprit-report"):
        file = self.folder / out / "report.json"
        return json.loads(file.read_text()) if file.exists() else None

    def __call__(self, *args, **kwargs):
        process = self.start(*args, **kwargs)
        text = process.communicate(timeout=300)[1]
        return process.returncode, text, self.report()


@pytest.fixture
def qualify(tmp_path):
    return Searches(tmp_path)
