import math

import pytest
import torch
from checking import accusations, assert_caught, assert_sound, checked
from hypothesis import given, settings
from hypothesis import strategies as st

from ulprit.simulator import faults

TRANSFORMS = ("fftn", "ifftn", "rfftn", "irfftn", "hfftn", "ihfftn")


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@settings(max_examples=80)
@given(
    st.sampled_from(TRANSFORMS),
    st.lists(st.integers(2, 23), min_size=3, max_size=3),
    st.lists(st.integers(0, 2), min_size=1, unique=True),
    st.sampled_from(["forward", "backward", "ortho"]),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_every_transform_passes(name, shape, dims, norm, dtype, is_complex):
    is_complex = is_complex and name not in ("rfftn", "ihfftn")
    x = normal(*shape, dtype=dtype.to_complex() if is_complex else dtype).mT
    report = checked(getattr(torch.fft, name), x, dim=dims, norm=norm)
    assert report.verdict in ("exact", "rounding") and not accusations(report), str(report)


@pytest.mark.parametrize("length", [1, 2, 97, 1000, 1009, 10403])
def test_hostile_signals_pass(length):
    time, noise = torch.arange(length), normal(length)
    signals = [noise, noise + 1e4, noise * 1e-41, noise * 1e30, 0 * noise, 0 * noise + 0.1, time == 0, time.cos()]
    assert_sound(torch.fft.rfft, torch.stack(signals))


@pytest.mark.parametrize("length", [500, 1009, 2**16])
def test_a_thousandth_is_caught_beside_a_much_larger_signal(length):
    x = normal(2, length) * torch.tensor([[1e9], [1.0]])
    assert_caught({"_fft_r2c": faults.spoiled(lambda y: y[1].mul_(1.001))}, torch.fft.rfft, x.to("sim"))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_sample_must_show_and_stay_in_its_own_signal(value):
    x = normal(2, 16)
    x[0, 3] = value
    assert_sound(torch.fft.rfft, x)
    for spoil in (lambda y: y[0].zero_(), lambda y: y[1].fill_(value)):
        assert_caught({"_fft_r2c": faults.spoiled(spoil)}, torch.fft.rfft, x.to("sim"))


def test_overflow_before_normalising_is_imprecise():
    def late_division(op, x, dims, normalization, onesided):
        return op(x, dims, 0, onesided) / x.shape[-1]

    x = torch.full((64,), 1e37).to("sim")
    assert_caught({"_fft_r2c": late_division}, torch.fft.rfft, x, norm="forward", verdict="imprecise")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("n", [1, 8, 1001])
def test_frequencies(n, dtype):
    assert_sound(torch.fft.fftfreq, n, 0.1, dtype=dtype)
    assert_sound(torch.fft.rfftfreq, n, 1 / 16000, dtype=dtype)
