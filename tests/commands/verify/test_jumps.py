import numpy as np
import pytest
import torch

import ulprit

DRAWS = torch.Generator().manual_seed(0)
X, ABOVE = torch.randn(2, 16, 32, generator=DRAWS)
MASK = (ABOVE > 0).float()


def causal(x, offset):
    places = torch.arange(32.0)
    return x.masked_fill(places > places[:16, None] + offset, -1e9).softmax(-1)


def quantised(x, to_whole=torch.round):
    return to_whole(x / (x.abs().amax(-1, True) / 127)).to(torch.int8)


def largest(x, relation):
    x = x.softmax(-1)
    return x * relation(x, x.topk(4).values[:, -1:])


CASES = {
    "mask": (lambda x, m: x.softmax(-1), lambda x, m: x.masked_fill(m == 0, -1e9).softmax(-1), (X, MASK)),
    "relu backward": (lambda y, g: g * (y >= 0), lambda y, g: g * (y > 0), (X.relu(), ABOVE)),
    "half up": (lambda x: (x + 0.5).floor(), torch.round, (torch.arange(64) + 0.5,)),
    "causal": (lambda x: causal(x, 1), lambda x: causal(x, 0), (X,)),
    "top k": (lambda x: largest(x, torch.gt), lambda x: largest(x, torch.ge), (X,)),
    "truncated": (lambda x: quantised(x, torch.trunc), quantised, (X,)),
    "zeros": (lambda x: quantised(x) * 0, quantised, (X,)),
    "exact sum in numpy": (lambda x: x + 1 >= 2, lambda x: x + 1 > 2, (np.arange(4, dtype=np.float32),)),
}


@pytest.mark.parametrize(("wrong", "reference", "args"), CASES.values(), ids=CASES)
def test_what_is_exact_does_not_jump(wrong, reference, args):
    ulprit.assert_correct(reference(*args), reference, args, strict=True)
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(wrong(*args), reference, args)


def test_an_integer_at_a_step_gets_both_neighbours_and_no_more():
    def reference(x):
        return (x / 3).long()

    x = torch.tensor([30.0, 31.0, 61.0])
    ulprit.assert_correct(torch.tensor([9, 10, 20]), reference, (x,))
    for wrong in ([8, 10, 20], [11, 10, 20], [10, 9, 20]):
        with pytest.raises(AssertionError, match=r"^bug"):
            ulprit.assert_correct(torch.tensor(wrong), reference, (x,))


@pytest.mark.parametrize("last", [lambda y: y == y.amax(-1, True), lambda y: y.argsort(), quantised])
def test_what_is_rounded_may_jump(last):
    x = X.bfloat16()
    ulprit.assert_correct(last(x.sigmoid()), lambda x: last(x.sigmoid()), (x,), strict=True)


def test_an_index_between_two_winners_is_not_one():
    x = torch.zeros(4, 200).bfloat16()
    x[:, [3, 190]] = 1
    ulprit.assert_correct(torch.full((4,), 190), lambda x: x.sigmoid().argmax(-1), (x,))
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(torch.full((4,), 100), lambda x: x.sigmoid().argmax(-1), (x,))


def test_a_result_without_a_useful_bound_is_unchecked_unless_it_is_zero():
    def chaotic(x):
        return ((x + 10) * 1e7).sin()

    with pytest.raises(AssertionError, match=r"^unchecked.*would fit too"):
        ulprit.assert_correct(torch.zeros_like(X), chaotic, (X,))
    with pytest.warns(UserWarning, match="too weak"):
        ulprit.assert_correct((X - X.mean()).sum(), lambda x: (x - x.mean()).sum(), (X,))


@pytest.mark.parametrize(
    ("reference", "x"),
    [
        (lambda x: (x - x.mean(-1, True)) / x.std(-1, keepdim=True), X + 100),
        (lambda x: (x * 0.7).cos(), X * 20 + 1024),
    ],
)
def test_large_inputs_do_not_make_a_result_nearly_zero(reference, x):
    with pytest.raises(AssertionError, match=r"^unchecked.*would fit too"):
        ulprit.assert_correct(torch.zeros_like(x).bfloat16(), reference, (x.bfloat16(),))


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [(lambda x: x.clamp(min=0), torch.relu), (lambda x: x.amax(-1), lambda x: x.max(-1).values)],
)
def test_every_subgradient_is_valid(kernel, reference):
    assert ulprit.verify(kernel, reference, (X,), gradients=True, quiet=True).verdict in ("exact", "rounding")


def test_any_winner_of_a_wide_tie_is_valid():
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    report = ulprit.verify(lambda x: x.max(-1).values, lambda x: x.amax(-1), (x,), gradients=True, quiet=True)
    assert report.verdict in ("exact", "rounding"), str(report)


@pytest.mark.slow
def test_a_kink_excuses_no_other_gradient():
    def leaking(x, m):
        return (x.relu() * m).detach() + (x - x.detach()) * (x >= 0)

    report = ulprit.verify(
        leaking, lambda x, m: x.relu() * (m != 0), (X.round()[0], MASK[0]), gradients=True, quiet=True
    )
    assert report.verdict == "bug" and not report.findings[0].triggers


def relu_with(slope):
    return lambda x: x.relu() + slope * (x - x.detach()) * (x == 0)


def maximum_with(share):
    def kernel(x):
        is_largest = x == x.amax(-1, True)
        weights = is_largest * share(is_largest.sum(-1, True))
        return x.detach().amax(-1) + (weights * (x - x.detach())).sum(-1)

    return kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reference", "verdict"),
    [
        *((relu_with(each), torch.relu, "rounding") for each in (0.5, 1)),
        *((relu_with(each), torch.relu, "bug") for each in (-1, 2)),
        (maximum_with(lambda ties: 1 / ties), lambda x: x.max(-1).values, "rounding"),
        (maximum_with(lambda ties: 1), lambda x: x.amax(-1), "bug"),
        (maximum_with(lambda ties: ties == 1), lambda x: x.amax(-1), "bug"),
    ],
)
def test_only_subgradients_are_valid(kernel, reference, verdict):
    assert ulprit.verify(kernel, reference, (X[:, :3].round(),), gradients=True, quiet=True).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "verdict"), [(1, "rounding"), (1.5, "bug")])
@pytest.mark.parametrize("sign", [torch.sign, lambda x: torch.where(x >= 0, 1.0, -1.0)])
def test_a_jump_at_zero_hides_no_kink_elsewhere(sign, limit, verdict):
    def straight_through(clip):
        return lambda x: clip(x) + (sign(x) - clip(x)).detach()

    kernel, reference = map(straight_through, (lambda x: x.clamp(-limit, limit), torch.nn.functional.hardtanh))
    assert ulprit.verify(kernel, reference, (X,), gradients=True, quiet=True).verdict == verdict


@pytest.mark.parametrize(
    "pair", [(torch.relu, lambda x: x.clamp(min=0)), (lambda x: torch.where(x >= 0, x, -x), torch.abs)]
)
def test_a_jump_to_one_side_of_zero_hides_no_kink_there(pair):
    def with_a_mask(activation):
        return lambda x: (activation(x), (x > 0).float())

    kernel, reference = map(with_a_mask, pair)
    assert ulprit.verify(kernel, reference, (X,), gradients=True, quiet=True).verdict in ("exact", "rounding")


@pytest.mark.slow
def test_a_jump_to_one_side_of_zero_hides_no_mistake_far_from_it():
    def reference(x):
        return x.clamp(min=0), (x > 0).float()

    def kernel(x):
        return torch.where(x < 6, x, x.detach()).relu(), (x > 0).float()

    assert (
        ulprit.verify(kernel, reference, (X * (torch.arange(X.shape[-1]) % 5 > 0),), gradients=True, quiet=True).verdict
        == "bug"
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*zero")
@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "rounding"), (2, "bug")])
def test_a_result_of_zeros_has_its_kinks_too(slope, verdict):
    x = -100 * X[:, :3].round().abs()
    assert ulprit.verify(relu_with(slope), torch.relu, (x,), gradients=True, quiet=True).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("experts", [8, 64])
def test_a_tie_may_have_more_winners_than_there_are_runs(experts, count):
    def routed(x, values, places):
        return torch.zeros_like(x).scatter(1, places, values.softmax(-1))

    def reference(x):
        return routed(x, *(each[:, :2] for each in x.sort(descending=True)))

    x = torch.randn(64, experts, generator=torch.manual_seed(0))
    report = ulprit.verify(lambda x: routed(x, *x.topk(count)), reference, (x,), quiet=True)
    assert report.verdict == ("rounding" if count == 2 else "bug")
    mixed = [lambda x, w: routed(x, *x.topk(count)) @ w, lambda x, w: reference(x) @ w]
    report = ulprit.verify(*mixed, (x, x.T.clone()), gradients=True, quiet=True)
    assert (report.verdict == "bug") == (count == 3)


def test_tied_values_cannot_all_win():
    def reference(x):
        return torch.zeros_like(x).scatter(1, *reversed(x.topk(1)))

    x = torch.randn(64, 64, generator=torch.manual_seed(0))
    assert ulprit.verify(lambda x: (x == x.amax(-1, True)) * x, reference, (x,), quiet=True).verdict in (
        "bug",
        "unchecked",
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tie_may_show_only_a_little_and_in_a_later_result(dtype):
    def layer(x, values, places):
        return values, 1 + x.abs() + 0.01 * torch.zeros_like(x).scatter(1, places, values.softmax(-1))

    def reference(x):
        return layer(x, *(each[:, :2] for each in x.sort(descending=True)))

    x = torch.randn(64, 64, generator=torch.manual_seed(0)).to(dtype)
    assert ulprit.verify(lambda x: layer(x, *x.topk(2)), reference, (x,), quiet=True).verdict != "bug"


@pytest.mark.slow
@pytest.mark.parametrize(
    "reduced",
    [torch.clone, lambda mask: mask.sum(-1), lambda mask: mask.bfloat16()],
)
def test_elements_that_may_each_jump_do_not_all_at_once(reduced):
    def kept(logits, share=0.9, dtype=torch.float32):
        return reduced(logits.to(dtype).softmax(-1).cumsum(-1) <= share)

    logits = (2 * torch.randn(32, 1000, generator=torch.manual_seed(0))).sort(descending=True).values.bfloat16()
    for dtype in (torch.float32, torch.bfloat16):
        ulprit.assert_correct(kept(logits, dtype=dtype), kept, (logits,), strict=True)
    for share in (0.85, 0.95):
        with pytest.raises(AssertionError):
            ulprit.assert_correct(kept(logits, share), kept, (logits,))


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 1024])
def test_shares_among_many_tied_maxima_have_to_add_up_and_no_more(width):
    def to_each(x):
        return x.amax(-1).detach() + ((x - x.detach()) * (x == x.amax(-1, True))).sum(-1)

    x = torch.randn(64, width, generator=torch.manual_seed(0))
    for kernel, verdicts in ((lambda x: x.amax(-1), ("exact", "rounding")), (to_each, ("bug",))):
        assert ulprit.verify(kernel, lambda x: x.max(-1)[0], (x,), gradients=True, quiet=True).verdict in verdicts


def test_a_tail_that_vanishes_is_not_masked():
    def reference(x, w, softplus=torch.nn.functional.softplus):
        scores = x.float() @ w.float()
        return torch.where(scores > 20, scores, softplus(scores)).bfloat16()

    args = tuple(torch.randn(2, 96, 96, generator=torch.manual_seed(0)).bfloat16())
    ulprit.assert_correct(reference(*args, lambda scores: (1 + scores.exp()).log()), reference, args, strict=True)
