import torch

from scoreboard.catalogue import Mechanism, fault, normal, variation
from ulprit.simulator import NAME, faults


def tied(*shape, dtype):
    return torch.randint(12, shape).to(dtype).to(NAME)


def _last_of_ties_first(op, x, *args, **options):
    values, places = op(x.flip(-1), *args, **options)
    return values, places.neg_().add_(x.shape[-1] - 1)


def _is_free_to_choose(x, *args, stable=False, **options):
    """Along the last axis, which is the long one."""
    return x.ndim == 2 and x.shape[1] > len(x) and not stable


@fault(Mechanism.DROPPED_FLAG, lambda: {"sort": _last_of_ties_first})
def stable_sort_is_unstable(dtype):
    tied(3, 40, dtype=dtype).sort(stable=True)


def _indices_in_16_bits(op, *args, **options):
    values, places = op(*args, **options)
    return values, places % 2**16


@fault(Mechanism.WRAPPED_INDEX, lambda: {"topk": _indices_in_16_bits})
def top_indices_wrap(dtype):
    normal(100_000, dtype=dtype).topk(50)


@fault(Mechanism.WRONG_TAIL, lambda: {"topk": faults.with_arguments(lambda x, *rest: (x[..., :-5], *rest))})
def top_of_whole_tiles_only(dtype):
    normal(40, 69, dtype=dtype).topk(4)


def _names_one_tie_twice(op, x, *args):
    values, _ = op(x, *args)
    return values, (x[..., None, :] == values[..., None]).int().argmax(-1)


@fault(Mechanism.STALE_DATA, lambda: {"topk": _names_one_tie_twice})
def one_expert_chosen_twice(dtype):
    tied(16, 32, dtype=dtype).topk(2)


@fault(Mechanism.WRONG_FORMULA, lambda: {"median": lambda op, x: x.nanmedian()})
def median_loses_nan(dtype):
    normal(31, dtype=dtype).log().median()


@fault(Mechanism.DROPPED_FLAG, lambda: {"searchsorted": lambda op, *args, **options: op(*args)})
def side_ignored(dtype):
    torch.searchsorted(torch.arange(12).to(dtype).to(NAME), tied(20, dtype=dtype), right=True)


@fault(Mechanism.WRONG_TAIL, lambda: {"histc": faults.with_arguments(lambda x, *rest: (x[x != rest[-1]], *rest))})
def upper_edge_not_counted(dtype):
    torch.histc(tied(200, dtype=dtype), 12, 0, 11)


@fault(Mechanism.IGNORED_STRIDES, lambda: {"nonzero": faults.with_arguments(lambda x: (x.T,))})
def nonzero_reads_memory_in_order(dtype):
    tied(9, 9, dtype=dtype).T.nonzero()


@variation(
    lambda: dict.fromkeys(("sort", "topk", "kthvalue", "median", "mode"), _last_of_ties_first),
    applies=_is_free_to_choose,
)
def ties_broken_the_other_way(dtype):
    x = tied(5, 40, dtype=dtype)
    return x.sort(), x.topk(7), x.kthvalue(9), x.median(-1), x.mode()


@variation(
    lambda: {"topk": lambda op, *args: tuple(each.roll(2, -1) for each in op(*args))},
    applies=lambda *args: args[4:] == (False,),
)
def unsorted_top_in_another_order(dtype):
    tied(5, 40, dtype=dtype).topk(7, sorted=False)


def _hash_order(op, *args):
    values, inverse, counts = op(*args)
    return values.roll(3), (inverse + 3) % len(values), counts.roll(3)


@variation(lambda: {"_unique2": _hash_order}, applies=lambda x, is_sorted, *rest: not is_sorted)
def unique_in_hash_order(dtype):
    tied(100, dtype=dtype).unique(sorted=False, return_inverse=True, return_counts=True)


def _bins_by_division(op, x, bins, low, high):
    inside = x[(x >= low) & (x <= high)].float()
    return ((inside - low) / (high - low) * bins).long().clamp(max=bins - 1).bincount(minlength=bins).to(x.dtype)


@variation(lambda: {"histc": _bins_by_division})
def bins_found_by_division(dtype):
    torch.histc(normal(600, dtype=dtype).round(decimals=1), 14, -0.7, 0.7)
