import math

import torch
from scoreboard.catalogue import real_fault


def vector(value, dtype=torch.float32):
    """Long enough for the vectorised path."""
    return torch.full((64,), value, dtype=dtype)


@real_fault("bug", "sinh", "cosh", reported=48641)
def hyperbolic_functions_overflow_early():
    """Results that fit, such as sinh(89) in float32, come out infinite.

    The vector routine overflows where exp does, although the result is half of that.
    """
    return vector(89.0).sinh()[0].item(), math.sinh(89)


@real_fault("bug", "i0", "special_i1", "special_modified_bessel_i0", "special_modified_bessel_i1", reported=192293)
def modified_bessel_functions_overflow_early():
    """Results that fit, such as i0(90) in float32, come out infinite. exp(x) is formed before the division by √x."""
    return vector(90.0).i0()[0].item(), vector(90.0, torch.float64).i0()[0].item()


@real_fault("imprecise", "special_i0e", reported=140348)
def scaled_bessel_series_in_bfloat16():
    """Strided bfloat16 tensors get inaccurate results. Their scalar path sums its Chebyshev series in bfloat16."""
    x = torch.linspace(0, 1, 256).bfloat16()[::2]
    return torch.special.i0e(x).tolist(), torch.special.i0e(x.double()).bfloat16().tolist()


@real_fault("bug", "special_bessel_j0", "special_bessel_j1", "special_bessel_y0", "special_bessel_y1")
def bessel_functions_have_six_digits_in_float64():
    """Just above 5, float64 results are off by 3e-7. SciPy's version of the same approximation is off by 1e-16."""
    x = torch.linspace(0, 5.1, 52, dtype=torch.float64)
    series = math.fsum((-1) ** k * 2.55 ** (2 * k) / math.factorial(k) ** 2 for k in range(40))
    return round(torch.special.bessel_j0(x)[-1].item(), 10), round(series, 10)


@real_fault("bug", "special_airy_ai")
def airy_function_jumps_between_its_formulas():
    """Just below −2.09 the result jumps and is off by 2e-6, in float32 too. For very negative inputs it is NaN."""
    sides = torch.special.airy_ai(-2.09 + 1e-13 * torch.arange(-1, 40, 2, dtype=torch.float64))
    return round(sides[0].item(), 10), round(sides[1].item(), 10)


@real_fault("bug", "gelu", reported=185770)
def gelu_of_infinity_is_nan():
    """An input of +∞ gives NaN in oneDNN's kernel. The kernel for single elements gives +∞."""
    return torch.nn.functional.gelu(vector(math.inf))[0].item(), math.inf


@real_fault("imprecise", "gelu_backward", "gelu", "hardswish", "softplus_backward", "elu_backward", "sinc")
def activations_overflow_inside():
    """Large finite inputs give wrong results, because a square or a product overflows.

    At 1e20 the slope of gelu's tanh form is NaN, not 1.
    """
    return torch.ops.aten.gelu_backward(vector(1.0), vector(1e20), approximate="tanh")[0].item(), 1.0


@real_fault("imprecise", "hardsigmoid_backward")
def hardsigmoid_slope_is_a_float32_constant():
    """In float64 the slope 1/6 has only float32's digits."""
    one = vector(1.0, torch.float64)
    return torch.ops.aten.hardsigmoid_backward(one, one)[0].item(), 1 / 6


@real_fault("imprecise", "erf", reported=198183)
def erf_of_small_bfloat16_is_zero():
    """Small bfloat16 inputs, such as 1e-10, give zero.

    The vector formula subtracts from one, so it has no relative accuracy near zero.
    """
    return vector(1e-10, torch.bfloat16).erf()[0].item(), math.erf(1e-10)


@real_fault("bug", "remainder", "fmod", reported=193753)
def remainder_is_nan_when_the_quotient_overflows():
    """The result is NaN when the quotient overflows. The vector routine divides first, and the scalar one is right."""
    return torch.fmod(vector(2.0**100), vector(2.0**-100))[0].item(), 0.0


@real_fault("imprecise", "floor_divide", "div", reported=193754)
def floored_quotient_of_16_bit_numbers_is_off_by_one():
    """Floor division by a 16-bit tensor can be off by one, because its steps are rounded to 16 bits."""
    return (vector(2110, torch.float16) // vector(3, torch.float16))[0].item(), 2110 // 3


@real_fault("bug", "ldexp")
def ldexp_of_integers_forms_the_power_first():
    """On integer tensors, ldexp(0, 200) is NaN instead of 0. The power 2²⁰⁰ is formed first and overflows float32."""
    return torch.ldexp(torch.tensor([0]), torch.tensor([200])).item(), 0.0


@real_fault("bug", "polygamma", reported=55357)
def trigamma_is_finite_at_its_poles():
    """polygamma(1, x) is finite at its poles, such as −1.

    The reflection takes the sine of a rounded πx, which is not zero.
    """
    return vector(-1.0).polygamma(1)[0].item(), math.inf


@real_fault("imprecise", "polygamma")
def trigamma_has_nine_digits_in_float64():
    """In float64, polygamma(1, x) has only nine correct digits. Its asymptotic series is too short."""
    return round(vector(1.0, torch.float64).polygamma(1)[0].item(), 12), round(math.pi**2 / 6, 12)


@real_fault("bug", "igamma", "igammac", reported=132614)
def incomplete_gamma_loses_nan():
    """A NaN argument gives a number when the other is zero or infinite.

    The shortcuts for those values come before the test for NaN.
    """
    return str(torch.igamma(vector(math.nan), vector(math.inf))[0].item()), "nan"


@real_fault("imprecise", "igammac")
def upper_incomplete_gamma_cancels_for_small_a():
    """For a tiny `a`, Q(a, x) is too large by `a` times Euler's constant. It should tend to a·E₁(x)."""
    q = torch.igammac(vector(1e-20, torch.float64), vector(1.0, torch.float64))[0].item()
    return round(q * 1e20, 6), 0.219384


@real_fault("bug", "special_zeta")
def zeta_is_nan_for_a_large_exponent():
    """A large exponent gives NaN, as in zeta(1e20, 2), which is 0.

    The correction terms multiply an underflowed power by an overflowed product.
    """
    return torch.special.zeta(vector(1e20), vector(2.0))[0].item(), 0.0


@real_fault("bug", "log1p", "logaddexp")
def complex_log1p_of_a_subnormal_number_is_nan():
    """log1p of a subnormal complex number is NaN.

    So is logaddexp of complex numbers whose real parts differ by about 90.
    """
    z = torch.logaddexp(vector(1j, torch.complex64), vector(95 + 0j, torch.complex64))
    return z[0].real.item(), 95.0


@real_fault("imprecise", "sigmoid", "silu", reported=135777)
def complex_sigmoid_overflows_inside():
    """A complex input with a very negative real part gives NaN instead of 0, because exp(−z) overflows."""
    return vector(-200 + 1j, torch.complex64).sigmoid()[0].real.item(), 0.0


@real_fault("bug", "polar")
def polar_has_no_gradient_at_radius_zero():
    """At radius zero the radius gets a zero gradient, although the op is linear in it.

    The formula takes the direction from the result, which is zero there.
    """
    radius = torch.zeros(1, requires_grad=True)
    torch.polar(radius, torch.zeros(1)).real.sum().backward()
    return radius.grad.item(), 1.0


@real_fault(
    "bug",
    "special_legendre_polynomial_p",
    "special_laguerre_polynomial_l",
    "special_*chebyshev_polynomial_*",
    reported=188027,
)
def polynomials_of_nan_are_arbitrary():
    """A NaN input gives an arbitrary number, such as the result of the element before it."""
    result = torch.special.legendre_polynomial_p(torch.tensor([0.5, math.nan]), 3)
    return str(result[1].item()), "nan"


@real_fault("bug", "ldexp", reported=186556)
def ldexp_has_no_gradient_for_negative_exponents():
    """The gradient is zero for negative integer exponents, because its power of two is taken in integers."""
    x = torch.ones(2, requires_grad=True)
    torch.ldexp(x, torch.tensor([-1, 1])).sum().backward()
    return x.grad.tolist(), [0.5, 2.0]


@real_fault("bug", "sub")
def sub_with_a_huge_alpha_adds():
    """With an integer `alpha` above 2⁶³ the op adds instead of subtracting. `alpha` wraps when it is negated."""
    return torch.sub(vector(0.0), vector(1.0), alpha=2**63 + 5)[0].item(), -(2.0**63)
