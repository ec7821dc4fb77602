import math

import torch

from scoreboard.catalogue import Mechanism, fault, normal, variation
from ulprit.simulator import faults

FLOAT32 = (torch.float32,)
WIDE = (torch.float32, torch.float64)


def signal(*shape, dtype):
    return torch.randn(*shape, dtype=dtype.to_complex()).to("sim")


def _phases(turns, dtype):
    return torch.polar(torch.ones_like(turns), -2 * math.pi * turns).to(dtype)


def _bluestein(squares):
    def kernel(op, x, dims, normalization, forward):
        n = x.shape[-1]
        size, chirp = 2 << n.bit_length(), _phases(squares(torch.arange(n), n).double() / (2 * n), x.dtype)
        taps = torch.cat([chirp, chirp.new_zeros(size - 2 * n + 1), chirp[1:].flip(0)]).conj_physical()
        return chirp * torch.fft.ifft(torch.fft.fft(x * chirp, size) * torch.fft.fft(taps))[..., :n]

    return {"_fft_c2c": kernel}


def _is_plain(x, dims, normalization, forward):
    return forward and not normalization and dims == [x.ndim - 1] and x.shape[-1] < 2**14


@variation(lambda: _bluestein(lambda k, n: k * k % (2 * n)), WIDE, applies=_is_plain)
def bluestein(dtype):
    for length in (11, 1009, 2 * 4099):
        torch.fft.fft(signal(3, length, dtype=dtype))


@fault(Mechanism.WRAPPED_INDEX, lambda: _bluestein(lambda k, n: (k * k).int() % (2 * n)), WIDE)
def chirp_index_wraps(dtype):
    torch.fft.fft(signal(46349, dtype=dtype))


@fault(Mechanism.WRONG_FORMULA, lambda: _bluestein(lambda k, n: (k * k).float()), FLOAT32)
def chirp_angles_not_reduced(dtype):
    torch.fft.fft(signal(10007, dtype=dtype))


def _radix_two(op, x, dims, normalization, forward):
    if x.shape[-1] == 1:
        return x
    even, odd = _radix_two(op, torch.stack([x[..., ::2], x[..., 1::2]]), dims, normalization, forward)
    odd = odd * _phases(torch.arange(odd.shape[-1], dtype=x.dtype.to_real()) / x.shape[-1], x.dtype)
    return torch.cat([even + odd, even - odd], -1)


@variation(lambda: {"_fft_c2c": _radix_two}, WIDE, applies=_is_plain)
def twiddle_factors_in_working_precision(dtype):
    torch.fft.fft(signal(4096, dtype=dtype))
    torch.fft.fft(_phases(torch.arange(4096.0) * 0.37, dtype.to_complex()).to("sim"))


def _as_a_product(op, x, dims, normalization, forward):
    k = torch.arange(x.shape[-1])
    return x @ _phases((k[:, None] * k % len(k)).double() / len(k), x.dtype)


@variation(lambda: {"_fft_c2c": _as_a_product}, WIDE, applies=_is_plain)
def transform_as_a_matrix_product(dtype):
    torch.fft.fft(signal(8, 400, dtype=dtype))


@fault(Mechanism.DROPPED_FLAG, lambda: {"_fft_r2c": faults.with_arguments(lambda x, d, _, one: (x, d, 0, one))}, WIDE)
def normalisation_ignored(dtype):
    torch.fft.rfft(normal(4, 64, dtype=dtype), norm="ortho")


@fault(Mechanism.DROPPED_FLAG, lambda: {"_fft_c2c": faults.with_arguments(lambda *args: (*args[:3], True))}, WIDE)
def direction_ignored(dtype):
    torch.fft.ifft2(signal(6, 10, dtype=dtype))


@fault(Mechanism.WRONG_TAIL, lambda: {"_fft_r2c": faults.wrong_tail(factor=0.999)}, WIDE)
def nyquist_bin_slightly_off(dtype):
    torch.fft.rfft(normal(4, 512, dtype=dtype))


@fault(Mechanism.FLIPPED_BIT, lambda: {"_fft_c2r": faults.flipped_bit(8, 777)}, WIDE)
def flipped_bit_in_a_long_signal(dtype):
    torch.fft.irfft(signal(4097, dtype=dtype))


def _overwrites_its_input(op, x, *args):
    result = op(x, *args)
    x.zero_()
    return result


@fault(Mechanism.REUSED_BUFFER, lambda: {"_fft_c2r": _overwrites_its_input}, WIDE)
def input_used_as_workspace(dtype):
    torch.fft.irfft(signal(33, dtype=dtype))


def _as_if_contiguous(x, *rest):
    return x.as_strided(x.shape, (x.shape[1], 1)), *rest


@fault(Mechanism.IGNORED_STRIDES, lambda: {"_fft_r2c": faults.with_arguments(_as_if_contiguous)}, WIDE)
def transposed_signal_read_as_contiguous(dtype):
    torch.fft.rfft(normal(16, 8, dtype=dtype).mT)
