import torch

from scoreboard.catalogue import FLOATS, Mechanism, fault, normal, uniform, variation
from ulprit.simulator import faults, variations

FLOAT32 = (torch.float32,)


def long_product(dtype, fill=uniform):
    return fill(24, 8192, dtype=dtype) @ fill(8192, 32, dtype=dtype)


@fault(Mechanism.WRONG_TAIL, lambda: {"mm": faults.product_losing_a_term()}, (torch.float64, *FLOATS))
def term_lost_along_a_boundary(dtype):
    long_product(dtype)


@fault(Mechanism.FLIPPED_BIT, lambda: {"mm": faults.now_and_then(faults.flipped_bit(2, 77), rate=0.05)})
def rare_flipped_bit(dtype):
    a, b = normal(16, 64, dtype=dtype), normal(64, 16, dtype=dtype)
    for _ in range(60):
        a @ b


@fault(Mechanism.NARROW_SUMS, lambda: {"mm": variations.blocked_product(16, torch.bfloat16)})
def bfloat16_accumulator(dtype):
    long_product(dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {"addmm": lambda op, *args, **options: op(*args)})
def beta_ignored(dtype):
    torch.addmm(normal(8, 8, dtype=dtype), normal(8, 64, dtype=dtype), normal(64, 8, dtype=dtype), beta=0.9)


def _as_if_contiguous(a, b):
    return a, b.as_strided(b.shape, (b.shape[1] * b.shape[2], b.shape[2], 1))


@fault(Mechanism.IGNORED_STRIDES, lambda: {"bmm": faults.with_arguments(_as_if_contiguous)})
def transposed_operand_read_as_contiguous(dtype):
    torch.bmm(normal(2, 8, 16, dtype=dtype), normal(2, 8, 16, dtype=dtype).mT)


@variation(lambda: {"mm": variations.blocked_product(1)}, (torch.float64, *FLOATS))
def sequential_sum(dtype):
    long_product(dtype)
    long_product(dtype, normal)


@variation(lambda: {"mm": variations.blocked_product(1)}, FLOAT32)
def sequential_sum_of_constant_data(dtype):
    torch.full((8, 8192), 0.1, dtype=dtype).to("sim") @ torch.ones(8192, 8, dtype=dtype).to("sim")


@variation(lambda: {"mm": variations.blocked_product(512, shuffle=True)})
def split_k_with_atomics(dtype):
    long_product(dtype)


@variation(lambda: {"mm": variations.truncating_product()})
def truncating_tensor_core(dtype):
    long_product(dtype)
    long_product(dtype, normal)


@variation(
    lambda: {"mm": variations.blocked_product(2048, torch.bfloat16)}, (torch.bfloat16,), ("rounding", "imprecise")
)
def split_k_added_in_the_output_type(dtype):
    long_product(dtype)
    long_product(dtype, normal)


@variation(lambda: {"mm": variations.cut_operands(11)}, FLOAT32, ("imprecise",))
def tf32_rounded(dtype):
    long_product(dtype)


@variation(lambda: {"mm": variations.cut_operands(11, truncate=True)}, FLOAT32, ("imprecise",))
def tf32_truncated(dtype):
    long_product(dtype)


@variation(lambda: {"mm": variations.cut_operands(8)}, FLOAT32, ("imprecise",))
def one_bfloat16_pass(dtype):
    long_product(dtype, normal)


@fault(Mechanism.WRONG_TAIL, lambda: {"addbmm": faults.with_arguments(lambda c, a, b: (c, a[..., :-1], b[:, :-1]))})
def each_batch_loses_a_term(dtype):
    torch.addbmm(normal(8, 8, dtype=dtype), uniform(3, 8, 512, dtype=dtype), uniform(3, 512, 8, dtype=dtype))


@fault(Mechanism.WRONG_FORMULA, lambda: {"addr": lambda op, c, a, b, beta: op(c * beta, a, b)})
def unread_addend_leaks_nan(dtype):
    addend = torch.full((4, 4), torch.nan, dtype=dtype).to("sim")
    torch.addr(addend, normal(4, dtype=dtype), normal(4, dtype=dtype), beta=0)


def _saturating_product(op, a, b):
    """As an instruction that adds pairs of int8 products in 16 bits does."""
    pairs = (a.int()[:, :, None] * b.int()).unflatten(1, (-1, 2)).sum(2)
    return pairs.clamp(-(2**15), 2**15 - 1).sum(1).int()


@fault(Mechanism.WRONG_FORMULA, lambda: {"_int_mm": _saturating_product}, (torch.int8,))
def pairs_of_products_saturate(dtype):
    torch._int_mm(torch.full((32, 8), -128, dtype=dtype).to("sim"), torch.full((8, 8), -128, dtype=dtype).to("sim"))


def float8_product(dtype, fill=normal, terms=1024):
    a, b = (fill(16, terms, dtype=torch.float8_e4m3fn) for _ in range(2))
    scales = uniform(16, 1, dtype=torch.float32), uniform(1, 16, dtype=torch.float32)
    torch._scaled_mm(a, b.T, *scales, out_dtype=dtype)


def _float8_kernel(bits=24, lost=0):
    def kernel(op, a, b, row_scales, column_scales, bias=None, result_scale=None, out_dtype=None):
        total, kept = torch.zeros(len(a), b.shape[1], dtype=torch.float64), a.shape[1] - lost
        for block in (a.double()[:, :kept, None] * b.double()[:kept]).split(32, 1):
            terms = torch.cat([total[:, None], block], 1)
            unit = 2.0 ** (terms.abs().amax(1, keepdim=True).frexp().exponent - bits)
            total = ((terms / unit).trunc() * unit).sum(1)
        return (total * row_scales * column_scales).to(out_dtype)

    return kernel


@fault(Mechanism.WRONG_TAIL, lambda: {"_scaled_mm": _float8_kernel(lost=1)})
def float8_product_loses_a_term(dtype):
    float8_product(dtype, uniform)


@variation(lambda: {"_scaled_mm": _float8_kernel(bits=14)}, FLOAT32, ("imprecise",))
def float8_tensor_core(dtype):
    float8_product(dtype)
    float8_product(dtype, uniform)
