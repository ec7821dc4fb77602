import torch

from scoreboard.catalogue import FLOATS, Mechanism, fault, normal, uniform, variation
from ulprit.simulator import faults

FLOAT32 = (torch.float32,)


def sequential_sum(accumulator):
    def kernel(op, x, dim, keepdim=False, **options):
        total = torch.zeros_like(x.select(dim[0], 0), dtype=accumulator)
        for part in x.unbind(dim[0]):
            total += part
        return total.to(x.dtype)

    return kernel


def welford_variance(op, x, dim, **options):
    mean = scatter = torch.zeros_like(x.select(dim[0], 0), dtype=torch.float32)
    for count, part in enumerate(x.float().unbind(dim[0]), 1):
        step = part - mean
        mean = mean + step / count
        scatter = scatter + step * (part - mean)
    return (scatter / (count - 1)).to(x.dtype)


def one_pass_variance(op, x, dim, **options):
    count = x.shape[dim[0]]
    return (x.square().mean(dim) - x.mean(dim).square()) * count / (count - 1)


def doubling_scan(op, x, dim, **options):
    sums, reach = x.float(), 1
    while reach < x.shape[-1]:
        sums, reach = sums + torch.nn.functional.pad(sums[..., :-reach], (reach, 0)), 2 * reach
    return sums.to(x.dtype)


@fault(Mechanism.WRONG_TAIL, lambda: {"sum": faults.with_arguments(lambda x, *rest: (x[:, :-1], *rest))})
def last_term_of_a_long_sum_lost(dtype):
    uniform(8, 4097, dtype=dtype).sum(1)


@fault(Mechanism.NARROW_SUMS, lambda: {"sum": sequential_sum(torch.bfloat16)})
def sum_stalls_in_bfloat16(dtype):
    uniform(16, 1024, dtype=dtype).sum(1)


@fault(Mechanism.DROPPED_FLAG, lambda: {"var": lambda op, x, dim, **options: op(x, dim, correction=0)})
def correction_ignored(dtype):
    normal(32, 24, dtype=dtype).var(1)


@fault(Mechanism.WRAPPED_INDEX, lambda: {"argmax": faults.spoiled(lambda places: places.remainder_(2**16))})
def argmax_wraps_at_16_bits(dtype):
    torch.cat([uniform(70_000, dtype=dtype), uniform(1, dtype=dtype) + 2]).argmax()


@fault(Mechanism.WRONG_FORMULA, lambda: {"amax": faults.with_arguments(lambda x, *rest: (x.nan_to_num(), *rest))})
def maximum_loses_nan(dtype):
    normal(4, 9, dtype=dtype).log().amax(1)


@fault(Mechanism.STALE_DATA, lambda: {"cumsum": lambda op, x, dim: torch.cat([op(x[:-8], 0), op(x[-8:], 0)])})
def scan_drops_its_carry(dtype):
    uniform(520, dtype=dtype).cumsum(0)


def _as_if_contiguous(x, *rest):
    return x.as_strided(x.shape, (x.shape[1], 1)), *rest


@fault(Mechanism.IGNORED_STRIDES, lambda: {"linalg_vector_norm": faults.with_arguments(_as_if_contiguous)})
def norm_ignores_strides(dtype):
    torch.linalg.vector_norm(normal(16, 12, dtype=dtype).T, dim=1)


@fault(Mechanism.FLIPPED_BIT, lambda: {"cumprod": faults.flipped_bit(2, 3)})
def flipped_bit_in_a_running_product(dtype):
    (uniform(4, 16, dtype=dtype) + 0.5).cumprod(1)


@fault(Mechanism.WRONG_TAIL, lambda: {"_cdist_forward": faults.wrong_tail(2, 1.001)}, FLOAT32)
def last_distances_slightly_off(dtype):
    torch.cdist(normal(9, 16, dtype=dtype), normal(11, 16, dtype=dtype))


@variation(
    lambda: {"sum": sequential_sum(torch.float32)}, applies=lambda x, dim, keepdim=False: len(dim) == 1 and not keepdim
)
def one_long_sequential_sum(dtype):
    uniform(4, 2048, dtype=dtype).sum(1)
    torch.full((4, 2048), 0.1, dtype=dtype).to("sim").sum(1)


@variation(lambda: {"var": welford_variance}, applies=lambda x, dim, correction: correction == 1)
def welford_on_sorted_data_with_a_large_mean(dtype):
    (normal(8, 512, dtype=dtype).sort().values + 100).var(1)


@variation(
    lambda: {"var": one_pass_variance}, FLOAT32, ("imprecise",), applies=lambda x, dim, correction: correction == 1
)
def one_pass_variance_with_a_large_mean(dtype):
    (normal(8, 256, dtype=dtype) + 300).var(1)


@variation(lambda: {"cumsum": doubling_scan}, FLOATS, applies=lambda x, dim: dim == x.ndim - 1)
def parallel_scan(dtype):
    normal(4, 1000, dtype=dtype).cumsum(1)
