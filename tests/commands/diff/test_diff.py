import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import ulprit
from ulprit import simulator
from ulprit.commands.diff import command
from ulprit.commands.probe.measure import measure
from ulprit.errors import UsageError
from ulprit.report.gate import Gate
from ulprit.report.publish import publish
from ulprit.session.trace.fingerprints import Fingerprinter
from ulprit.session.trace.writer import Writer
from ulprit.simulator import faults, variations

SAMPLES = Path(__file__).parents[2] / "samples"
X, W = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 64, 64), np.float32))


def trace(folder, program, kernels=None, with_probes=False):
    with simulator.replaced(kernels or {}):
        writer = Writer.current = Writer(folder, Path.cwd())
        try:
            with ulprit.check(quiet=True, diagnose=0, out=folder):
                program()
        finally:
            writer.finish((lambda device: measure(device, in_threads=False)[0]) if with_probes else None)
    return folder


@pytest.fixture
def diff(tmp_path):
    return lambda first, second: command.diff(trace(tmp_path / "A", first), trace(tmp_path / "B", second))


def causes(report):
    return [(each["op"].split(".")[1], each["cause"]) for each in report.facts["divergences"]]


def on_the_device():
    x, w = (torch.from_numpy(each.numpy()).to("sim") for each in (X, W))
    rows = torch.from_numpy(np.arange(64) % 3).to("sim")
    (x @ w).tanh().argmax(1), torch.addcmul(x, x, w), x.exp().sum(), x.index_add(0, rows, w), x.roll(1)


def in_any_order(op, x, dim, index, source):
    order = torch.randperm(len(index)) if not torch.are_deterministic_algorithms_enabled() else slice(None)
    return op(x, dim, index[order], source[order])


@pytest.mark.slow
def test_each_simulated_difference_is_a_source_with_a_measured_cause(tmp_path):
    kernels = {
        "mm": variations.cut_operands(11),
        "addcmul": lambda op, c, a, b: a * b + c,
        "exp": variations.off_by_ulps(1),
        "index_add": in_any_order,
        "roll": faults.flipped_bit(3),
    }
    fused = {"addcmul": lambda op, c, a, b: (a.double() * b + c).to(c.dtype)}
    sound, other = (trace(tmp_path / side, on_the_device, each, True) for side, each in (("A", fused), ("B", kernels)))
    report = command.diff(sound, other)
    assert causes(report) == [
        ("mm", "reduced-precision"),
        ("addcmul", "fma"),
        ("exp", "math-library"),
        ("index_add", "nondeterminism"),
        ("roll", "bug"),
    ]
    found = report.facts["divergences"]
    assert [each["verdict"] for each in found] == ["imprecise", "rounding", "rounding", "rounding", "bug"]
    assert found[0]["side"] == found[-1]["side"] == "B" and not any(each["likely"] for each in found)
    assert Gate().exit_code(report) == 1 and "Later there is a BUG in B" in str(report)
    publish(report, tmp_path / "diff")
    assert "The difference through the run" in (tmp_path / "diff/report.html").read_text()


def test_advice_for_atomics_and_for_a_precision_switch_works(tmp_path):
    def product(op, a, b):
        is_cut = torch.backends.mkldnn.matmul.fp32_precision == "tf32"
        return variations.cut_operands(11 if is_cut else 24)(lambda x, y: op(x.double(), y.double()).float(), a, b)

    if not hasattr(torch.backends.mkldnn, "matmul"):
        pytest.skip("this release has no such switch")
    kernels = {"mm": product, "index_add": in_any_order}
    first = trace(tmp_path / "A", on_the_device, kernels)
    usual = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        found = command.diff(first, trace(tmp_path / "B", on_the_device, kernels)).facts["divergences"]
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = usual
    assert "mkldnn.matmul.fp32_precision" in found[0]["settings"][0] and f"{usual!r} in both" in found[0]["advice"]
    assert "use_deterministic_algorithms" in found[1]["advice"]
    torch.use_deterministic_algorithms(True)
    try:
        assert command.diff(*(trace(tmp_path / side, on_the_device, kernels) for side in "CD")).first_divergence is None
    finally:
        torch.use_deterministic_algorithms(False)


def test_inserted_ops_copies_and_unwritten_memory_are_no_divergence(diff):
    def program(device, is_logging):
        x = X.to(device)
        for _ in range(3):
            x = torch.empty_like(x).copy_(x + 1)
            if is_logging:
                (x + 2).sum()

    assert diff(lambda: program("cpu", False), lambda: program("sim", True)).first_divergence is None


def test_unseeded_weights_matter_only_if_they_are_used(diff):
    def program(loads):
        table = torch.nn.Embedding(64, 64, padding_idx=0)
        if loads:
            table.load_state_dict({"weight": W})
        table(torch.arange(5))

    assert diff(lambda: program(True), lambda: program(True)).first_divergence is None
    assert causes(diff(lambda: program(False), lambda: program(False))) == [("normal_", "random-numbers")]


def test_fused_and_decomposed_attention_rejoin(diff):
    def program(backend, shift):
        with sdpa_kernel(backend):
            functional.scaled_dot_product_attention(*[X.view(1, 2, 64, 32)] * 3).relu().sum()
        W + shift

    report = diff(lambda: program(SDPBackend.FLASH_ATTENTION, 1), lambda: program(SDPBackend.MATH, 2))
    assert causes(report) == [("_scaled_dot_product_flash_attention_for_cpu", "summation-order"), ("add", "inputs")]


def test_data_dtype_and_control_flow_are_told_apart(diff):
    def program(x=X, turns=2, is_negated=False, casts=False):
        with torch.autocast("cpu", torch.bfloat16) if casts else nullcontext():
            x = x @ W
        x = -x if is_negated else x
        for _ in range(turns):
            x = x.sin()

    other = X.flip(0)
    assert causes(diff(program, lambda: program(other))) == [("mm", "inputs")]
    assert causes(diff(program, lambda: program(is_negated=True))) == [("neg", "control-flow")]
    assert causes(diff(program, lambda: program(turns=3))) == [("sin", "control-flow")]
    assert diff(program, lambda: program(casts=True)).first_divergence["cause"] == "reduced-precision"


def test_the_first_changed_decision_is_marked(diff):
    def program(kernel):
        with simulator.replaced(kernel):
            torch.zeros(5).to("sim").add(0.3).exp().argmax()

    report = diff(lambda: program({}), lambda: program({"exp": lambda op, x: op(x) + 2**-23 * (torch.arange(5) == 3)}))
    assert "argmax" in report.facts["first_decision"]["summary"] and "picks 0 in A and 3 in B" in str(report)


def test_a_row_that_depends_on_its_batch():
    def by_shape(op, a, b):
        return variations.blocked_product(8 if len(a) == 1 else 32)(op, a, b)

    x, w = X[:6].to("sim"), W.to("sim")
    with simulator.replaced({"mm": by_shape}):
        found = ulprit.batch_dependence(lambda x: (x.relu() @ w).tanh(), (x,), row=4, quiet=True).first_divergence
        padded = torch.zeros_like(x).index_copy(0, torch.tensor([4]).to("sim"), x[4:5])
        assert "pad every batch" in found["advice"] and torch.equal((padded @ w)[4], (x @ w)[4])
    assert (found["op"], found["cause"]) == ("aten.mm.default", "summation-order")
    assert (
        ulprit.batch_dependence(lambda x: x["a"].abs() + w[0], ({"a": x},), row=5, quiet=True).first_divergence is None
    )
    assert causes(ulprit.batch_dependence(lambda x: x - x.mean(0), (x,), quiet=True)) == [("mean", "inputs")]
    with pytest.raises(UsageError, match="has 6 rows"):
        ulprit.batch_dependence(torch.relu, (x,), row=6)


@pytest.mark.parametrize(
    ("leak", "op"),
    [
        (lambda h: h.softmax(0), "softmax"),
        (lambda h: h - h.mean(), "mean"),
        (lambda h: h / len(h), "div"),
        (lambda h: h - h[-1], "sub"),
        (lambda h: (h @ h.T).sigmoid() @ h, "mm"),
        (lambda h: h.view(-1, len(h)).T * 2, "mul"),
        (lambda h: h[None].softmax(1), "softmax"),
        (lambda h: (h[None].softmax(1), h + 1), "softmax"),
        (lambda h: (h.bfloat16().float().exp(), h.softmax(0)), "softmax"),
        (lambda h: h.softmax(1), ""),
        (lambda h: (h[None].tanh() * 2)[0] + 1, ""),
    ],
)
def test_a_leak_between_rows_is_not_hidden_by_earlier_rounding(leak, op):
    def by_shape(op, a, b):
        return variations.blocked_product(8 if len(a) == 1 else 32)(op, a, b)

    x, w = X[:6].to("sim"), (W / 8).to("sim")
    with simulator.replaced({"mm": by_shape}):
        report = ulprit.batch_dependence(lambda x: leak(x @ w), (x,), quiet=True)
    headline = str(report).partition("\n")[0]
    assert report.first_divergence["op"] == "aten.mm.default"
    assert ("not a bug" in headline) == (report.verdict == "rounding") == (not op), headline
    assert not op or (op in (doubt := report.facts["doubts"][0]) and "batch" in doubt)


@pytest.mark.parametrize(
    "mixed", [lambda x: torch.cat([x, -x]).view(len(x), -1), lambda x: (y := x.exp().numpy()) / y.sum()]
)
@pytest.mark.parametrize(
    "packed",
    [list, lambda y: y.tolist(), lambda y: y.squeeze(), lambda y: y.T, make_dataclass("Result", ["y"])],
)
def test_the_rows_that_are_returned_are_compared_too(mixed, packed):
    sound = ulprit.batch_dependence(lambda x: packed(x.abs()), (X[:6],), row=2, quiet=True)
    assert "has the same bits" in str(sound) and not sound.facts["doubts"]
    report = ulprit.batch_dependence(lambda x: packed(mixed(x)), (X[:6],), quiet=True)
    assert report.verdict == "unchecked" and "The returned row differs" in report.facts["doubts"][-1]
    assert not any(each in str(report) for each in ("not a bug", "has the same bits"))


def test_a_result_without_the_row_is_not_said_to_agree():
    report = ulprit.batch_dependence(lambda x: str(x.abs().numpy().sum()), (X[:6],), quiet=True)
    assert report.verdict == "unchecked" and "not found in what the function returns" in str(report)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_layer_that_turns_the_batch_is_not_blamed(kind):
    layer = kind(8, 8, batch_first=True)
    report = ulprit.batch_dependence(lambda x: layer(x)[0], (X[:6, :24].reshape(6, 3, 8),), quiet=True)
    assert all(each["verdict"] == "rounding" for each in report.facts["divergences"])
    assert "eturned row" in str(report).partition("\n")[0]


def test_a_sum_over_the_batch_that_the_row_does_not_feel_is_not_blamed():
    report = ulprit.batch_dependence(lambda x: x.abs() if x.abs().sum() > 0 else x, (X[:6],), quiet=True)
    assert report.first_divergence is None and "has the same values" in str(report) and not report.facts["doubts"]


@pytest.mark.parametrize("rest", [lambda y: y.flatten()[:7].repeat(len(y) + 1), lambda y: SimpleNamespace(y=y)])
def test_a_part_of_the_result_that_was_not_compared_is_not_said_to_agree(rest):
    report = ulprit.batch_dependence(lambda x: (x.abs(), rest(x - x.mean(0))), (X[:6],), quiet=True)
    assert report.verdict == "unchecked" and "a part of the result could not be compared" in str(report)


@pytest.mark.parametrize("base", [1.0, 2**60])
def test_python_numbers_are_compared_in_all_their_digits(base):
    step = 1 if isinstance(base, int) else 1e-12
    report = ulprit.batch_dependence(lambda x: [base + step * len(x)] * len(x.abs()), (X[:6],), quiet=True)
    assert report.verdict == "unchecked" and "returned row differs" in str(report)


@pytest.mark.parametrize(
    "leaking",
    [
        lambda x: (x - 1e-3 * x.mean(0)).argmax(1),
        lambda x: (x - 1e-3 * x.mean(0)).argmax(1).float(),
        lambda x: (x.bfloat16() / (scale := x.abs().max().bfloat16() / 127)).round() * scale,
    ],
)
def test_labels_and_16_bits_do_not_excuse_an_op_that_combines_rows(leaking):
    report = ulprit.batch_dependence(leaking, (X[:6],), quiet=True)
    assert report.verdict == "unchecked" and "may combine rows" in str(report).partition("\n")[0]


@pytest.mark.parametrize(
    "rest",
    [
        lambda kept: [np.flatnonzero(each).tolist() for each in kept],
        lambda kept: [{"kept": np.flatnonzero(each)} for each in kept],
        lambda kept: [dict.fromkeys(np.flatnonzero(each).tolist(), 1) for each in kept],
        lambda kept: [str(each.sum()) for each in kept],
        lambda kept: kept.sum(1).astype(str),
        lambda kept: list(kept.sum(1).astype(str)),
    ],
)
def test_a_row_with_other_lengths_keys_or_words_does_not_agree(rest):
    def report(axis):
        def detect(x):
            scores = x.abs().numpy()
            return scores, rest(scores > scores.max(axis, keepdims=True) / 2)

        return ulprit.batch_dependence(detect, (X[:6] * torch.arange(1, 7)[:, None],), quiet=True)

    assert report(1).verdict == "exact"
    assert report(None).verdict == "unchecked" and "same bits" not in str(report(None))


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize(
    "packed",
    [
        lambda y: {"labels": y.argmax(1).tolist(), "scores": y.amax(1).tolist()},
        lambda y: (y.argmax(1).tolist(), y.amax(1).tolist()),
        lambda y: [{"label": label, "scores": own} for label, own in zip(y.argmax(1).tolist(), y.numpy(), strict=True)],
        lambda y: [[each for each in own if each > 0] for own in y.tolist()],
        lambda y: (y, len(y), None),
    ],
)
def test_the_row_is_taken_from_each_list_that_has_grown(packed, rows):
    def scaled(x):
        return torch.from_numpy(x.tanh().numpy() / len(x))

    sound = ulprit.batch_dependence(lambda x: packed(x.relu()), (X[:rows],), row=1, quiet=True)
    assert "has the same bits" in str(sound) and not sound.facts["doubts"]
    assert ulprit.batch_dependence(lambda x: packed(scaled(x)), (X[:rows],), row=1, quiet=True).verdict == "unchecked"


def test_a_constant_does_not_stand_for_the_row():
    report = ulprit.batch_dependence(lambda x: (SimpleNamespace(y=x - x.mean(0)), 0), (X[:6],), quiet=True)
    assert report.first_divergence["combines_rows"] and "same values" not in str(report)


def test_fingerprints_see_positions_and_not_layouts():
    of, x = Fingerprinter(None).of, np.random.default_rng(0).random((600, 120), np.float32)
    assert of(x) == of(np.asfortranarray(x)) == of(np.repeat(x, 2, 1)[:, ::2]) != of(x[::-1])


def test_jax_is_traced(diff):
    jnp = pytest.importorskip("jax.numpy")
    x = X.numpy()
    assert diff(lambda: jnp.exp(x) + 1, lambda: jnp.exp(x) + 1).first_divergence is None
    assert causes(diff(lambda: jnp.exp(x) + 1, lambda: jnp.exp(x.T) + 1)) == [("exp", "inputs")]


def test_a_trace_of_format_1_opens_wherever_it_is_cut(tmp_path):
    sample = SAMPLES / "trace-format-1"
    assert command.diff(sample, sample).first_divergence is None
    for name in ("trace.bin", "trace.jsonl"):
        cut = shutil.copytree(sample, tmp_path / name) / name
        cut.write_bytes(cut.read_bytes()[: 1000 if name == "trace.bin" else cut.read_bytes().rindex(b"signature")])
        report = command.diff(sample, cut.parent)
        assert "as far as both traces go" in str(report) and Gate().exit_code(report) == 2


@pytest.mark.parametrize(
    ("lines", "message"), [('{"format":2}\n', "newer ulprit"), ("[1]\n", "damaged"), (None, "no trace and no probe")]
)
def test_what_cannot_be_compared_gets_its_cause(tmp_path, lines, message):
    for name in ("trace.bin", "trace.jsonl") if lines else ():
        (tmp_path / name).write_text(lines)
    with pytest.raises(UsageError, match=message):
        command.diff(tmp_path, SAMPLES / "trace-format-1")


def answer(report):
    return str(report).partition("\n")[0]


def test_a_leaking_mask_behind_a_rounding_difference_is_pointed_out(diff):
    def program(is_fused):
        x, at = X.view(1, 2, 64, 32), torch.arange(64)
        for layer in range(2):
            q = x @ W[:32, :32] / 8
            if is_fused:
                mixed = functional.scaled_dot_product_attention(q, q, x, attn_mask=at[None] <= at[:, None] + layer)
            else:
                mixed = (q @ q.mT / 32**0.5).masked_fill(at[None] > at[:, None], -1e30).softmax(-1) @ x
            x = x + mixed

    report = diff(lambda: program(False), lambda: program(True))
    assert "jumps from" in answer(report) and "the 2nd time" in answer(report) and "not a bug" not in str(report)
    assert [each["verdict"] for each in report.facts["divergences"]] == [None, None]


def test_rounding_is_claimed_only_if_nothing_else_differs(diff):
    def program(kernels, approximate="none"):
        with simulator.replaced(kernels):
            functional.gelu(X.to("sim") @ W.to("sim") / 8, approximate=approximate)

    blocked = {"mm": variations.blocked_product(8)}
    assert "That is rounding, not a bug." in answer(diff(lambda: program({}), lambda: program(blocked)))
    report = diff(lambda: program({}), lambda: program(blocked, "tanh"))
    assert "not a bug" not in str(report) and "at aten.gelu.default" in answer(report)


@pytest.mark.parametrize("mistake", [lambda y, z: y.T @ z, lambda y, z: z @ y], ids=["transposed", "swapped"])
def test_another_view_or_operand_behind_a_rounding_difference_is_not_rounding(diff, mistake):
    def program(kernels, product):
        with simulator.replaced(kernels):
            y = X.to("sim") @ W.to("sim")
        product(y, y.tanh())

    report = diff(lambda: program({}, torch.mm), lambda: program({"mm": variations.blocked_product(8)}, mistake))
    assert "not a bug" not in str(report) and "jumps from" in answer(report)


def test_another_slice_at_the_end_is_told(diff):
    text = answer(diff(lambda: X.exp()[:, -1], lambda: X.exp()[:, -2]))
    assert "take other parts" in text and "the runs agree" not in text


def test_another_order_of_axes_at_the_end_is_told(diff):
    text = answer(diff(lambda: X.exp().flatten(), lambda: X.exp().T.flatten()))
    assert "in another order" in text and "the runs agree" not in text


def test_a_read_of_the_original_does_not_vouch_for_its_transpose(diff):
    def program(transposes):
        y = X.exp()
        return y.T if transposes else y, y.sum()

    assert "the runs agree" not in answer(diff(lambda: program(False), lambda: program(True)))


def written_into(y, change):
    y[5] = torch.from_numpy(np.full(y.shape[1], change, np.float32))
    return y.exp()


def joined_with(y, change):
    return torch.cat([*[y] * 6, torch.from_numpy(np.full(y.shape, change, np.float32))])


def masked_or_not(y, change):
    return [y * 1, y.masked_fill(y > y.max() - 1e-3, 0)][change].tanh()


@pytest.mark.parametrize("then", [written_into, joined_with, masked_or_not])
def test_other_data_or_wiring_behind_a_rounding_difference_is_not_rounding(diff, then):
    def program(kernels, change):
        with simulator.replaced(kernels):
            y = (X.to("sim") @ W.to("sim")).cpu()
        then(y, change)

    blocked = {"mm": variations.blocked_product(8)}
    assert "not a bug" in answer(diff(lambda: program({}, 0), lambda: program(blocked, 0)))
    assert "not a bug" not in answer(diff(lambda: program({}, 0), lambda: program(blocked, 1)))


def test_a_transpose_that_a_call_reads_raises_no_doubt(diff):
    other = X.T.contiguous()
    assert "the runs agree in every bit" in answer(diff(X.exp, lambda: other.T.contiguous().exp()))


@pytest.mark.parametrize(
    ("one", "other"),
    [(functional.silu, functional.gelu), (lambda x: x * (x < x[0, 1]), lambda x: x * (x <= x[0, 1]))],
)
def test_another_function_is_no_other_maths_library(diff, one, other):
    report = diff(lambda: one(X * 5).max(), lambda: other(X * 5).max())
    assert report.first_divergence["cause"] == "control-flow"


def test_a_write_through_numpy_behind_a_rounding_difference_is_other_data(diff):
    def program(kernels, change):
        with simulator.replaced(kernels):
            y = (X.to("sim") @ W.to("sim")).cpu()
        y.numpy()[37, 11] += change
        y * 2

    report = diff(lambda: program({}, 0), lambda: program({"mm": variations.blocked_product(8)}, 5))
    assert causes(report)[1:] == [("mul", "inputs")] and "not a bug" not in str(report)


def test_two_jitted_functions_of_one_name_are_not_the_same(diff):
    jax = pytest.importorskip("jax")

    def program(approximate):
        jax.jit(lambda x: jax.nn.gelu(x, approximate))(X.numpy())

    assert "not a bug" not in str(report := diff(lambda: program(True), lambda: program(False)))
    assert report.first_divergence["measured"] == ["its code differs"]


def test_runs_with_no_call_in_common_cannot_be_compared(diff):
    with pytest.raises(UsageError, match="no calls match"):
        diff(X.exp, X.tanh)


def test_where_one_run_goes_non_finite(diff):
    def program(dtype):
        squares = (X * 300).to(dtype).pow(2)
        (squares / squares.sum(-1, keepdim=True)).sum()

    text = answer(diff(lambda: program(torch.float32), lambda: program(torch.float16)))
    assert "B has infinities or NaN where A has none. They begin at aten.pow" in text and "not a bug" not in text


def test_equal_values_in_two_dtypes_are_no_source(diff):
    def program(dtype, number):
        torch.zeros(4, dtype=dtype) + number

    assert diff(lambda: program(torch.float32, 1), lambda: program(torch.bfloat16, 1)).first_divergence is None
    assert causes(diff(lambda: program(torch.float32, 0.1), lambda: program(torch.bfloat16, 0.1))) == [
        ("add", "reduced-precision")
    ]


def test_the_order_of_other_threads_is_no_difference(diff):
    def program(order, scale=1.0):
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(lambda row: X[row].half(), order))
        W * scale

    assert diff(lambda: program([0, 1, 2]), lambda: program([2, 0, 1])).first_divergence is None
    assert causes(diff(lambda: program([0, 1]), lambda: program([1, 0], 2.0))) == [("mul", "inputs")]


def test_a_screened_call_is_not_called_rounding(diff, monkeypatch):
    monkeypatch.setattr("ulprit.frontends.torch.screening.planner.WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr("ulprit.frontends.torch.screening.planner.AUDIT_SHARE", 1e-9)

    def program(kernels):
        (x := X.to("sim")).exp()
        with simulator.replaced(kernels):
            x.exp()

    report = diff(lambda: program({}), lambda: program({"exp": faults.scaled(1.1)}))
    assert "not a bug" not in str(report) and "only screened" in answer(report)
    assert report.coverage.verdicts["screened"] == 2


def trained(forgets=False, **options):
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.GELU(), torch.nn.Linear(32, 4)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **options)
    for rows, labels in zip(torch.randn(4, 64, 16), torch.randint(4, (4, 64)), strict=True):
        loss = functional.cross_entropy(model(rows), labels)
        if not forgets:
            optimizer.zero_grad()
        loss.backward(), optimizer.step()


def test_a_lost_part_of_a_backward_pass_is_control_flow(diff):
    def program(cut):
        first, second = W[:, :32].clone().requires_grad_(), W[:32, :4].clone().requires_grad_()
        for _ in range(2):
            (cut((X[:8] @ first).tanh()) @ second).square().sum().backward()
            with torch.no_grad():
                for each in (first, second):
                    each -= 0 if each.grad is None else each.grad / 100

    report = diff(lambda: program(lambda x: x), lambda: program(torch.detach))
    assert causes(report)[0][1] == "control-flow" and "rows of a batch" not in str(report)


@pytest.mark.parametrize(("other", "is_rounding"), [({}, True), ({"momentum": 0.2}, False), ({"mean": 1.0}, False)])
def test_running_statistics_hand_a_difference_on(tmp_path, other, is_rounding):
    def program(momentum=0.1, mean=0.0):
        statistics = torch.from_numpy(np.full(64, mean, np.float32)), torch.ones(64)
        for is_training in (True, True, False):
            y = (X.to("sim") @ W.to("sim")).cpu()
            functional.batch_norm(y, *statistics, training=is_training, momentum=momentum)

    first = trace(tmp_path / "A", program)
    second = trace(tmp_path / "B", lambda: program(**other), {"mm": lambda op, a, b: op(a.flip(1), b.flip(0))})
    assert ("That is rounding" in str(command.diff(first, second))) == is_rounding


@pytest.mark.parametrize("is_training", [True, False])
def test_another_momentum_counts_where_it_changes_the_statistics(diff, is_training):
    def program(momentum):
        functional.batch_norm(X, torch.zeros(64), torch.ones(64), training=is_training, momentum=momentum)

    report = diff(lambda: program(0.1), lambda: program(0.01))
    assert causes(report) == [("native_batch_norm", "inputs")] * is_training


def test_another_layout_is_not_called_nondeterminism(tmp_path):
    def by_layout(op, a, b):
        return op(a, b) if a.is_contiguous() else op(a.flip(1), b.flip(0))

    x, w = X.to("sim"), W.to("sim")
    first, second = (
        trace(tmp_path / name, lambda own=own: own @ w, {"mm": by_layout})
        for name, own in (("A", x), ("B", x.T.contiguous().T))
    )
    report = command.diff(first, second)
    assert causes(report) == [("mm", "summation-order")] and "other strides" in str(report)


@pytest.mark.slow
@pytest.mark.slow
def test_equal_batches_are_not_said_to_mix_their_rows(diff):
    text = str(diff(trained, lambda: trained(forgets=True)))
    assert "the runs part at" in text and "rows of a batch" not in text


@pytest.mark.slow
@pytest.mark.parametrize("way", ["foreach", "fused"])
def test_an_optimiser_on_lists_is_not_compared_with_another_tensor_of_a_loop(diff, way):
    report = diff(trained, lambda: trained(**{way: True}))
    assert report.verdict == "unchecked" and all(each["size"] < 1e-5 for each in report.facts["divergences"])


def test_a_batch_norm_that_moves_a_row_only_a_little_is_not_called_rounding():
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm2d(16, track_running_stats=False, dtype=torch.bfloat16)
    report = ulprit.batch_dependence(norm, (torch.randn(8, 16, 64, 64).bfloat16(),), quiet=True)
    assert report.verdict == "unchecked" and "may combine rows" in str(report)


def test_a_training_batch_norm_keeps_its_statistics_and_is_blamed_itself():
    norm = torch.nn.BatchNorm2d(4)
    report = ulprit.batch_dependence(norm, (X.reshape(4, 4, 16, 16),), quiet=True)
    assert "batch_norm" in report.first_divergence["op"] and "combines the rows" in str(report)
    assert not norm.num_batches_tracked and not norm.running_mean.any()
