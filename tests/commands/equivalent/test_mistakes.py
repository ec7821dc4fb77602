from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from ported import changed, compared, found, ids, model

from ulprit.judging.shadow import values

MISTAKES = [
    ("layers.1.second", {"eps": 1e-6}, "1e-6 here, 1e-5 there"),
    ("layers.1.attention", {"scale": 0.357}, "0.357 here, 0.3535534 there"),
    ("layers.2.attention", {"window": 7}, "position 0 is visible here and masked there, seen from position 6"),
    ("layers.0.feed", {"activation": partial(F.gelu, approximate="tanh")}, "tanh GELU here, erf GELU there"),
    ("layers.2.feed", {"activation": lambda x: x * torch.sigmoid(1.702 * x)}, "quick GELU here, erf GELU there"),
    ("layers.0.attention", {"merges_heads_wrongly": True}, "in another order"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("part", "ways", "words"), MISTAKES)
def test_a_mistake_is_named_in_its_module(part, ways, words, dtype):
    report = compared(changed(model(dtype), part, **ways), model(), ids())
    [finding] = report.findings
    assert found(report)[0][:2] == ("bug", part) and words in finding.summary, str(report)
    assert finding.kind == "different-formula" and part in finding.counterpart.module and finding.agreed
    assert finding.where.file.endswith(("ported.py", "test_mistakes.py")) and finding.where.code


@pytest.mark.parametrize("in_memory", [values.IN_MEMORY, 20_000])
def test_one_run_lists_every_mistake_in_order(monkeypatch, in_memory):
    monkeypatch.setattr(values, "IN_MEMORY", in_memory)
    candidate = model()
    for part, ways, _ in MISTAKES:
        candidate = changed(candidate, part, **ways)
    expected = ["0.attention", "0.feed", "1.attention", "1.second", "2.attention", "2.feed"]
    assert [each[1].removeprefix("layers.") for each in found(compared(candidate, model(), ids()))] == expected


def test_a_mistake_in_every_layer_is_one_finding():
    [finding] = compared(changed(model(), eps=1e-6), model(), ids()).findings
    assert finding.count == 6 and "layers.0.second" in finding.evidence[-1]


def one_element(weight):
    weight.view(-1)[5] *= 1.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("layers.1.attention.out.weight", lambda w: w.copy_(w.T.clone()), "is the other's transpose"),
        ("layers.1.feed.up.weight", one_element, "differs in 1 of 2,048 elements: at [0, 5]"),
        ("layers.2.first.weight", one_element, "differs in 1 of 32 elements"),
        ("layers.0.feed.down.weight", lambda w: w.mul_(1.5), "is 1.5 times the reference's"),
    ],
)
def test_other_weights(name, change, words, dtype):
    candidate = changed(model())
    change(candidate.get_parameter(name).data)
    report = compared(candidate, model(dtype), ids())
    [finding] = report.findings
    assert finding.kind == "different-data" and finding.summary.startswith(name), str(report)
    assert words in finding.summary and found(report)[0][1] == name.removesuffix(".weight")


def test_results_in_another_order_are_not_the_same():
    report = compared(lambda x: x.exp().T, lambda x: x.exp(), torch.randn(6, 6))
    assert report.verdict == "bug" and "another order" in report.findings[0].summary


def test_a_wrong_residual_names_both_tensors():
    first, second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def block(x, is_wrong):
        normed = F.layer_norm(y := first(x), (8,))
        return (second(normed) + (normed if is_wrong else y)).tanh()

    report = compared(partial(block, is_wrong=True), partial(block, is_wrong=False), torch.randn(4, 8))
    assert "add takes the result of native_layer_norm here, and the result of addmm" in report.findings[0].summary


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_that_hurts_is_imprecise_and_has_a_cost(dtype):
    report = compared(changed(model(dtype), angles=torch.bfloat16), model(dtype), ids(1, 300))
    assert report.verdict == "imprecise" and "to bfloat16, where the reference has float32" in found(report)[0][2]
    assert report.facts["equivalence"]["casts"][0]["cost"] > 0.02


def test_a_cast_that_does_not_is_only_named():
    weight, x = torch.rand(64).bfloat16() + 0.5, torch.randn(16, 64).bfloat16()
    early, late = (lambda x: x.float().exp().bfloat16() * weight), (lambda x: (x.float().exp() * weight).bfloat16())
    report = compared(early, late, x)
    [cast] = report.facts["equivalence"]["casts"]
    assert report.verdict == "rounding" and cast["summary"].startswith("the candidate rounds") and cast["cost"] < 2**-8


def test_an_overflow_that_lifting_hides_is_reported():
    report = compared(lambda x: x.half().square().sqrt().float(), torch.abs, torch.tensor([3.0, 300.0]))
    assert report.verdict == "imprecise" and report.findings[0].kind == "non-finite"


class _WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(context, above):
        return torch.ops.aten.gelu_backward(above, *context.saved_tensors, approximate="tanh")


def test_gradients_are_compared_only_on_request():
    reference, candidate = model(), changed(model(), "layers.1.feed", activation=_WrongSlope.apply)
    assert compared(candidate, reference, ids()).verdict == "rounding"
    sound = compared(changed(reference), reference, ids(), gradients=True)
    assert sound.verdict != "bug" and "with 33 gradients" in str(sound)
    [finding] = [
        each for each in compared(candidate, reference, ids(), gradients=True).findings if each.verdict == "bug"
    ]
    assert "approximate is 'tanh' here" in finding.summary and "layers.1.feed" in finding.counterpart.module
    assert all(each.grad is None for each in reference.parameters())


@pytest.mark.parametrize("place", [1, 2])
def test_a_cast_is_found_wherever_it_is(place):
    layers = [torch.nn.Linear(32, 32) for _ in range(2)]

    def forward(x, narrow_at=None):
        for at, layer in enumerate(layers, 1):
            x = layer(x).tanh()
            x = x.to(torch.float8_e4m3fn).float() if at == narrow_at else x
        return x

    assert "to float8_e4m3fn" in found(compared(partial(forward, narrow_at=place), forward, torch.randn(8, 32)))[0][2]


def test_large_negative_results_are_no_mask():
    def likelihood(x):
        return x.log_softmax(1).sum()

    x = torch.randn(2048, 32)
    assert compared(likelihood, lambda x: (x - x.logsumexp(1, True)).sum(), x).verdict == "rounding"
    assert "differ by 0.5 " in compared(lambda x: 2 * likelihood(x), likelihood, x).findings[0].evidence[1]


def test_many_writes_into_one_result_take_the_room_of_one(monkeypatch):
    def by_rows(x):
        result = torch.zeros_like(x)
        for at, row in enumerate(x):
            result[at] = row.tanh()
        return result

    monkeypatch.setattr(values.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(values, "IN_MEMORY", 8 * 8 * 100 * 16)
    assert compared(by_rows, lambda x: x.tanh() * 1.5, torch.randn(100, 16)).verdict == "bug"


def test_a_formula_that_amplifies_rounding_is_imprecise():
    def one_pass(x):
        return x.square().mean(1) - x.mean(1).square()

    [finding] = compared(one_pass, lambda x: x.var(1, correction=0), torch.randn(32, 64) + 1000).findings
    assert (finding.verdict, finding.kind, finding.op) == ("imprecise", "unstable-algorithm", "aten.sub.Tensor")


def test_infinities_of_opposite_signs():
    own, other = (lambda x, fill=fill: x.masked_fill(x > 1, fill) for fill in (torch.inf, -torch.inf))
    assert compared(own, other, torch.randn(64)).verdict == "bug"


def test_a_running_maximum_is_not_taken_for_padding():
    def chunked(scores):
        largest, total = torch.full((8, 1), -torch.inf), 0
        for part in scores.split(4, 1):
            largest = torch.maximum(largest, part.amax(1, True))
            total = total + (part - largest).exp().sum(1, True)
        return (scores - largest).exp() / total

    report = compared(chunked, lambda scores: scores.softmax(1), torch.randn(8, 16))
    assert report.verdict == "bug" and "padding" not in str(report)


def test_an_argument_that_changes_a_shape():
    own, other = (lambda x, k=k: x.topk(k).values.exp().sum(1) for k in (1, 2))
    assert "k is 1 here, 2 there" in found(compared(own, other, torch.randn(8, 16)))[0][2]


FREQUENCIES = torch.logspace(0, -10, 64)
STRETCHED = torch.where(FREQUENCIES < 2e-7, FREQUENCIES / 8, FREQUENCIES)


@pytest.mark.parametrize(
    ("own", "other", "untrue"),
    [
        (lambda x: 0.5 * x.var(-1), lambda x: (0.5 * (x - x.mean(-1, True)).square()).mean(-1), "0.5 here, 0.5 there"),
        (lambda x: x / 128, lambda x: x / 1024 * 1.0, "masked"),
        (lambda x: x * 2.0**-7, lambda x: x * 2.0**-10, "masked"),
        (lambda x: x[:, :64] * STRETCHED.log(), lambda x: x[:, :64] * FREQUENCIES.log(), "last bits"),
        (lambda x: x * 1e4 * 1.1, lambda x: x * 1e4, "masked"),
        (lambda x: 0.5 * x.abs().mean(), lambda x: 0.5 * x.square().mean(), "constant is"),
        (lambda x: x * x.tanh(), F.silu, "activation"),
    ],
)
def test_a_difference_is_neither_excused_nor_misnamed(own, other, untrue):
    report = compared(own, other, torch.randn(8, 1024))
    assert report.verdict == "bug" and untrue not in report.answer.headline, str(report)


def test_experts_that_a_gross_mistake_has_misled_are_not_accused_too():
    reference = model(torch.float32, experts=8)
    wrong = changed(reference)
    wrong.layers[0].attention.out.weight.data *= 30
    assert [each[1] for each in found(compared(wrong, reference, ids())) if each[0] == "bug"] == [
        "layers.0.attention.out"
    ]
