"""Neither a kernel's exception nor one of ulprit's own ends in a pass."""

import itertools

import pytest
import torch

import ulprit
from ulprit.commands.verify import arguments, assertion, inputs
from ulprit.commands.verify import kernel as launching
from ulprit.frontends import kernels
from ulprit.judging.jitter import band, verdict


def twice(x):
    return x * 2


def raising_beyond(length, error):
    def kernel(x):
        if len(x) != length:
            raise error
        return x * 2

    return kernel


def verified(kernel, reference=twice, **options):
    return ulprit.verify(kernel, reference, (torch.linspace(-1, 1, 8),), quiet=True, **options)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "bug"),
        (IndexError("index 8 is out of bounds"), "bug"),
        (AssertionError("the length must be a multiple of 8"), "unchecked"),
        (RuntimeError("CUDA out of memory"), "unchecked"),
        (OverflowError("inputs above 50 are not supported"), "unchecked"),
        (KeyError(7), "unchecked"),
    ],
)
def test_a_kernel_that_raises_does_not_pass(error, verdict):
    report = verified(raising_beyond(8, error), sizes={8: [7, 9]})
    assert report.verdict == report.to_json()["verdict"] == verdict and str(error) in str(report)
    assert [(each.kind, each.count) for each in report.findings] == [("crash", 2)]
    assert report.coverage.calls == 1 + len(inputs.VALUES) + 2
    assert report.coverage.unchecked == 2 * (verdict == "unchecked") and "no bug" not in str(report)


def test_inputs_that_the_reference_refuses_are_counted_and_accuse_nobody():
    refusing = raising_beyond(8, IndexError())
    for kernel in (refusing, twice):
        report = verified(kernel, refusing, sizes={8: [7]})
        assert (report.verdict, report.coverage.unchecked) == ("exact", 1)
        assert "the reference does not take these inputs" in str(report)


def test_an_unexplained_misfit_on_other_inputs_is_no_pass():
    def over_the_padded_length(x):
        return x.sum(-1) / (-(-x.shape[-1] // 4) * 4)

    x = torch.rand(4, 8192, generator=torch.Generator().manual_seed(0))
    report = ulprit.verify(over_the_padded_length, lambda x: x.mean(-1), (x,), sizes={8192: [8191]}, quiet=True)
    assert report.verdict == "unchecked" and "no bug" not in str(report)


def test_a_kernel_that_raises_on_a_repeat_has_a_bug():
    calls = itertools.count()

    def kernel(x):
        assert next(calls) != 2
        return x * 2

    assert [(each.verdict, each.kind, each.triggers) for each in verified(kernel).findings] == [
        ("bug", "crash", ["repeat 2"])
    ]


def test_what_is_raised_on_the_given_inputs_reaches_the_caller():
    for pair in ((raising_beyond(0, KeyError()), twice), (twice, raising_beyond(0, KeyError()))):
        with pytest.raises(KeyError):
            verified(*pair)


JUDGING = [
    (kernels, "stated"),
    (band.Band, "__init__"),
    (band.Band, "settle"),
    (verdict, "trend"),
    (verdict, "_missable"),
    (kernels, "narrowest"),
]
ACCUSING = [(verdict, "candidates"), (verdict, "wrong_result"), (band.Band, "jumping")]
LAUNCHING = [
    (arguments.Placed, "__init__"),
    (arguments.Placed, "broken_contracts"),
    (launching, "named"),
    (inputs, "hostile"),
    (inputs, "resized"),
]


def break_once(monkeypatch, owner, name, call):
    sound, calls = getattr(owner, name), itertools.count()

    def broken(*args, **options):
        if next(calls) == call:
            raise RuntimeError("injected")
        return sound(*args, **options)

    monkeypatch.setattr(owner, name, broken)


def sloppy(x):
    return x * 2 * (1 + 2**-23)


@pytest.mark.parametrize("call", [0, 2])
@pytest.mark.parametrize(("owner", "name"), JUDGING + LAUNCHING, ids=lambda each: getattr(each, "__name__", each))
def test_a_failure_inside_verify_is_no_pass(owner, name, call, monkeypatch):
    break_once(monkeypatch, owner, name, call)
    report = verified(sloppy, sizes={8: [5, 6, 7]})
    assert report.verdict == "unchecked" and report.coverage.unchecked and "injected" in str(report)


@pytest.mark.parametrize(("owner", "name"), [*JUDGING, *ACCUSING, (assertion, "to_host"), (assertion, "record")])
def test_a_failure_inside_assert_correct_raises(owner, name, monkeypatch):
    x = torch.linspace(-1, 1, 8)
    break_once(monkeypatch, owner, name, 0)
    with pytest.raises(AssertionError, match=r"(?s)^(bug|unchecked).*injected"):
        ulprit.assert_correct(sloppy(x) if (owner, name) in JUDGING else x * 3, twice, (x,))


def test_a_failure_erases_no_broken_contract(monkeypatch):
    monkeypatch.setattr(band.Band, "settle", None)
    assert verified(lambda x: x.mul_(2).clone()).findings[0].kind == "mutated-input"
