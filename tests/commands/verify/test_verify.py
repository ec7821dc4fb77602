import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scoreboard.kernels import KERNELS, catalogue
from torch.nn.utils import prune

import ulprit
from ulprit.errors import UsageError

# The rule for a 16-bit scan allows for partial sums in that dtype, as PyTorch's own CUDA kernel has them.
UNSEEN = {"blocked-scan-narrow_accumulator-float16", "blocked-scan-narrow_accumulator-bfloat16"}

# `python benchmarks/score.py kernels` runs them all.
SAMPLE = [
    each for at, each in enumerate(KERNELS) if str(each) not in UNSEEN and ("float32" in str(each) or at % 3 == 0)
]


def verified(*args, **options):
    return ulprit.verify(*args, quiet=True, **options)


def kinds(report):
    return {each.kind for each in report.findings}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", SAMPLE, ids=str)
def test_kernel(kernel):
    report = verified(kernel.run, kernel.reference, kernel.inputs())
    assert report.verdict in (("bug", "imprecise") if kernel.mistake else ("exact", "rounding")), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", catalogue.FLOATS)
def test_flash_attention_and_its_gradients_pass(dtype):
    def flash(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    report = verified(flash, catalogue.causal_attention, tuple(torch.randn(3, 1, 2, 64, 32).to(dtype)), gradients=True)
    assert report.verdict == "rounding" and "could have gone unseen" in str(report)


@pytest.mark.slow
def test_a_wrong_backward_is_named():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x * x)[1])
        backward = staticmethod(lambda ctx, above: above * ctx.saved_tensors[0] * 2.01)

    report = verified(Square.apply, torch.square, (torch.randn(50),), gradients=True)
    assert "the gradient of args[0]" in report.findings[0].summary


def test_memory_contracts():
    x = np.random.default_rng(0).random((4, 9), np.float32)

    def beyond_the_end(x, out):
        np.lib.stride_tricks.as_strided(out, (37,), (4,))[:] = np.append(x * 2, 1)

    def twice(x):
        return x * 2

    assert not kinds(verified(lambda x, out: np.multiply(x, 2, out), twice, (x, x.copy()), outputs=[1]))
    assert kinds(verified(beyond_the_end, twice, (x, x.copy()), outputs=[1])) == {"stray-write"}
    assert kinds(verified(lambda x, out: None, twice, (x, x * 2), outputs=[1])) == {"unwritten-output"}
    assert kinds(verified(lambda x: x.__imul__(2).copy(), twice, (x,))) == {"mutated-input"}
    assert not kinds(verified(lambda x: x.__imul__(2), twice, (x,), inplace=[0]))
    assert not kinds(verified(lambda x: x.mul_(2), lambda x: x.add_(x), (torch.tensor(x),), inplace=[0]))


def test_a_fault_on_the_third_run_is_found():
    runs = iter(range(100))
    report = verified(lambda x: x + (next(runs) == 2), torch.clone, (torch.randn(9),))
    assert report.findings[0].triggers == ["repeat 2"]


def test_ranges_and_indices_are_kept():
    index = torch.tensor([3, 0, 3])

    def kernel(x, own):
        assert x.min() >= 2 and x.max() <= 3 and torch.equal(own, index)
        return x[own].log()

    report = verified(kernel, lambda x, index: x.log()[index], (2 + torch.rand(5), index), ranges={0: (2, 3)})
    assert report.verdict != "bug" and "refused" not in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "trigger"),
    [(lambda n: min(n, 45), "right up to 45, wrong from 46"), (lambda n: n // 8 * 8, "right at multiples of 8")],
)
def test_a_fault_that_depends_on_a_length_gets_its_threshold(kept, trigger):
    x = torch.randn(3, 64)
    [finding] = verified(lambda x: x[:, : kept(x.shape[1])].sum(1), lambda x: x.sum(1), (x,), sizes=True).findings
    assert finding.triggers[-1].startswith(f"the size of dim 1 of args[0]: {trigger}") and finding.diagnosis.sizes


@pytest.mark.slow
def test_sweeps_find_a_lost_tail_and_ignored_strides(tmp_path):
    x = torch.randn(4, 64)
    tailless = verified(lambda x: x[:, : x.shape[1] // 8 * 8].sum(1), lambda x: x.sum(1), (x,), sizes=True)
    assert "in place of 64" in tailless.findings[0].triggers[0]
    verified(lambda x: x.as_strided(x.shape, (64, 1)) * 2, lambda x: x * 2, (x,), layouts=True, out=tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["triggers"] == ["args[0] transposed"]


def test_any_array_that_speaks_dlpack():
    class Foreign:
        def __init__(self, values):
            self.values, self.__dlpack_device__ = values, values.__dlpack_device__

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

        def __array_namespace__(self):
            return type("Namespace", (), {"asarray": Foreign})

    x = Foreign(np.linspace(-2, 2, 40, dtype=np.float32))
    assert verified(lambda x: Foreign(np.tanh(x.values)), np.tanh, (x,)).verdict in ("exact", "rounding")
    assert verified(lambda x: Foreign(np.tanh(x.values.clip(-3, 3))), torch.tanh, (x,)).verdict == "bug"


@pytest.mark.parametrize(
    ("options", "words"),
    [({"outputs": [3]}, "position"), ({"ranges": {0: (1, 0)}}, "lowest"), ({"sizes": {7: [1]}}, "no axis")],
)
def test_bad_usage_is_named(options, words):
    with pytest.raises(UsageError, match=words):
        verified(torch.exp, torch.exp, (torch.ones(3),), **options)


class Transposing(torch.nn.Linear):
    """The weight's gradient comes out transposed."""

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.detach() + (self.weight - self.weight.detach()).T, self.bias)


@pytest.mark.slow
def test_the_gradients_of_parameters_are_judged_or_listed():
    x, reference, faulty = torch.randn(20, 8), torch.nn.Linear(8, 8), Transposing(8, 8)
    faulty.load_state_dict(reference.state_dict())
    assert not ulprit.verify(reference, reference, (x,), gradients=True, quiet=True).findings
    report = ulprit.verify(faulty, reference, (x,), gradients=True, quiet=True)
    assert report.verdict == "bug" and "the gradient of weight" in str(report)
    report = ulprit.verify(lambda x: faulty(x) + 0, reference, (x,), gradients=True, quiet=True)
    assert "2 tensors whose gradient was not judged" in str(report)
    assert all(each.grad is None for each in [*faulty.parameters(), *reference.parameters()])


def test_a_weight_that_is_stored_transposed_is_not_held_to_its_namesake():
    class ByColumns(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight + self.bias

    reference, kernel = torch.nn.Linear(8, 8), ByColumns(8, 8)
    kernel.load_state_dict({"weight": reference.weight.T, "bias": reference.bias})
    report = ulprit.verify(kernel, reference, (torch.randn(20, 8),), gradients=True, quiet=True)
    assert report.verdict == "rounding" and "1 tensor whose gradient was not judged" in str(report)


def test_a_sparse_gradient_keeps_nothing_else_from_being_judged():
    model = torch.nn.Sequential(torch.nn.Embedding(10, 8, sparse=True), torch.nn.Linear(8, 3))
    report = ulprit.verify(model, model, (torch.arange(5),), gradients=True, quiet=True)
    assert report.verdict == "rounding" and "1 tensor whose gradient was not judged" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("power", [0, 2])
def test_a_loss_has_to_scale_with_the_gradient_from_above(power):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.square().sum()

        @staticmethod
        def backward(context, above):
            return 2 * context.saved_tensors[0] * above**power

    report = ulprit.verify(Loss.apply, lambda x: x.square().sum(), (torch.randn(9),), gradients=True, quiet=True)
    assert report.verdict == "bug"


def test_trials_leave_running_statistics_as_they_were():
    kernel, reference = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
    ulprit.verify(kernel, lambda x: reference(x), (torch.randn(9, 4),), quiet=True)
    assert all(each.running_var.eq(1).all() and each.num_batches_tracked == 0 for each in (kernel, reference))


def test_running_statistics_are_put_back_beside_a_part_that_changes():
    pruned = prune.l1_unstructured(torch.nn.Linear(4, 4), "weight", 0.5)
    model = torch.nn.Sequential(pruned, torch.nn.BatchNorm1d(4))
    ulprit.verify(model, model, (torch.randn(9, 4),), quiet=True)
    assert model[1].running_var.eq(1).all() and model[1].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("made", [lambda module: module, torch.jit.script])
def test_running_statistics_are_put_back_in_a_module_that_is_reached_indirectly(made):
    class Trainer:
        def __init__(self):
            self.parts = {"norm": made(torch.nn.BatchNorm1d(4))}

        def predict(self, x):
            return self.parts["norm"](x)

    trainer = Trainer()
    ulprit.verify(trainer.predict, lambda x: trainer.predict(x), (torch.randn(9, 4),), quiet=True)
    assert trainer.parts["norm"].running_var.eq(1).all() and trainer.parts["norm"].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "made",
    [
        lambda x: torch.export.export(torch.nn.BatchNorm1d(4), (x,)).module(),
        lambda x: torch.ao.quantization.FakeQuantize(),
        lambda x: torch.ao.quantization.default_per_channel_weight_fake_quant(),
    ],
)
def test_statistics_are_put_back_in_exported_norms_and_observers(made):
    module = made(x := torch.randn(9, 4))
    before = copy.deepcopy(module.state_dict())
    ulprit.verify(module, lambda x: x, (x,), quiet=True)
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())


def test_statistics_are_not_put_back_without_their_count():
    class Averaging(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.running_mean = 0, torch.nn.Buffer(torch.zeros(4))

        def forward(self, x):
            self.count += 1
            self.running_mean += (x.mean(0) - self.running_mean) / self.count
            return x * 2

    with pytest.warns(UserWarning, match="changed Averaging.running_mean"):
        ulprit.verify(Averaging(), lambda x: x * 2, (torch.randn(9, 4),), quiet=True)


def test_a_weight_that_only_the_reference_trains_is_listed():
    reference = torch.nn.Linear(4, 4)
    kernel = copy.deepcopy(reference)
    kernel.weight.requires_grad_(False)
    report = ulprit.verify(kernel, reference, (torch.randn(9, 4),), gradients=True, quiet=True)
    assert "only its reference trains weight" in report.findings[0].summary


def test_a_cache_is_not_put_back_without_what_describes_it():
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(64))
            self.state = {"filled": 0}

        def forward(self, x):
            if (length := x.shape[-1]) > self.state["filled"]:
                self.table[:length], self.state["filled"] = torch.arange(length).cos(), length
            return x * self.table[:length]

    kernel, x = Cached(), torch.ones(4, 16)
    with pytest.warns(UserWarning, match=r"changed Cached\.table"):
        assert ulprit.verify(kernel, lambda x: x * torch.arange(16).cos(), (x,), quiet=True).verdict == "rounding"
    assert torch.equal(kernel(x)[0], torch.arange(16).cos())


def test_weights_that_a_first_call_scales_are_scaled_once():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            if not self.is_scaled:
                self.weight.data /= 2
                self.is_scaled = torch.tensor(True)
            return super().forward(x)

    module, x = Scaled(4, 4, bias=False), torch.eye(4)
    module.register_buffer("is_scaled", torch.tensor(False))
    expected = module.weight.detach().T / 2
    with pytest.warns(UserWarning, match="is_scaled"):
        ulprit.verify(module, lambda x: x @ expected, (x,), quiet=True)
    assert torch.equal(module(x), expected)


@pytest.mark.slow
def test_a_recurrent_layer_is_a_reference():
    lstm, x = torch.nn.LSTM(8, 8), torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0))
    ulprit.assert_correct(lstm(x)[0], lambda x: lstm(x)[0], (x,))
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(lstm(x)[0] * 1.001, lambda x: lstm(x)[0], (x,))


def test_a_lazy_module_works_after_its_trials():
    lazy, x = torch.nn.LazyLinear(3), torch.ones(4, 16)
    ulprit.verify(lazy, lambda x: x @ lazy.weight.T + lazy.bias, (x,), quiet=True)
    assert lazy(x).shape == (4, 3) and lazy.in_features == 16


def test_an_output_that_only_one_side_differentiates_does_not_shift_the_others_gradients():
    def kernel(x):
        return x.sign().detach(), x.tanh()

    x = torch.linspace(-2, 2, 64)
    assert ulprit.verify(kernel, lambda x: (x.sign(), x.tanh()), (x,), gradients=True, quiet=True).verdict == "rounding"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("maximum", "is_wrong"),
    [
        (lambda x: x.amax(-1, keepdim=True), False),
        (lambda x: x.max(), True),
        (lambda x: x.amax(-1, keepdim=True).clamp(min=0), True),
    ],
)
def test_a_softmax_has_to_subtract_each_rows_own_maximum(maximum, is_wrong, dtype):
    def kernel(x):
        weights = (x.float() - maximum(x.float())).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(dtype)

    x = torch.randn(16, 256, generator=torch.manual_seed(0)).to(dtype)
    assert verified(kernel, lambda x: x.softmax(-1), (x,)).verdict == ("bug" if is_wrong else "rounding")


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [16, 64, 1024])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_mean_loss_in_bfloat16_divides_by_the_tokens_that_count(is_wrong, tokens):
    def kernel(x, labels):
        total = F.cross_entropy(x.float(), labels, reduction="sum")
        return (total / (len(labels) if is_wrong else (labels >= 0).sum())).to(x.dtype)

    x, labels = torch.randn(tokens, 64, generator=torch.manual_seed(0)).bfloat16(), torch.randint(64, (tokens,))
    labels[::16] = -100
    assert verified(kernel, F.cross_entropy, (x, labels), gradients=True).verdict == ("bug" if is_wrong else "rounding")


def test_rows_at_other_levels_count_only_where_the_reference_ignores_the_level():
    def cosh(x):
        assert x.mean(-1).min() > -100, "out of range"
        return x.cosh()

    x = torch.randn(16, 256, generator=torch.manual_seed(0))
    for reference in (torch.cosh, cosh):
        report = verified(torch.cosh, reference, (x,))
        assert report.verdict == "rounding" and "levels" not in str(report)
    assert "levels" not in str(verified(lambda x: (-x).exp(), lambda x: (-x).exp(), (x,)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("after", [torch.positive, lambda x: x.softmax(-1)])
def test_a_norm_in_16_bits_need_not_take_a_mean_far_from_zero(after, dtype):
    def norm(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()

    x = torch.randn(16, 256, generator=torch.manual_seed(0)).to(dtype)
    report = verified(lambda x, b: after(norm(x + b)), lambda x, b: after(F.layer_norm(x + b, (256,))), (x, x[0]))
    assert report.verdict != "bug" and "levels" not in str(report)


@pytest.mark.parametrize("library", ["torch", "numpy", "jax.numpy"])
def test_a_masked_log_softmax_has_to_subtract_each_rows_own_maximum(library):
    xp = pytest.importorskip(library)

    def log_softmax(x, floor=-np.inf):
        x = x - xp.clip(xp.amax(x, -1)[:, None], floor, None)
        return x - xp.log(xp.exp(x).sum(-1))[:, None]

    x = np.random.default_rng(0).standard_normal((16, 64), np.float32)
    x[:, -3:] = -np.inf
    with np.errstate(all="ignore"):
        report = verified(lambda x: log_softmax(x, 0.0), log_softmax, (xp.asarray(x),), ranges={0: (-1e20, 1e20)})
    assert report.verdict == "bug" and "levels" in str(report)


def test_other_sizes_keep_a_matrix_definite():
    x = torch.randn(8, 32, generator=torch.manual_seed(0))
    report = verified(lambda a: a.mT.sum(-1), lambda a: a.sum(-1), (x @ x.T,), sizes=True)
    assert report.verdict == "rounding"
    assert verified(torch.linalg.cholesky, torch.linalg.cholesky, (x @ x.T,), sizes=True).verdict == "rounding"


def test_other_sizes_fill_every_tile_of_a_symmetric_matrix():
    def diagonal_tiles(a):
        return torch.cat([a[at : at + 8, at : at + 8].log().sum(-1) for at in range(0, len(a), 8)])

    def row_sums(a):
        assert a.min() >= 0.5
        return a.log().sum(-1)

    x = torch.rand(8, 8, generator=torch.manual_seed(0)) / 4 + 0.25
    options = {"args": (x + x.T,), "sizes": True, "ranges": {0: (0.5, 1)}}
    assert verified(diagonal_tiles, row_sums, **options).verdict == "bug"
    report = verified(row_sums, row_sums, **options)
    assert report.verdict == "rounding" and not report.coverage.unchecked


@pytest.mark.parametrize("beside", [0, 0.5])
def test_other_sizes_keep_a_matrix_of_two_values_definite(beside):
    def log_determinant(a):
        return 2 * torch.linalg.cholesky(a).diagonal().log().sum()

    report = verified(log_determinant, torch.logdet, (2 * torch.eye(8) + beside,), sizes=True)
    assert report.verdict == "rounding" and not report.coverage.unchecked


def test_other_sizes_keep_a_symmetric_mask_a_mask():
    args = torch.randn(8, 8, generator=torch.manual_seed(0)), torch.ones(8, 8).tril(2).triu(-2)
    assert verified(lambda x, mask: x.where(mask > 0, 0), torch.mul, args, sizes=True).verdict in ("exact", "rounding")


@pytest.mark.slow
@pytest.mark.parametrize("width", [3072, 4096])
def test_a_wrong_divisor_is_no_other_formula(width):
    x = torch.randn(16, width, generator=torch.manual_seed(0))
    assert verified(lambda x: x.var(1, correction=0), lambda x: x.var(1), (x,)).verdict in ("bug", "unchecked")


@pytest.mark.parametrize(("sign", "untried"), [(1, "negative values"), (-1, "positive values")])
def test_a_sign_that_was_not_tried_is_not_claimed(sign, untried):
    def largest(x, start=-torch.inf):
        return (sign * x).amax(-1).clamp(min=start)

    args = (sign * torch.rand(16, 32, generator=torch.manual_seed(0)),)
    text = str(verified(lambda x: largest(x, 0), largest, args))
    assert f"No {untried} were given or tried in args[0]" in text and text.count(untried) == 1
    for reach in (0.5, 1, 100):
        report = verified(lambda x: largest(x, 0), largest, args, ranges={0: (-reach, reach)})
        assert report.verdict == "bug" and "were given or tried" not in str(report)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, lambda x, axis: x.logsumexp(axis) - x[:, 0]])
def test_a_long_row_that_is_padded_with_zeros(function, rows):
    def kernel(x, padding):
        result = function(F.pad(x.float(), (0, 6), value=padding), -1)
        return (result[:, : x.shape[1]] if result.ndim == 2 else result).to(x.dtype)

    x = torch.randn(rows, 10_000, generator=torch.manual_seed(0)).bfloat16()
    verdicts = [
        ulprit.verify(partial(kernel, padding=each), lambda x: function(x, -1), (x,), quiet=True).verdict
        for each in (-torch.inf, 0)
    ]
    assert verdicts[0] in ("exact", "rounding") and verdicts[1] == "bug"


@pytest.mark.parametrize("mask", [-1e4, -torch.inf])
def test_a_mask_hides_no_padding_with_zeros(mask):
    x = torch.randn(4, 10_000, generator=torch.manual_seed(0)).bfloat16()
    x[:, -100:] = mask
    report = verified(lambda x: F.pad(x, (0, 6)).log_softmax(-1)[:, :-6], lambda x: x.log_softmax(-1), (x,))
    assert report.verdict in ("bug", "unchecked") and "levels" in str(report)


@pytest.mark.parametrize("padding", [0, 2])
def test_keys_that_are_padded_with_zeros(padding):
    def attention(q, k, v, padding=0):
        k, v = (F.pad(each, (0, 0, 0, padding)) for each in (k, v))
        return ((q.float() @ k.float().T / 8).softmax(-1) @ v.float()).to(q.dtype)

    k, v = torch.randn(2, 1022, 64, generator=torch.manual_seed(0)).bfloat16()
    report = verified(partial(attention, padding=padding), attention, (v[:4].clone(), k, v))
    assert report.verdict == ("bug" if padding else "rounding")


def test_a_mask_in_another_argument_hides_none_either():
    def masked(x, mask, padding=0):
        return F.pad(x.masked_fill(mask, -1e9), (0, padding)).log_softmax(-1)[:, : x.shape[1]]

    x = torch.randn(4, 10_000, generator=torch.manual_seed(0)).bfloat16()
    assert "levels" in str(verified(partial(masked, padding=6), masked, (x, torch.arange(10_000) > 9900)))


@pytest.mark.slow
def test_a_large_loss_is_no_mask():
    def loss(x, labels, padding=0):
        return F.cross_entropy(F.pad(x.float(), (0, padding)), labels, reduction="sum").to(x.dtype)

    x = torch.randn(256, 2042, generator=torch.manual_seed(0)).bfloat16()
    assert verified(partial(loss, padding=6), loss, (x, torch.arange(256))).verdict == "bug"


def test_a_row_of_zeros_finds_a_lost_epsilon_only_where_the_reference_has_one():
    def bare(x):
        return x / x.norm(dim=-1, keepdim=True)

    x = torch.randn(8, 8, generator=torch.manual_seed(0))
    assert verified(bare, F.normalize, (x,)).findings[0].triggers == ["a row of zeros"]
    for function in (bare, F.normalize, torch.linalg.inv, torch.linalg.slogdet):
        report = verified(function, function, (x,))
        assert report.verdict != "bug" and "a row of zeros" not in str(report)


def test_a_nan_in_another_true_result_hides_no_lost_epsilon():
    def normalised(x, epsilon=1e-8):
        norm = x.norm(dim=-1, keepdim=True)
        return x / (norm + epsilon), x.amax(-1, True) / norm

    x = torch.randn(8, 64, generator=torch.manual_seed(0))
    assert "a row of zeros" in str(verified(partial(normalised, epsilon=0), normalised, (x,)))
