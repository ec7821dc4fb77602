"""Kernels with a registered reference, sound and with simulated mistakes."""

import pytest
import torch
import triton_kernels as kernels
from checking import accusations, checked
from triton_kernels import DEVICE, IS_INTERPRETED, randn, tl, triton

import ulprit
from ulprit.errors import UsageError

pytestmark = [] if IS_INTERPRETED else [pytest.mark.gpu]


@pytest.fixture(autouse=True)
def references(without_references):
    ulprit.register_reference(kernels.add, lambda x, y, out: out.copy_(x + y))
    ulprit.register_reference(kernels.softmax, lambda scores, result, *rest: result.copy_(scores.softmax(-1)))
    ulprit.register_reference(kernels.norm, kernels.norm_reference)
    ulprit.register_reference(kernels.norm_backward, kernels.norm_backward_reference, scratch="lock")
    ulprit.register_reference(kernels.matmul, lambda a, b: a @ b)
    ulprit.register_reference(kernels.cross_entropy, kernels.cross_entropy_reference)


def trained(how="atomics", fault=None):
    x, weight = randn(12, 40).requires_grad_(), randn(40).requires_grad_()
    kernels.Norm.apply(x, weight, how, torch.zeros_like, fault).backward(randn(12, 40))


def verdicts(program, *args, **kwargs):
    report = checked(program, *args, **kwargs)
    return [(each.op, each.verdict, each.kind) for each in report.findings], report


SOUND = {
    "add": lambda: kernels.added(randn(300), randn(300)),
    "add in place": lambda: kernels.added(x := randn(300), x, x),
    "add of integers": lambda: kernels.added(x := torch.arange(300, device=DEVICE), x),
    "softmax": lambda: kernels.softmaxed(randn(5, 37)),
    "float16 softmax into a view": lambda: kernels.softmaxed(x := randn(5, 37).half(), x.repeat(1, 3)[:, 3:40]),
    "norm with atomics": trained,
    "norm with a lock": lambda: trained("lock"),
    "matmul": lambda: kernels.multiplied(randn(40, 50), randn(50, 20)),
    "float16 matmul": lambda: kernels.multiplied(randn(40, 50).half(), randn(50, 20).half()),
    "cross entropy": lambda: kernels.entropy_of(randn(6, 50)),
}
FAULTY = {
    "softmax": lambda: kernels.softmaxed(randn(5, 37), FAULT="padded with zeros"),
    "norm": lambda: trained(fault="unbiased"),
    "matmul": lambda: kernels.multiplied(randn(40, 50), randn(50, 20), FAULT="loses a term"),
    "cross_entropy": lambda: kernels.entropy_of(randn(6, 50), FAULT="smoothed"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes(name):
    report = checked(SOUND[name])
    assert not report.findings and report.coverage.references["registered"] >= 1, str(report)


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_a_bug_of_its_kernel(name):
    found, report = verdicts(FAULTY[name])
    assert found == [(f"triton.{name}", "bug", "wrong-result")], str(report)
    assert report.findings[0].where.code.startswith(f"{name}[") and report.findings[0].diagnosis.location


def test_a_grid_that_is_rounded_down():
    found, report = verdicts(lambda: kernels.add[(2,)](randn(300), randn(300), randn(300), 300))
    assert found == [("triton.add", "bug", "unwritten-output")] and "44 of 300" in report.findings[0].summary


def test_a_write_to_an_input():
    found, _ = verdicts(kernels.added, randn(300), randn(300), FAULT="writes its input")
    assert found == [("triton.add", "bug", "mutated-input")]


def test_ignored_strides_of_an_input():
    found, _ = verdicts(kernels.added, randn(600)[::2], randn(300), randn(300))
    assert found == [("triton.add", "bug", "wrong-result")]


@pytest.mark.parametrize(("stated", "expected"), [(300, []), (50, [("triton.increment", "bug", "stray-write")])])
def test_the_reference_says_how_far_a_pointer_may_reach(stated, expected):
    ulprit.register_reference(kernels.increment, lambda x: x.as_strided((stated,), (1,)).add_(1))
    assert verdicts(lambda: kernels.increment[(3,)](randn(6, 50)[0], 300))[0] == expected


@pytest.mark.parametrize(("length", "expected"), [(48, []), (40, ["stray-write"])])
def test_scratch_may_hold_anything_but_has_its_limits(length, expected):
    @triton.jit
    def doubled(x, out, work, count, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        values = tl.load(x + at, mask=at < count, other=0.0)
        tl.store(work + at, values)
        tl.store(out + at, 2 * values, mask=at < count)

    ulprit.register_reference(doubled, lambda x, out: out.copy_(2 * x), scratch="work")
    found, _ = verdicts(lambda: doubled[(3,)](randn(40), randn(40), randn(200)[:length], 40, 16))
    assert [kind for *_, kind in found] == expected


def test_an_output_of_which_the_reference_says_nothing_withholds_the_pass():
    def only_the_result(x, weight, out):
        out.copy_(torch.nn.functional.layer_norm(x, weight.shape, weight))

    ulprit.register_reference(kernels.norm, only_the_result)
    found, report = verdicts(kernels.Norm.apply, randn(12, 40), randn(40))
    assert found == [("triton.norm", "unchecked", "inconclusive")] and "also writes mean" in report.findings[0].summary
    ulprit.register_reference(kernels.norm, only_the_result, scratch=["mean", "rstd"])
    assert verdicts(kernels.Norm.apply, randn(12, 40), randn(40))[0] == []


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x, y, out: 1 / 0, "ZeroDivisionError"),
        (lambda x, y, out: None, "do not match"),
        (lambda x, y, out: out.copy_(torch.rand_like(x)), "random numbers"),
    ],
)
def test_a_reference_that_is_of_no_use_gives_no_verdict(reference, words):
    ulprit.register_reference(kernels.add, reference)
    [(_, verdict, _)], report = verdicts(kernels.added, randn(300), randn(300))
    assert verdict == "unchecked" and words in report.findings[0].summary and not report.own_failures


def test_a_reference_may_take_a_number_out_of_a_tensor():
    ulprit.register_reference(kernels.add, lambda x, y, out: out.copy_(x + y[0].item()))
    assert verdicts(kernels.added, randn(300), randn(1).repeat(300))[0] == []


@pytest.mark.skipif(not IS_INTERPRETED, reason="a device may never take another order")
def test_another_winner_among_equal_indices_is_no_bug():
    ulprit.register_reference(kernels.scatter, lambda x, index, out: out.index_copy_(0, index.flip(0), x.flip(0)))
    found, report = verdicts(lambda: kernels.scatter[(4,)](randn(4), torch.tensor([0, 1, 1, 2]), randn(3)))
    assert found == [("triton.scatter", "unchecked", "inconclusive")] and report.verdict == "unchecked"


@pytest.mark.skipif(not IS_INTERPRETED, reason="a device computes in bfloat16")
def test_a_kernel_is_not_blamed_for_the_interpreters_bfloat16():
    report = checked(kernels.multiplied, randn(32, 32).bfloat16(), randn(32, 32).bfloat16())
    assert not accusations(report) and "interpreter" in report.findings[0].summary


@pytest.mark.parametrize(
    ("op", "reference", "scratch", "words"),
    [(kernels.add, 3, (), "function"), (kernels.add, abs, ["z"], "no parameter"), ("a::b", abs, ["x"], "Triton")],
)
def test_bad_usage_is_named(op, reference, scratch, words):
    with pytest.raises(UsageError, match=words):
        ulprit.register_reference(op, reference, scratch=scratch)


@triton.jit
def positive_losses(x, out, SKIPS: tl.constexpr):
    value = tl.load(x + tl.program_id(0)).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.where(value > 0, tl.exp(value), 0.0), mask=(value > 0) | (not SKIPS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("skips", [False, True])
def test_a_zero_that_is_never_stored_does_not_pass_for_one(skips, returns, dtype):
    def losses(x):
        return x.exp() - x.clamp(max=0).exp() * (x <= 0)

    ulprit.register_reference(positive_losses, losses if returns else lambda x, out: out.copy_(losses(x)))
    x = randn(8).to(dtype)
    found, _ = verdicts(lambda: positive_losses[(8,)](x, torch.empty_like(x), skips))
    assert [each[1:] for each in found] == [("bug", "unwritten-output")] * skips


@triton.jit
def swish(x, out, N: tl.constexpr):
    value = tl.load(x + tl.arange(0, N)).to(tl.float32)
    tl.store(out + tl.arange(0, N), (value * tl.sigmoid(value)).to(tl.float16))


def test_a_tail_in_float16_may_have_the_markers_value():
    ulprit.register_reference(swish, lambda x, out: out.copy_(x * x.sigmoid()))
    x = torch.linspace(-20, -16, 256, device=DEVICE).half()
    assert verdicts(lambda: swish[(1,)](x, torch.empty_like(x), 256))[0] == []


@triton.jit
def row_sums(x, lengths, out, N: tl.constexpr, IGNORES_LENGTHS: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    tl.store(out + row, tl.sum(tl.load(x + row * N + at, (at < tl.load(lengths + row)) | IGNORES_LENGTHS, 0.0)))


@pytest.mark.parametrize("listed", [torch.Tensor.tolist, torch.Tensor.numpy])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_reference_may_read_lengths_past_the_dispatcher(is_wrong, listed):
    def reference(x, lengths):
        return torch.stack([row[:length].sum() for row, length in zip(x, listed(lengths), strict=True)])

    ulprit.register_reference(row_sums, reference)
    x, lengths = randn(2, 16), torch.tensor([11, 5], device=DEVICE)
    found, _ = verdicts(lambda: row_sums[(2,)](x, lengths, x.new_zeros(2), 16, is_wrong))
    assert [each[1] for each in found] == ["bug"] * is_wrong


def test_a_sum_that_cancels_is_not_accused_by_a_reference_in_numpy():
    ulprit.register_reference(row_sums, lambda x: torch.from_numpy(x.numpy().astype(float).sum(1)).float())
    x, lengths = randn(8, 512), torch.full((8,), 512, device=DEVICE)
    x -= x.mean(1, keepdim=True)
    found, _ = verdicts(lambda: row_sums[(8,)](x, lengths, x.new_zeros(8), 512, False))
    assert "bug" not in [each[1] for each in found]


@triton.jit
def printing_losses(x, out, DEBUG: tl.constexpr):
    if DEBUG:
        tl.device_print("row", tl.program_id(0))
    positive_losses(x, out, True)


def test_a_zero_that_is_never_stored_shows_without_a_rehearsal():
    ulprit.register_reference(printing_losses, lambda x: x.exp() - x.clamp(max=0).exp() * (x <= 0))
    x = randn(8)
    found, _ = verdicts(lambda: printing_losses[(8,)](x, torch.empty_like(x), False))
    assert [each[1:] for each in found] == [("bug", "unwritten-output")]


def test_what_neither_side_writes_is_no_bug():
    def reference(x):
        result = torch.empty_like(x)
        result[x > 0] = x[x > 0].exp()
        return result

    ulprit.register_reference(positive_losses, reference)
    x = randn(8)
    found, _ = verdicts(lambda: positive_losses[(8,)](x, torch.empty_like(x), True))
    assert "bug" not in [each[1] for each in found]


def test_a_reference_may_write_through_numpy():
    def reference(x, out):
        out.numpy()[:] = x.numpy() * x.sigmoid().numpy()

    ulprit.register_reference(swish, reference)
    x = randn(256).half()
    assert verdicts(lambda: swish[(1,)](x, torch.zeros_like(x), 256))[0] == []


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_reference_may_write_integers_through_numpy(is_wrong):
    def reference(x, y, out):
        out.zero_().numpy()[:] = (x.numpy() + y.numpy()) * (1 + is_wrong)

    ulprit.register_reference(kernels.add, reference)
    x = torch.arange(300, device=DEVICE)
    assert [each[1] for each in verdicts(lambda: kernels.added(x, x))[0]] == ["bug"] * is_wrong


@pytest.mark.parametrize("factor", [2, 3])
def test_a_write_that_only_the_reference_makes_is_neither_passed_nor_accused(factor):
    ulprit.register_reference(kernels.add, lambda x, y: x.mul_(2) / factor + y)
    found, _ = verdicts(lambda: kernels.added(randn(300), randn(300)))
    assert sorted(each[1] for each in found) == ["unchecked" if factor == 2 else "bug"]


def test_a_length_that_the_reference_has_computed_excuses_nothing():
    ulprit.register_reference(row_sums, lambda x, lengths: 2 * x[:, : lengths.max().item()].sum(1))
    x, lengths = randn(2, 16), torch.tensor([11, 11], device=DEVICE)
    assert [each[1] for each in verdicts(lambda: row_sums[(2,)](x, lengths, x.new_zeros(2), 16, False))[0]] == ["bug"]


@triton.jit
def quantise(x, out, N: tl.constexpr):
    value = tl.load(x + tl.arange(0, N)).to(tl.float32)
    tl.store(out + tl.arange(0, N), tl.floor(value / 0.01 + 0.5).to(tl.int32))


def test_integers_that_a_reference_has_rounded_and_listed_are_not_the_truth():
    ulprit.register_reference(quantise, lambda x: torch.tensor((x / 0.01 + 0.5).floor().int().tolist()).int())
    x = randn(256).half()
    found, _ = verdicts(lambda: quantise[(1,)](x, torch.zeros(256, dtype=torch.int32, device=DEVICE), 256))
    assert [each[1] for each in found] == ["unchecked"]


def test_one_number_that_leaves_the_reference_takes_its_steps_along():
    ulprit.register_reference(quantise, lambda x: (x.half() / x.new_tensor(0.01).item() + 0.5).floor().int())
    x = randn(256)
    found, _ = verdicts(lambda: quantise[(1,)](x, torch.zeros(256, dtype=torch.int32, device=DEVICE), 256))
    assert [each[1] for each in found] == ["unchecked"]


def test_a_kernel_in_place_is_not_accused_by_a_reference_that_works_in_another_input():
    ulprit.register_reference(kernels.add, lambda x, y: y.float().add_(x))
    x = randn(300)
    found, _ = verdicts(lambda: kernels.added(x, randn(300), x))
    assert [each[1] for each in found] == ["unchecked"]


def test_a_reference_that_returns_the_input_that_it_has_worked_in_accuses_nothing():
    ulprit.register_reference(kernels.add, lambda x, y: x.float().add_(y))
    found, _ = verdicts(lambda: kernels.added(randn(300), randn(300)))
    assert [each[1] for each in found] == ["unchecked"]


def test_a_write_that_changes_nothing_hides_no_wrong_result():
    ulprit.register_reference(kernels.add, lambda x, y: 2 * (x.clamp_(-30, 30) + y))
    found, _ = verdicts(lambda: kernels.added(randn(300), randn(300)))
    assert [each[1:] for each in found] == [("bug", "wrong-result")]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "unchecked"), (3, "bug")])
def test_a_wrong_result_is_told_where_the_reference_returns_its_input(factor, verdict):
    ulprit.register_reference(kernels.add, lambda x: x.mul_(factor).double())
    with ulprit.check(quiet=True) as report:
        kernels.added(randn(300), randn(300))
    [finding] = report.findings
    assert finding.verdict == verdict and "meant for" in finding.summary and " out " in finding.summary


def test_a_stray_write_is_a_bug_in_either_reading():
    ulprit.register_reference(kernels.add, lambda x, y: y.clamp_(-30, 30))
    x, out = randn(300), torch.zeros(500, device=DEVICE)
    found, _ = verdicts(lambda: kernels.added(x, randn(300), out[:300], FAULT="no mask"))
    assert ("bug", "stray-write") in [each[1:] for each in found]


def test_only_the_half_that_the_reference_writes_is_named():
    ulprit.register_reference(kernels.add, lambda x, y: x + y.mul_(2) / 2)
    with ulprit.check(quiet=True) as report:
        kernels.added(*randn(600).chunk(2))
    assert "leaves alone y, which" in report.findings[0].summary
