"""A fixed slice of PyTorch's own samples. `python benchmarks/score.py sweep` runs them all."""

from dataclasses import replace

import pytest
import torch
from scoreboard import opinfo, real_faults
from scoreboard.catalogue import REAL_FAULTS
from scoreboard.reported import CONFIRMED_ON

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith(CONFIRMED_ON), reason="other releases have other faults"
)


@pytest.mark.slow
@pytest.mark.parametrize("entry", opinfo.entries()[::8], ids=lambda entry: entry.full_name)
def test_only_real_faults_are_reported(entry):
    sweep = opinfo.Sweep()
    for dtype in opinfo.DTYPES:
        sweep.add(entry, dtype, most=3)
    for finding, sample in sweep.findings.values():
        assert finding.kind != "check-failed", (sample, finding)
        assert finding.verdict == "unchecked" or real_faults.is_known(finding), (sample, finding)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault", REAL_FAULTS, ids=lambda fault: fault.repro.__name__)
def test_documented_fault_is_real_and_is_found(fault):
    got, right = fault.repro()
    assert got != right
    assert real_faults.findings_of(fault)


def test_known_fault_excuses_only_its_own_symptom():
    [stalled] = real_faults.findings_of(next(each for each in REAL_FAULTS if each.ops == ("histc",)))
    assert real_faults.is_known(stalled)
    assert not real_faults.is_known(replace(stalled, inputs=["self: float32[8]"]))
    assert not real_faults.is_known(replace(stalled, kind="stray-write"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("histc", torch.bfloat16),  # the bin is found with 16-bit steps
        ("nn.functional.conv2d", torch.float16),  # the bias's gradient is added one image at a time
        ("histogram", torch.float64),  # no edge is exact just because float64 holds it
        ("linalg.svd", torch.float32),  # full bases
        ("linalg.pinv.hermitian", torch.float64),  # only one triangle is read
        ("cholesky_inverse", torch.complex64),  # the factor's diagonal stays real
        ("nextafter", torch.bfloat16),  # equal arguments
    ],
)
def test_conventions_in_later_samples_are_not_accused(name, dtype):
    sweep = opinfo.Sweep()
    sweep.add(opinfo.entries([name])[0], dtype, most=110)
    assert sweep.checked and not sweep.findings
