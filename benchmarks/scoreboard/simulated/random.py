import torch

from scoreboard.catalogue import FLOATS, Mechanism, fault, normal, uniform, variation
from ulprit.simulator import NAME, faults


def blank(count, dtype):
    return torch.zeros(count, dtype=dtype).to(NAME)


@fault(Mechanism.WRONG_FORMULA, lambda: {"uniform_": faults.spoiled(lambda draws: draws.pow_(1.15))})
def biased_generator(dtype):
    blank(100_000, dtype).uniform_()


@fault(Mechanism.WRONG_FORMULA, lambda: {"uniform_": lambda op, x: x.copy_(torch.rand(x.shape))}, FLOATS[1:])
def rounded_up_to_one(dtype):
    blank(20_000, dtype).uniform_()


@fault(Mechanism.WRAPPED_INDEX, lambda: {"normal_": faults.spoiled(lambda x: x[2**16 :].copy_(x[: len(x) - 2**16]))})
def counter_wraps_at_16_bits(dtype):
    blank(70_000, dtype).normal_()


@fault(Mechanism.DROPPED_FLAG, lambda: {"normal_": faults.with_arguments(lambda x, mean, scale: (x, mean, scale**2))})
def variance_taken_for_deviation(dtype):
    blank(50_000, dtype).normal_(0, 0.8)


def _fills_a_temporary(op, x, *args):
    op(x.contiguous(), *args)
    return x


@fault(Mechanism.IGNORED_STRIDES, lambda: {"normal_": _fills_a_temporary})
def strided_weights_never_initialised(dtype):
    blank(256, dtype).view(16, 16).T.normal_()


@fault(Mechanism.WRONG_FORMULA, lambda: {"bernoulli_": faults.with_arguments(lambda x, p: (x, int(p * 16) / 16))})
def chance_cut_to_four_bits(dtype):
    blank(50_000, dtype).bernoulli_(0.9)


def _draws_twice(op, *args):
    return op(*args)[0], op(*args)[1]


@fault(Mechanism.STALE_DATA, lambda: {"native_dropout": _draws_twice})
def mask_from_another_draw(dtype):
    torch.native_dropout(normal(100, dtype=dtype), 0.1, True)


@fault(Mechanism.DROPPED_FLAG, lambda: {"native_dropout": faults.scaled(0.9)})
def dropout_not_scaled(dtype):
    torch.native_dropout(normal(100, dtype=dtype), 0.1, True)


@fault(Mechanism.WRONG_FORMULA, lambda: {"multinomial": faults.with_arguments(lambda p, *rest: (p + 0.002, *rest))})
def banned_token_sampled(dtype):
    torch.multinomial(uniform(64, 500, dtype=dtype) * (torch.arange(500) < 20).to(NAME), 1)


@fault(Mechanism.WRONG_FORMULA, lambda: {"random_": faults.with_arguments(lambda x, low, high: (x, low, high + 1))})
def upper_bound_included(dtype):
    blank(200, dtype).random_(0, 10)


def _rounded_from_float32(op, x):
    """CUDA rounds a float32 draw, and turns a one into a zero."""
    return x.copy_(torch.rand(x.shape)).masked_fill_(x == 1, 0)


@variation(lambda: {"uniform_": _rounded_from_float32})
def drawn_in_float32(dtype):
    blank(300_000, dtype).uniform_()


def _box_muller(op, x, mean, scale):
    radius, angle = torch.empty(2, *x.shape, dtype=x.dtype).uniform_()
    return x.copy_((-2 * (1 - radius).log()).sqrt() * (2 * torch.pi * angle).cos() * scale + mean)


@variation(lambda: {"normal_": _box_muller})
def box_muller_in_the_output_type(dtype):
    blank(300_000, dtype).normal_(1, 3)


def _selects(op, x, chance, train):
    mask = torch.rand(x.shape) >= chance
    return torch.where(mask, x / (1 - chance), 0), mask


@variation(lambda: {"native_dropout": _selects})
def dropout_selects_and_divides(dtype):
    torch.native_dropout(normal(5000, dtype=dtype).log(), 0.3, True)


def _gumbel_top(op, weights, count, *rest):
    return (weights.float().log() - torch.empty(weights.shape).exponential_().log()).topk(count).indices


@variation(lambda: {"multinomial": _gumbel_top})
def sampled_with_gumbel_noise(dtype):
    torch.multinomial(uniform(3000, 12, dtype=dtype), 3)
