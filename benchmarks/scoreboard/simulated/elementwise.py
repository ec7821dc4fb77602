import torch
import torch.nn.functional as F

from scoreboard.catalogue import Mechanism, fault, normal, uniform, variation
from ulprit.simulator import faults, variations

FLOAT32 = (torch.float32,)


@fault(Mechanism.DROPPED_FLAG, lambda: {"gelu": lambda op, x, **options: op(x, approximate="tanh")})
def gelu_always_in_its_tanh_form(dtype):
    F.gelu(normal(2000, dtype=dtype) * 2)


@fault(Mechanism.DROPPED_FLAG, lambda: {"sub": lambda op, a, b, **options: op(a, b)})
def alpha_ignored(dtype):
    torch.sub(normal(64, dtype=dtype), normal(64, dtype=dtype), alpha=0.9)


@fault(Mechanism.WRONG_TAIL, lambda: {"silu": faults.wrong_tail(3, 1.1)})
def scalar_tail_of_silu(dtype):
    F.silu(normal(4, 67, dtype=dtype))


@fault(Mechanism.FLIPPED_BIT, lambda: {"mul": faults.now_and_then(faults.flipped_bit(3, 41), rate=0.1)})
def flipped_bit_in_a_product(dtype):
    x = normal(128, dtype=dtype)
    for _ in range(40):
        x * x


def _as_if_contiguous(x, a, b):
    return x, a.as_strided(a.shape, (a.shape[1], 1)), b


@fault(Mechanism.IGNORED_STRIDES, lambda: {"addcmul": faults.with_arguments(_as_if_contiguous)})
def transposed_factor_read_as_contiguous(dtype):
    torch.addcmul(normal(8, 8, dtype=dtype), normal(8, 8, dtype=dtype).T, normal(8, 8, dtype=dtype))


@fault(Mechanism.IGNORED_STRIDES, lambda: {"addcdiv_": lambda op, x, *args, **options: x})
def strided_output_never_written(dtype):
    normal(8, 8, dtype=dtype).T.addcdiv_(normal(8, 8, dtype=dtype), uniform(8, 8, dtype=dtype) + 1, value=-0.1)


@fault(Mechanism.WRONG_FORMULA, lambda: {"tanh": lambda op, x: (2 * x).expm1() / ((2 * x).exp() + 1)})
def tanh_is_nan_for_large_inputs(dtype):
    torch.tanh(normal(256, dtype=dtype) * 30)


@fault(Mechanism.WRONG_FORMULA, lambda: {"clamp": lambda op, x, low, high: op(x.nan_to_num(low), low, high)})
def clamp_loses_nan(dtype):
    normal(64, dtype=dtype).log().clamp(-1, 1)


@fault(Mechanism.WRONG_FORMULA, lambda: {"round": lambda op, x: (x.abs() + 0.5).floor().copysign(x)})
def ties_rounded_away_from_zero(dtype):
    (torch.arange(20, dtype=dtype) / 2).to("sim").round()


@fault(Mechanism.WRONG_FORMULA, lambda: {"remainder": lambda op, a, b: torch.fmod(a, b)})
def remainder_with_the_sign_of_the_dividend(dtype):
    torch.remainder(normal(64, dtype=dtype), uniform(64, dtype=dtype) + 0.5)


@fault(Mechanism.WRONG_FORMULA, lambda: {"threshold_backward": lambda op, g, x, limit: g * (x >= limit)})
def relu_backward_passes_zeros(dtype):
    normal(64, dtype=dtype).requires_grad_().relu().backward(normal(64, dtype=dtype))


@fault(Mechanism.WRAPPED_INDEX, lambda: {"exp": lambda op, x: op(x[torch.arange(len(x)) % 2**16])})
def index_wraps_at_16_bits(dtype):
    normal(2**16 + 8, dtype=dtype).exp()


@variation(lambda: dict.fromkeys(("exp", "log", "sin", "tanh"), variations.off_by_ulps(2)), FLOAT32)
def library_two_ulp_off(dtype):
    x = uniform(1000, dtype=dtype) * 8
    x.exp(), x.log(), x.sin(), x.tanh()


@variation(lambda: dict.fromkeys(("add", "mul", "div"), variations.rounding_toward_zero))
def arithmetic_rounded_toward_zero(dtype):
    x, y = normal(1000, dtype=dtype), normal(1000, dtype=dtype)
    x + y, x * y, x / y


@variation(lambda: {"div": lambda op, x, y: (x.float() * (1 / torch.tensor(y))).to(x.dtype)})
def division_by_a_reciprocal(dtype):
    normal(1000, dtype=dtype) / 41.0


@variation(lambda: {"silu": lambda op, x: x * (1 / (1 + (-x).exp()))})
def silu_rounded_at_every_step(dtype):
    F.silu(normal(1000, dtype=dtype) * 5)


@variation(lambda: {"exp": lambda op, x: (x * 1.4426950408889634).exp2()}, FLOAT32, ("imprecise",))
def fast_exp(dtype):
    (normal(1000, dtype=dtype) * 20).exp()


@variation(lambda: {"sigmoid": lambda op, x: 0.5 * (0.5 * x).tanh() + 0.5}, FLOAT32, ("imprecise",))
def sigmoid_from_tanh(dtype):
    (normal(1000, dtype=dtype) * 5).sigmoid()
