"""Sound reductions pass in any order on hostile inputs, and small simulated faults fail with the right rank."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from ulprit.errors import NoJudgement
from ulprit.judging.collectives.alignment import Stretch, are_aligned
from ulprit.judging.collectives.digests import Place, Reduction, of_moved, of_reduced
from ulprit.judging.collectives.verdict import Notes, judge

EVERYONE = Place(0, None, None)
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def judged(given, got, reduction=Reduction.SUM, own=0, seed=0):
    """`got` is one array for all ranks, or a list. Global ranks are ten more than those in the group."""
    got = got if isinstance(got, list) else [got] * len(given)
    gave, got = (
        {r: {EVERYONE: of_reduced(x, reduction, 1, seed)} for r, x in enumerate(each)} for each in (given, got)
    )
    return judge(Notes(reduction, seed, own, range(10, 10 + len(given)), gave, got))


def normal(dtype, ranks=4, length=50_000, seed=0):
    return list(np.random.default_rng(seed).standard_normal((ranks, length)).astype(dtype))


def ring(given):
    return reduce(np.add, given)


def tree(given):
    return given[0] if len(given) == 1 else tree(given[::2]) + tree(given[1::2])


def widely(given):
    return np.sum(given, axis=0, dtype=np.float64).astype(given[0].dtype)


def hostile(name, dtype, ranks, length):
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(1)
    x = rng.standard_normal((ranks, length))
    values = {
        "normal": lambda: x,
        "cancelling": lambda: x - x.mean(axis=0),
        "spread": lambda: x * 2.0 ** rng.integers(-12, 8, x.shape),
        "tiny": lambda: x * float(info.tiny),
        "huge": lambda: np.tanh(x) * (float(info.max) / ranks / 1024),
        "always_rounded_down": lambda: np.where(np.arange(ranks)[:, None], float(info.eps) / 2, 1.0) + 0 * x,
        "sparse": lambda: x * (rng.random(x.shape) < 1e-3),
        "zero": lambda: 0 * x,
    }
    return list(values[name]().astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "inputs", ["normal", "cancelling", "spread", "tiny", "huge", "always_rounded_down", "sparse", "zero"]
)
def test_sound_sums_and_averages_pass(dtype, inputs):
    for seed, (ranks, length) in enumerate([(1, 2000), (2, 700), (2, 30_001), (3, 1025), (24, 3000)]):
        given = hostile(inputs, dtype, ranks, length)
        for order in (ring, tree, widely):
            assert judged(given, order(given), seed=seed).judgement.verdict == "rounding"
            for average in (order(given) / dtype(ranks), order([each * dtype(1 / ranks) for each in given])):
                assert judged(given, average, Reduction.AVG, seed=seed).judgement.verdict == "rounding"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [100, 50_000])
@pytest.mark.parametrize(("times", "words"), [(0, "lost"), (2, "counted twice")])
def test_a_lost_or_doubled_contribution_is_named(dtype, length, times, words):
    given = normal(dtype, length=length)
    outcome = judged(given, ring([*given[:2], given[2] * dtype(times), given[3]]))
    (problem,) = outcome.judgement.problems
    assert problem.summary == f"all 4 ranks got the same wrong sum: it is as if the contribution of rank 12 was {words}"
    assert outcome.blamed == 2


def test_a_contribution_that_is_taken_out_after_the_sum_is_named():
    given = normal(np.float32, ranks=3)
    assert judged(given, ring(given) - given[0]).blamed == 0


def test_a_contribution_that_is_lost_in_one_chunk():
    given = normal(np.float32, length=256 * 100)
    short = np.where(np.arange(256 * 100) < 6400, 0, given[1])
    (problem,) = judged(given, ring([given[0], short, *given[2:]])).judgement.problems
    assert problem.summary.endswith("the contribution of rank 11 was lost in places")
    assert "64 of 256 blocks are wrong, within elements 0 to 6,399" in problem.evidence[0]


def test_a_backend_that_truncates_is_neither_passed_nor_accused():
    given = normal(ml_dtypes.bfloat16, ranks=2)
    wide = ring([each.astype(np.float32) for each in given])
    (problem,) = judged(
        given, (wide.view(np.uint32) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)
    ).judgement.problems
    assert problem.is_a_doubt


def test_no_rank_is_named_beyond_what_was_shown():
    given = normal(np.float32)
    unexplained = judged(given, ring(given) * np.float32(1.001))
    assert unexplained.judgement.problems[0].summary == "all 4 ranks got the same wrong sum"
    twins = judged([*given[:3], given[1]], ring(given[:3]))
    assert "one of ranks 11 and 13 was lost" in twins.judgement.problems[0].summary
    assert unexplained.blamed is twins.blamed is None


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_error_in_one_element_is_found_from_the_size_that_is_stated(dtype):
    given = normal(dtype)
    result = ring(given)
    missable = judged(given, result).missable
    assert missable < 500 * float(ml_dtypes.finfo(dtype).eps) + 3e-11
    for at in (1, 25_013, 49_998):
        doubtful, wrong, error = result.copy(), result.copy(), missable * result.astype(np.float64).std()
        doubtful[at] += dtype(1.3 * error)
        wrong[at] += dtype(2.6 * error)
        assert judged(given, doubtful).judgement.problems
        assert judged(given, wrong).judgement.verdict == "bug"


def test_one_rank_with_another_last_bit_is_named_only_by_a_majority():
    given = normal(np.float32)
    result = ring(given)
    odd = result.copy()
    odd.view(np.int32)[777] ^= 1
    outcomes = [judged(given, [result, odd, result, result], own=each) for each in range(4)]
    assert [each.blamed for each in outcomes] == [None, 1, None, None]
    assert [each.judgement.verdict for each in outcomes] == ["rounding", "bug", "rounding", "rounding"]
    tie = judged(given, [result, odd, odd, result])
    assert (tie.judgement.verdict, tie.blamed) == ("bug", None)


def test_of_two_ranks_the_checksum_names_the_wrong_one():
    given = normal(np.float32, ranks=2)
    wrong = ring(given)
    wrong[5] += 0.01
    outcomes = [judged(given, [ring(given), wrong], own=each) for each in range(2)]
    assert [(each.judgement.verdict, each.blamed) for each in outcomes] == [("rounding", None), ("bug", 1)]


@pytest.mark.parametrize(("length", "sound"), [(100, "rounding"), (50_000, "unchecked")])
def test_infinities_have_to_come_out_and_must_not_appear(length, sound):
    given = normal(np.float16, length=length)
    clean = ring(given)
    assert judged(given, np.where(np.arange(length) == 9, np.nan, clean)).judgement.verdict == "bug"
    given[1][9], given[2][9], given[2][50] = np.inf, -np.inf, np.inf
    assert judged(given, ring(given)).judgement.verdict == sound
    assert judged(given, clean).judgement.verdict == "bug"


@pytest.mark.parametrize("length", [100, 50_000])
def test_a_sum_may_overflow_on_the_way(length):
    given = [np.full(length, each, np.float16) for each in (40_000, 40_000, -40_000)]
    assert "bug" not in {judged(given, order(given)).judgement.verdict for order in (ring, widely)}


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_integer_sums_wrap_and_are_exact(dtype):
    limits = np.iinfo(dtype)
    given = list(np.random.default_rng(0).integers(limits.min, limits.max, (3, 50_000), dtype))
    result = ring(given)
    assert not judged(given, result).judgement.problems
    result[31_111] ^= dtype(1)
    assert judged(given, result).judgement.verdict == "bug"
    with pytest.raises(NoJudgement, match="average of integers"):
        judged(given, result, Reduction.AVG)


@pytest.mark.parametrize(
    ("reduction", "function", "dtype"),
    [
        (Reduction.MAX, np.maximum, np.float32),
        (Reduction.MIN, np.minimum, np.int32),
        (Reduction.PRODUCT, np.multiply, np.float32),
        (Reduction.BAND, np.bitwise_and, np.int16),
        (Reduction.BOR, np.bitwise_or, np.int16),
        (Reduction.BXOR, np.bitwise_xor, np.int16),
    ],
)
@pytest.mark.parametrize(("length", "method"), [(1000, "full"), (5000, "sample")])
def test_other_reductions(reduction, function, dtype, length, method):
    given = [(100 * each).astype(dtype) for each in normal(np.float64, length=length)]
    outcome = judged(given, reduce(function, given), reduction)
    assert (outcome.judgement.problems, outcome.method) == ((), method)
    assert judged(given, reduce(function, given[1:]), reduction).judgement.verdict == "bug"


def test_ranks_may_differ_in_the_sign_of_a_zero_and_in_what_a_maximum_makes_of_nan():
    given = [np.array([0.0, np.nan], np.float32), np.array([-0.0, 1.0], np.float32)]
    assert judged(given, [given[0], -given[0]], Reduction.MAX).judgement.verdict == "exact"
    assert judged(given, given[1], Reduction.MAX).judgement.verdict == "exact"


def test_a_product_that_underflows_in_some_order_is_not_accused():
    given = [np.array([each], np.float16) for each in (1e-4, 1e-4, 1e4)]
    assert judged(given, reduce(np.multiply, given), Reduction.PRODUCT).judgement.verdict == "unchecked"


def test_gathered_pieces_in_the_wrong_order():
    pieces = [of_moved(each) for each in normal(np.float32, ranks=3, length=4)]
    gave = {rank: {Place(0, rank, None): each} for rank, each in enumerate(pieces)}
    right, swapped = (
        {Place(0, at, None): pieces[rank] for at, rank in enumerate(each)} for each in ([0, 1, 2], [0, 2, 1])
    )
    sound, wrong = (judge(Notes(None, 0, own, range(3), gave, {0: swapped, 1: right})) for own in (1, 0))
    assert sound.judgement.verdict == "exact"
    assert wrong.judgement.problems[0].summary == "rank 0 got other data than rank 1 sent"
    assert wrong.judgement.problems[0].evidence == [
        "the piece has 16 bytes",
        "it is what rank 2 sent",
        "rank 1 got a sound result",
        "rank 2 left no note of the result",
    ]


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        (Stretch(0, {0: 1}), Stretch(0, {1: 1}), True),
        (Stretch(3, {3: 1}), Stretch(3, {3: 2}), True),
        (Stretch(3, {3: 1, 4: 2}), Stretch(3, {3: 2, 4: 3}), False),
        (Stretch(3, {3: 1, 4: 2}), Stretch(4, {4: 9}), False),
        (Stretch(3, {3: 1, 4: 2, 5: 3}), Stretch(4, {4: 2, 5: 9}), True),
        (Stretch(None, {0: 1}), Stretch(None, {0: 2}), False),
    ],
)
def test_alignment(own, other, expected):
    assert are_aligned(own, other) is are_aligned(other, own) is expected
