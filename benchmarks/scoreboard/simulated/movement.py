import torch
from torch.nn import functional

from scoreboard.catalogue import FLOATS, Mechanism, fault, normal, variation
from ulprit.simulator import NAME, faults, variations

NARROW = FLOATS[1:]


def indices(high, *shape):
    return torch.randint(high, shape).to(NAME)


@fault(
    Mechanism.REUSED_BUFFER,
    lambda: {"scatter.src": faults.now_and_then(faults.scatter_into_shared_input(), rate=0.1)},
    (torch.bool, torch.bfloat16),
)
def top_p_mask_scattered_into_itself(dtype):
    for _ in range(40):
        mask = (torch.arange(1011) > 40).to(dtype)[None].to(NAME)
        mask.scatter(1, torch.randperm(1011)[None].to(NAME), mask)


@fault(
    Mechanism.WRAPPED_INDEX, lambda: {"index_select": faults.with_arguments(lambda x, dim, at: (x, dim, at % 2**16))}
)
def index_wraps_at_16_bits(dtype):
    normal(66_000, 2, dtype=dtype).index_select(0, indices(66_000, 1000))


def _fills_a_temporary(op, x, mask, value):
    op(x.contiguous(), mask, value)
    return x


@fault(Mechanism.IGNORED_STRIDES, lambda: {"masked_fill_": _fills_a_temporary})
def strided_output_never_written(dtype):
    normal(8, 16, dtype=dtype).T.masked_fill_(indices(2, 16, 8).bool(), -100.0)


def _fills_whole_vectors(op, x, value):
    op(x.as_strided((-(-x.numel() // 8) * 8,), (1,)), value)
    return x


@fault(Mechanism.STRAY_WRITE, lambda: {"fill_": _fills_whole_vectors})
def fill_runs_past_its_view(dtype):
    normal(64, dtype=dtype)[8:29].fill_(1.5)


def _keeps_its_last_result():
    earlier = []

    def kernel(op, *args):
        earlier.append(op(*args))
        return torch.cat([earlier[-1][:-1], earlier[0][-1:]])

    return kernel


@fault(Mechanism.STALE_DATA, lambda: {"cat": _keeps_its_last_result()})
def cache_keeps_a_stale_row(dtype):
    for _ in range(2):
        torch.cat([normal(7, 16, dtype=dtype), normal(1, 16, dtype=dtype)])


def _upload_drops_its_tail(op, x, **options):
    result = op(x, **options)
    if x.numel() > 4096 and x.stride() != x.contiguous().stride():
        result[-1, -3:] = 0
    return result


@fault(Mechanism.WRONG_TAIL, lambda: {"_to_copy": _upload_drops_its_tail})
def transfer_drops_its_tail(dtype):
    torch.randn(67, 65).to(dtype).T.to(NAME)


@fault(Mechanism.FLIPPED_BIT, lambda: {"roll": faults.flipped_bit(6, 100)})
def copy_flips_a_low_bit(dtype):
    normal(300, dtype=dtype).roll(1)


@fault(Mechanism.STALE_DATA, lambda: {"index_add": lambda op, x, dim, at, rows: x.index_put([at], x[at] + rows)})
def updates_race_without_atomics(dtype):
    normal(200, 8, dtype=dtype).index_add(0, indices(200, 40), normal(40, 8, dtype=dtype))


def _embedding_gradient(dtype, words, count, **options):
    table = normal(words, 32, dtype=dtype).requires_grad_()
    functional.embedding(indices(words, count), table, **options).backward(normal(count, 32, dtype=dtype))


@fault(
    Mechanism.DROPPED_FLAG,
    lambda: {"embedding_dense_backward": faults.with_arguments(lambda *args: (*args[:3], -1, args[4]))},
)
def padding_word_gets_a_gradient(dtype):
    _embedding_gradient(dtype, 30, 100, padding_idx=3)


@fault(Mechanism.DROPPED_FLAG, lambda: {"scatter_reduce": lambda op, *args, **options: op(*args)})
def include_self_ignored(dtype):
    normal(16, dtype=dtype).scatter_reduce(0, indices(16, 64), normal(64, dtype=dtype), "mean", include_self=False)


def _one_at_a_time(op, x, dim, index, source):
    result = x.clone()
    for position in torch.randperm(len(index)).tolist():
        result[index[position]] += source[position]
    return result


@fault(Mechanism.NARROW_SUMS, lambda: {"scatter_add": _one_at_a_time}, (torch.bfloat16,))
def long_scatter_stalls(dtype):
    normal(2, dtype=dtype).scatter_add(0, indices(2, 1500), normal(1500, dtype=dtype).abs())


@variation(lambda: {"index_add": _one_at_a_time})
def atomic_adds_in_any_order(dtype):
    normal(50, 16, dtype=dtype).index_add(0, indices(50, 200), normal(200, 16, dtype=dtype))


@variation(
    lambda: {"scatter.src": faults.with_arguments(lambda x, dim, at, new: (x, dim, at.flip(dim), new.flip(dim)))}
)
def first_duplicate_wins(dtype):
    normal(4, 9, dtype=dtype).scatter(1, indices(9, 4, 30), normal(4, 30, dtype=dtype))


def _as_on_cuda(op, table, words, offsets, *args):
    bags, labels, sizes, winners = op(table, words, offsets, *args)
    labels = torch.searchsorted(offsets, torch.arange(len(words)), right=True) - 1
    return bags, labels, sizes, torch.where(sizes[:, None] == 0, -1, winners) if winners.ndim == 2 else winners[:0]


@variation(lambda: {"_embedding_bag": _as_on_cuda})
def bags_with_other_secondary_outputs(dtype):
    for mode in ("sum", "mean", "max"):
        table, offsets = normal(20, 8, dtype=dtype).requires_grad_(), torch.tensor([0, 4, 4, 9]).to(NAME)
        functional.embedding_bag(indices(20, 14), table, offsets, mode=mode).backward(normal(4, 8, dtype=dtype))


def _truncating_cast(op, x, **options):
    if x.dtype == torch.float32 and options.get("dtype") in NARROW:
        return variations.rounding_toward_zero(lambda _: x.double(), x.to(options["dtype"]))
    return op(x, **options)


@variation(lambda: {"_to_copy": _truncating_cast}, NARROW, ("imprecise",))
def cast_rounds_toward_zero(dtype):
    normal(500, dtype=torch.float32).to(dtype)


def _saturating_cast(op, x, **options):
    return op(x.nan_to_num().clamp(-128, 127) if options.get("dtype") == torch.int8 else x, **options)


@variation(lambda: {"_to_copy": _saturating_cast})
def cast_to_integers_saturates(dtype):
    (normal(500, dtype=dtype) * 200).to(torch.int8)
