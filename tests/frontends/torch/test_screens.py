"""`auto` once its warm-up is over: faults that begin late, on the simulated device."""

import itertools
import weakref
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from checking import accusations
from scoreboard import depths, traffic
from scoreboard.catalogue import Mechanism
from scoreboard.simulated import FAULTS

import ulprit
from ulprit import simulator
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.screening import (
    backlog,
    copies,
    host,
    known_answers,
    planner,
    readings,
    screen,
    screener,
    suspicion,
)
from ulprit.frontends.torch.watcher import frontend
from ulprit.session import cadence
from ulprit.simulator import faults, variations


@pytest.fixture(autouse=True)
def past_the_opening(monkeypatch):
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr(planner, "AUDIT_SHARE", 1e-9)


def late(kernels, program, sound_calls=3, **options):
    """The kernels are replaced for the last call only."""
    with ulprit.check(quiet=True, diagnose=0, **options) as report:
        for _ in range(sound_calls):
            program()
        with simulator.replaced(kernels):
            result = program()
    return report, result


def factors(dtype=torch.float32, rows=200, inner=300, columns=130):
    return torch.randn(rows, inner).to("sim", dtype), torch.randn(inner, columns).to("sim", dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_sound_products_are_screened_and_the_report_says_what_could_be_missed(dtype):
    a, b = factors(dtype)
    report, _ = late({}, lambda: a @ b)
    assert report.verdict == "rounding"
    assert (report.coverage.full, report.coverage.screened, report.coverage.skipped) == (1, 3, 0)
    assert "A checksum could miss an error in one element of up to" in str(report)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_a_term_dropped_from_one_row(dtype):
    a, b = factors(dtype)
    report, _ = late({"mm": faults.product_losing_a_term(300)}, lambda: a @ b)
    assert [(each.op, each.verdict, each.count) for each in report.findings] == [("aten.mm.default", "bug", 1)]


@pytest.mark.slow
def test_one_flipped_bit_in_one_product_of_a_hundred():
    a, b = factors()
    report, _ = late({"mm": faults.flipped_bit(2, position=4321)}, lambda: a @ b, sound_calls=99)
    assert report.verdict == "bug" and report.findings[0].example.wrong == 1
    assert report.coverage.screened == 98


def test_a_flipped_bit_in_a_convolution():
    x, weight = torch.randn(2, 16, 32, 32).to("sim"), torch.randn(32, 16, 3, 3).to("sim")
    kernels = {"convolution": faults.flipped_bit(1, position=999)}
    report, _ = late(kernels, lambda: torch.conv2d(x, weight))
    assert report.verdict == "bug" and report.coverage.screened == 2


def test_an_intermittent_elementwise_fault_shows_in_the_repeat():
    x, flips = torch.randn(5000).to("sim"), iter([faults.flipped_bit(3, 77)])
    once = {"tanh": lambda op, *args: next(flips, lambda op, *args: op(*args))(op, *args)}
    report, _ = late(once, x.tanh)
    assert report.verdict == "bug" and report.findings[0].example.wrong == 1


def test_values_beyond_those_seen_go_to_the_host():
    batches = iter([torch.randn(500).to("sim") * scale for scale in (1, 1, 1, 20)])
    report, _ = late({"exp": lambda op, x: op(x.clamp(max=30))}, lambda: next(batches).exp())
    assert report.verdict == "bug"


def test_an_input_that_is_overwritten_late():
    mask, index = (torch.rand(2, 900) < 0.5).to("sim"), torch.rand(2, 900).argsort().to("sim")
    report, _ = late({"scatter.src": faults.scatter_into_shared_input()}, lambda: mask.scatter(1, index, mask))
    assert "mutated-input" in {each.kind for each in report.findings}


def test_tf32_is_named_once_and_hides_no_dropped_term():
    a, b = factors()
    tf32 = variations.cut_operands(11)
    with simulator.replaced({"mm": tf32}):
        sound, _ = late({}, lambda: a @ b)
        dropping = faults.product_losing_a_term(300)
        faulty, _ = late({"mm": lambda op, *args: dropping(lambda *own: tf32(op, *own), *args)}, lambda: a @ b)
    assert [(each.verdict, each.count) for each in sound.findings] == [("imprecise", 4)]
    assert sound.coverage.screened == 3 and faulty.verdict == "bug"


@pytest.mark.parametrize("is_hidden", [False, True])
def test_tf32_is_named_on_a_large_call_even_if_its_data_hide_it(is_hidden):
    a, b = (each.bfloat16().float() if is_hidden else each for each in factors(rows=700, inner=64, columns=700))
    report, _ = late({"mm": variations.cut_operands(11)}, lambda: a @ b, sound_calls=0)
    assert [each.verdict for each in report.findings] == ["imprecise"] and "TF32" in report.findings[0].summary


def test_tf32_that_begins_after_a_large_call_has_shown_none_is_no_bug():
    a, b = factors(rows=700, inner=64, columns=700)
    report, _ = late({"mm": variations.cut_operands(11)}, lambda: a @ b, sound_calls=1, depth="full")
    assert [(each.verdict, each.count) for each in report.findings] == [("imprecise", 1)]


def test_a_call_that_is_captured_between_two_screens_is_not_counted_as_screened(monkeypatch):
    monkeypatch.setattr(cadence, "FREE", 0)
    x = torch.randn(100).to("sim")
    with ulprit.check(quiet=True) as report:
        x.sin(), x.sin(), x.sin()
        with monkeypatch.context() as patch:
            patch.setattr(torch.sim, "is_current_stream_capturing", lambda: True, raising=False)
            x.sin()
    assert [each.kind for each in report.findings] == ["not-observable"]


def test_healing_is_at_once():
    a, b = factors()
    report, result = late({"mm": faults.wrong_tail()}, lambda: a @ b, heal=True)
    assert report.findings[0].healed == 1
    torch.testing.assert_close(result.cpu(), a.cpu() @ b.cpu(), atol=1e-3, rtol=0)


def test_an_accelerator_is_not_waited_for_after_each_call(monkeypatch):
    fetches, fetch = [], planner.fetch_with_controls
    monkeypatch.setattr(planner, "fetch_with_controls", lambda readings: fetches.append(1) or fetch(readings))
    monkeypatch.setattr(backlog, "LONGEST_SECONDS", 1e9)
    x = torch.randn(100).to("sim")
    report, _ = late({}, x.sin, sound_calls=100)
    assert report.coverage.screened == 100 and len(fetches) == 1


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_weight_that_changes_behind_the_dispatcher_is_no_bug(device):
    layer, x = torch.nn.Linear(300, 300).to(device), torch.randn(100, 300).to(device)
    with ulprit.check(quiet=True) as report, torch.no_grad():
        for _ in range(4):
            layer(x)
            with torch.utils._python_dispatch._disable_current_modes():
                layer.weight.mul_(1.5)
    assert not accusations(report)


@pytest.mark.parametrize("options", [{}, {"budget": 5}])
def test_training_keeps_its_bits_and_its_random_stream(options):
    def train():
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(64, 300)).square().mean().backward()
            optimizer.step()
        return [*model.state_dict().values(), torch.get_rng_state()]

    with ulprit.check(quiet=True, **options) as report:
        checked = train()
    assert all(map(torch.equal, checked, train()))
    assert not accusations(report) and report.coverage.checked
    assert options or report.coverage.screened > report.coverage.full


def test_no_memory_for_a_screen_leaves_the_call_unchecked():
    def full_device(op, *args, **kwargs):
        raise torch.OutOfMemoryError("simulated: out of memory")

    a, b = factors()
    report, result = late({"clone": full_device}, lambda: a @ b)
    assert [(each.kind, each.count) for each in report.findings] == [("check-failed", 1)]
    assert torch.equal(result.cpu(), (a @ b).cpu())


@pytest.mark.parametrize("largest", [screen.LARGEST_REPEAT, 0])
def test_a_result_that_only_training_needs_is_not_missed_in_a_repeat(monkeypatch, largest):
    monkeypatch.setattr(screen, "LARGEST_REPEAT", largest)
    model, x = torch.nn.LSTM(16, 32), torch.randn(8, 4, 16)
    report, _ = late({}, lambda: model(x)[0].sum().backward())
    assert report.verdict == "rounding" and report.coverage.screened and not report.coverage.unchecked


@pytest.fixture
def long_run(monkeypatch):
    monkeypatch.setattr(cadence, "FREE", 0)


def from_mid_run(kernels, program, calls=100, **options):
    with ulprit.check(quiet=True, diagnose=0, **options) as report:
        for _ in range(40):
            program()
        frontend().settle()
        with simulator.replaced(kernels):
            for _ in range(calls):
                program()
            frontend().settle()
    return report


@pytest.mark.parametrize("length", [500, 400_000], ids=["kept whole", "tiled"])
def test_a_fault_that_begins_late_and_always_strikes(long_run, monkeypatch, length):
    monkeypatch.setattr(backlog, "MOST_CALLS", 1)
    report = from_mid_run({"tanh": faults.wrong_tail()}, lambda: torch.randn(length).to("sim").tanh())
    assert {(each.op, each.verdict) for each in accusations(report)} == {("aten.tanh.default", "bug")}
    assert "Not checked" not in str(report)
    assert (suspicion.ON_A_REPLAY in report.findings[0].evidence) == (length == 500)


def test_a_late_write_outside_the_output(long_run):
    def fills_more(op, x, value):
        op(x.as_strided((x.numel() + 1,), (1,)), value)
        return x

    report = from_mid_run({"fill_": fills_more}, lambda: torch.randn(64).to("sim")[8:29].fill_(1.5))
    assert {each.kind for each in report.findings} == {"stray-write"}


def test_calls_between_screens_are_counted_and_told(long_run):
    x = torch.randn(100)
    report = from_mid_run({}, x.sin)
    between = sum(each.calls for each in report.screens if each.method == "between")
    assert (report.coverage.checked, report.coverage.unchecked) == (140, 0) and 100 < between < 139
    assert str(report).count(f" {between} between screens") == 2


def test_a_fault_in_the_repeat_alone_is_a_bug_and_says_where_it_showed():
    x, kernels = torch.randn(500).to("sim"), iter([None, faults.flipped_bit(3, 77)])
    second = {"tanh": lambda op, *args: (next(kernels, None) or (lambda op, *args: op(*args)))(op, *args)}
    report, result = late(second, x.tanh)
    assert report.verdict == "bug" and suspicion.ON_A_REPEAT in report.findings[0].evidence
    assert torch.equal(result.cpu(), x.cpu().tanh())


def test_lawfully_varying_calls_do_not_hide_a_later_fault():
    def shuffled(op, x, dim, index, rows):
        order = torch.randperm(len(index))
        return op(x, dim, index[order], rows[order])

    x, index, rows = (each.to("sim") for each in (torch.zeros(8, 16), torch.randint(8, (400,)), torch.randn(400, 16)))
    faulty = faults.now_and_then(faults.wrong_tail(factor=1.01), rate=0.5)
    with simulator.replaced({"index_add": shuffled}):
        kernels = {"index_add": lambda op, *args: faulty(partial(shuffled, op), *args)}
        assert from_mid_run({}, lambda: x.index_add(0, index, rows), 10).verdict == "rounding"
        assert from_mid_run(kernels, lambda: x.index_add(0, index, rows), 10).verdict == "bug"


def test_an_overflow_does_not_retire_a_checksum():
    a, b = factors(torch.float16)
    lefts = iter([a, a, a * torch.inf, a * torch.inf, a, a])
    report, _ = late({"mm": faults.product_losing_a_term(300)}, lambda: next(lefts) @ b, sound_calls=5)
    assert [(each.op, each.count) for each in report.findings if each.verdict == "bug"] == [("aten.mm.default", 1)]


def test_a_narrow_accumulator_is_named_and_then_screened():
    def in_two_parts(op, a, b):
        return sum(op(left, right) for left, right in zip(a.chunk(8, 1), b.chunk(8), strict=True))

    a, b = factors(torch.bfloat16, 64, 4096, 64)
    with simulator.replaced({"mm": in_two_parts}):
        report, _ = late({}, lambda: a @ b, sound_calls=5)
    assert report.verdict == "imprecise" and report.coverage.screened == 5


def test_results_that_attention_leaves_unwritten_are_not_compared():
    schema = describe_op(torch.ops.aten._scaled_dot_product_efficient_attention.default)
    assert schema.new_results(("output", "log_sumexp", "seed", "offset")) == ["output", "log_sumexp"]


@pytest.mark.parametrize(("threshold", "longest"), [(128, 128), (97, 140), (131, 133)])
def test_a_threshold_that_a_growing_sequence_crosses(long_run, threshold, longest):
    def kernel(op, x):
        return op(x) * (1.01 if len(x) >= threshold else 1)

    with simulator.replaced({"exp": kernel}), ulprit.check(quiet=True, diagnose=0) as report:
        for length in range(90, longest + 1):
            torch.randn(length, 3).to("sim").exp()
    assert report.verdict == "bug"


@pytest.fixture
def no_time_for_new_sizes(long_run, monkeypatch):
    monkeypatch.setattr(planner, "NEW_SIZES_RESERVE", 0)
    monkeypatch.setattr(planner.Account, "is_spent", lambda self: True)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_kept_call_is_not_judged_by_a_later_default_dtype(no_time_for_new_sizes, device):
    try:
        with ulprit.check(quiet=True, diagnose=0) as report:
            for length in range(65, 72):
                torch.arange(length).to(device) / length
            torch.set_default_dtype(torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not report.findings


def test_a_kept_call_is_not_judged_by_a_kernel_that_has_left_its_shortcut(no_time_for_new_sizes):
    with ulprit.check(quiet=True, diagnose=0) as report, simulator.replaced({"mm": variations.cut_operands(11)}):
        for rows in range(65, 72):
            torch.mm(*factors(rows=rows))
    assert {each.verdict for each in report.findings} == {"imprecise"}


def test_a_suspicion_that_is_read_under_other_settings_accuses_nothing():
    a, b = factors()
    with ExitStack() as later, ulprit.check(quiet=True, diagnose=0) as report:
        a @ b
        with simulator.replaced({"mm": variations.cut_operands(11)}):
            a @ b
        later.enter_context(torch.backends.cudnn.flags(benchmark=True))
    assert [each.summary for each in report.findings] == [suspicion.OTHER_SETTINGS]


def test_a_shortcut_that_ends_before_its_screen_is_read_is_no_bug():
    a, b = factors()
    report, _ = late({"mm": variations.cut_operands(11)}, lambda: a @ b)
    assert [(each.verdict, each.kind) for each in report.findings] == [("unchecked", "inconclusive")]


@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.parametrize("turn", range(5))
def test_one_faulty_copy_of_a_screens_accuses_no_op_and_changes_no_result(turn, heal):
    x, turns = torch.randn(100).to("sim"), itertools.count()
    kernels = {"clone": lambda op, *args, **kwargs: op(*args, **kwargs).add_(next(turns) == turn)}
    expected, before = x.sin().cpu(), x.cpu()
    report, results = late(kernels, lambda: [x.sin(), x.sin(), x.sin(), x.sin(), x.sin()], heal=heal)
    assert [each.summary for each in report.findings] == [copies.FAULTY_COPY]
    assert torch.equal(x.cpu(), before) and all(torch.equal(each.cpu(), expected) for each in results)


def test_new_values_whose_copies_were_dropped_send_the_next_call_to_the_host(monkeypatch):
    monkeypatch.setattr(backlog, "MOST_BYTES", 0)
    weight, batches = (
        torch.randn(8).to("sim").requires_grad_(),
        [torch.randn(500).to("sim") * n for n in (1, 1, 20, 20)],
    )
    with simulator.replaced({"exp": lambda op, x: op(x.clamp(max=30))}), ulprit.check(quiet=True, diagnose=0) as report:
        for each in batches:
            weight.sin().sum().backward()
            each.exp()
            frontend().settle()
    assert report.verdict == "bug"


def test_a_spell_of_lawful_variation_does_not_weaken_a_known_answer_for_good(long_run):
    def shifted(size):
        def kernel(op, x):
            result = op(x)
            result[77] += size()
            return result

        return {"tanh": kernel}

    x, turns = torch.rand(10_000).add(1).to("sim"), itertools.count()
    with ulprit.check(quiet=True, diagnose=0) as report:
        for kernels, calls in ({}, 3), (shifted(lambda: next(turns) % 2 * 2.0**-24), 200), ({}, 600):
            with simulator.replaced(kernels):
                for _ in range(calls):
                    x.tanh()
                    frontend().settle()
        assert not accusations(report)
        profile = next(iter(frontend().pipeline.planner.route(torch.ops.aten.tanh.default).classes.values()))
        assert profile.varies and not profile.answer.varies


def test_kept_calls_hold_a_bounded_number_of_bytes(no_time_for_new_sizes, monkeypatch):
    monkeypatch.setattr(screener, "KEPT_BYTES", 10_000)
    with ulprit.check(quiet=True):
        for length in (1025, 1026):
            (x := torch.ones(length)).amax(), x.amin(), x.sum()
        assert [event.op for _, event in frontend().pipeline.screener.new_sizes.values()] == [
            "aten.amin.default",
            "aten.sum.default",
        ]


@pytest.mark.parametrize("stuck", ["ne", "any", "amax"])
def test_a_comparison_that_sticks_at_equal_hides_no_fault(long_run, stuck):
    x = torch.randn(100).to("sim")
    kernels = {stuck: lambda op, *args: op(*args).zero_(), "tanh": lambda op, x: op(x) + 0.5}
    report = from_mid_run(kernels, lambda: (x.tanh(), frontend().settle()))
    assert {(each.op, each.verdict) for each in report.findings} == {
        ("aten.tanh.default", each) for each in ("bug", "unchecked")
    }


def test_the_warm_up_samples_no_call_that_it_could_judge_as_a_first(monkeypatch):
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 2**26)
    monkeypatch.setattr(host, "SAMPLE_WORK", 1)
    report, _ = late({}, torch.ones(2**20, dtype=torch.int8).neg)
    assert report.coverage.full == 4


def test_a_shortcut_that_begins_at_a_size_is_told_from_the_kept_call(no_time_for_new_sizes):
    kernels = {"tanh": lambda op, x: op(x).half().float() if len(x) >= 1030 else op(x)}
    with simulator.replaced(kernels), ulprit.check(quiet=True, diagnose=0) as report:
        for length in range(1025, 1035):
            torch.randn(length).to("sim").tanh()
    assert report.verdict == "imprecise" and suspicion.ON_A_KEPT_CALL in report.findings[0].evidence


def test_a_known_answer_of_dummy_indices_gives_way(long_run):
    weight = torch.nn.Parameter(torch.randn(50, 8).to("sim"), requires_grad=False)
    ids = itertools.chain([torch.zeros(30, dtype=torch.int64)], itertools.repeat(torch.arange(30)))
    kernels = {"index_select": lambda op, x, dim, index: op(x, dim, index // 2)}
    assert from_mid_run(kernels, lambda: weight.index_select(0, next(ids).to("sim"))).verdict == "bug"


def test_no_memory_for_the_controls_is_not_blamed_on_the_devices_comparisons():
    def full_device(op, *args, **kwargs):
        raise torch.OutOfMemoryError("simulated: out of memory")

    report, _ = late({"nan_to_num": full_device}, torch.randn(100).to("sim").sin, heal=True)
    assert [each.kind for each in report.findings] == ["check-failed"]


def test_an_answer_of_zeros_gives_way_although_its_mask_is_always_dull(long_run):
    mask = torch.ones(500, dtype=torch.bool).to("sim")
    batches = itertools.chain([torch.zeros(500)], itertools.repeat(torch.rand(500)))
    with ulprit.check(quiet=True, diagnose=0) as report:
        for kernels, calls in ({}, 1100), ({"mul.Tensor": lambda op, *args: op(*args) * 1.5}, 100):
            with simulator.replaced(kernels):
                for _ in range(calls):
                    next(batches).to("sim") * mask
                    frontend().settle()
    assert report.verdict == "bug"


def test_reading_a_screen_late_does_not_bring_its_flushing_back():
    x = torch.randn(100).to("sim")
    with ulprit.check(quiet=True):
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush")
        x.sin(), x.sin()
        torch.set_flush_denormal(False)
    is_kept = torch.tensor(1e-40).mul(2).item() > 0
    torch.set_flush_denormal(False)
    assert is_kept


def test_a_large_known_answer_that_differs_at_the_very_end_is_no_pass(long_run, monkeypatch):
    monkeypatch.setattr(backlog, "LONGEST_SECONDS", 1e9)
    x = torch.randn(300_000).to("sim")
    report = from_mid_run({"tanh": lambda op, x: op(x) + 0.5}, x.tanh)
    assert [each.summary for each in report.findings] == [suspicion.WRONG_REPLAY] and report.coverage.unchecked == 1
    assert report.verdict == "unchecked" and "no verdict: a replay of aten.tanh.default" in str(report)


@pytest.mark.parametrize(("period", "verdict"), [(24, "bug"), (1000, "unchecked")])
def test_a_wrong_large_known_answer_is_not_cleared_by_calls_that_the_fault_spares(
    long_run, monkeypatch, period, verdict
):
    monkeypatch.setattr(backlog, "MOST_CALLS", 1)
    monkeypatch.setattr(known_answers, "LARGEST_WHOLE", 0)
    signed, positive = torch.randn(5000).to("sim"), torch.rand(5000).to("sim")
    inputs = itertools.cycle([signed, *[positive] * (period - 1)])
    kernels = {"tanh": lambda op, x: op(x).clamp(min=0)}
    assert from_mid_run(kernels, lambda: next(inputs).tanh(), calls=200).verdict == verdict


def test_a_wrong_large_known_answer_is_recorded_before_the_check_ends(long_run, monkeypatch):
    """A forked worker, or a job that is killed, never comes to that end."""
    monkeypatch.setattr(screener.Screener, "conclude", lambda self: None)
    signed, positive = torch.randn(300_000).to("sim"), torch.rand(300_000).to("sim")
    inputs = itertools.chain([signed], itertools.repeat(positive))
    report = from_mid_run({"tanh": lambda op, x: op(x).clamp(min=0)}, lambda: next(inputs).tanh())
    assert report.verdict == "unchecked"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neither_masks_nor_16_bit_steps_hide_a_wrong_large_known_answer(long_run, dtype):
    wide, narrow = torch.randn(600, 1000).to(dtype), torch.rand(600, 1000).to(dtype)
    wide[:, 900:] = narrow[:, 900:] = -torch.inf
    inputs = itertools.chain([wide.to("sim")], itertools.repeat(narrow.to("sim")))
    kernels = {"_log_softmax": lambda op, x, *rest: op(torch.cat([x[:64].clamp(max=2), x[64:]]), *rest)}
    assert from_mid_run(kernels, lambda: next(inputs).log_softmax(1)).verdict == "unchecked"


@pytest.mark.filterwarnings("ignore:.*resized")
@pytest.mark.parametrize(
    "fill",
    [
        lambda values, count, out: torch.masked_select(values, values.argsort() < count, out=out),
        lambda values, count, out: torch.add(values[:count], 1, out=out),
        lambda values, count, out: torch.arange(count, out=out),
    ],
    ids=["masked_select", "add", "arange"],
)
def test_a_buffer_that_a_screened_call_resizes_is_neither_accused_nor_screened_again(fill):
    out = torch.empty(30_000)
    with ulprit.check(quiet=True) as report:
        for step, count in enumerate([30_000] * 4 + [30_100, 30_100, 29_900] * 3):
            fill(torch.arange(60_000.0) * 5**step, count, out)
    assert {(each.summary, each.count) for each in report.findings} <= {(screen.RESIZED, 1)}


@pytest.mark.parametrize("heal", [False, True])
def test_copies_that_would_lose_an_overlap_leave_the_call_to_the_host(heal):
    matrix, squares = torch.zeros(2048, 1024), []
    with ulprit.check(quiet=True, heal=heal) as report:
        for _ in range(4):
            matrix[:, 0] = 3
            matrix[:, 0] *= matrix[:, 0]
            integers = torch.full((4096,), 18, dtype=torch.int32)
            squares += [matrix[0, 0].item(), torch.mul(integers, 0.5, out=integers.view(torch.float32))[0].item()]
    assert not report.findings and squares == [9] * 8


def test_a_weight_that_the_call_writes_through_its_data_is_not_borrowed():
    weight = torch.nn.Parameter(torch.randn(512, 512))
    with ulprit.check(quiet=True) as report:
        for _ in range(4):
            weight.data.add_(weight, alpha=-0.01)
    assert not report.findings and report.coverage.screened


@pytest.mark.parametrize(
    "program",
    [
        lambda array: torch.from_numpy(array).mul_(torch.from_numpy(array)),
        lambda array: torch._foreach_add_([torch.from_numpy(array[:, at]) for at in range(3)], 1),
        lambda array: torch._foreach_add_([(tied := torch.from_numpy(array)).data, tied.data], 1),
        lambda array: torch.compile(lambda x, y: x.copy_(y.tanh()), backend="eager")(
            *map(torch.from_numpy, [array] * 2)
        ),
        lambda array: torch._foreach_div_(totals := list(torch.tensor(array[0, :3] + 2)), totals[0]),
        lambda array: torch._amp_foreach_non_finite_check_and_unscale_(
            [torch.from_numpy(array)] * 2, torch.zeros(1), torch.tensor([0.5])
        ),
        lambda array: torch.compile(lambda x, y: (x.add_(1), y * 2), backend="eager")(
            matrix := torch.from_numpy(array), matrix.view(torch.int32)
        ),
        lambda array: (matrix := torch.from_numpy(array) + 2)[:, 0].div_(matrix[0, 0]),
        lambda array: (matrix := torch.from_numpy(array) / 1000 + 1)[:, 0].div_(matrix[0, 0]),
        lambda array: (matrix := torch.from_numpy(array))[:, :32].copy_(matrix.view(torch.int16)[:, :32]),
        lambda array: torch.mv(torch.from_numpy(array), vector := torch.rand(64), out=vector),
    ],
    ids=[
        "two storages",
        "columns",
        "tied weights",
        "compiled",
        "divisor",
        "unscale",
        "compiled dtypes",
        "pivot",
        "near 1",
        "narrower",
        "factor",
    ],
)
def test_arguments_that_lawfully_overwrite_each_other_are_not_accused(program):
    with ulprit.check(quiet=True) as report:
        for _ in range(4):
            program(torch.rand(64, 64).numpy())
    assert {each.kind for each in report.findings} == {"inconclusive"}


def test_a_fault_between_columns_that_share_no_element_is_still_a_bug():
    matrix = torch.rand(64, 64).to("sim")
    assert late({"mul_": faults.scaled(1.1)}, lambda: matrix[:, 0].mul_(matrix[:, 1]), 0)[0].verdict == "bug"


def test_sums_of_values_show_a_change_beside_masked_elements():
    logits = torch.randn(20, readings.DIGEST)
    logits[0] = -torch.inf
    before = readings.digest(logits, of_values=True)
    logits[5, 7] += 10
    assert readings.gap(readings.digest(logits, of_values=True), before) > 0.1


def test_a_known_answer_whose_tiled_inputs_never_fitted_raises_no_doubt(long_run, monkeypatch):
    """Its saved sums are no longer those of its probabilities."""
    monkeypatch.setattr(known_answers, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(known_answers, "TILE", 101)
    logs, targets = torch.randn(30, 4, 10).log_softmax(2), torch.randint(1, 10, (4, 5))
    saved = torch.ops.aten._ctc_loss(logs, targets, [30] * 4, [5] * 4)
    first, last = ([each.to("sim") for each in part] for part in ([torch.ones(4), logs, targets], saved))
    kernels = {"_ctc_loss_backward": lambda op, *args: (result := op(*args)).nextafter(2 * result)}
    program = partial(torch.ops.aten._ctc_loss_backward, *first, [30] * 4, [5] * 4, *last, 0)
    report = from_mid_run(kernels, program)
    assert report.verdict == "rounding" and [each.summary for each in report.findings] == [suspicion.NO_LATER_CALL]


def test_a_large_known_answer_that_differs_lawfully_at_the_very_end_withholds_no_pass(long_run, monkeypatch):
    monkeypatch.setattr(backlog, "LONGEST_SECONDS", 1e9)
    x = torch.randn(300_000).to("sim")
    report = from_mid_run({"tanh": lambda op, x: op(x.double()).float()}, x.tanh)
    assert [each.summary for each in report.findings] == [suspicion.NO_LATER_CALL] and report.verdict == "rounding"


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_first_batch_of_zeros_or_nan_does_not_stay_the_known_answer(long_run, value):
    batches = itertools.chain([torch.full((500,), value)], itertools.repeat(torch.rand(500)))
    assert from_mid_run({"tanh": lambda op, x: op(x) * 1.25}, lambda: next(batches).to("sim").tanh()).verdict == "bug"


def test_no_known_answer_is_kept_of_a_call_that_is_too_large_to_have_twice(monkeypatch):
    monkeypatch.setattr(host, "LARGEST_ANSWER", 4000)
    with ulprit.check(quiet=True):
        torch.ones(1000), torch.ones(1001 * 2)
        profiles = frontend().pipeline.planner.route(torch.ops.aten.ones.default).classes.values()
        assert [each.answer is not None for each in profiles] == [True, False]


def test_an_overflow_in_the_first_call_does_not_admit_every_value():
    first = torch.tensor([torch.inf, -torch.inf] * 250)
    batches = iter([each.to("sim") for each in (first, *(torch.randn(500) * scale for scale in (1, 1, 20)))])
    kernels = {"exp": lambda op, x: op(x.clamp(max=30))}
    assert late(kernels, lambda: next(batches).exp())[0].verdict == "bug"


def test_a_draw_from_its_own_generator_leaves_the_others_alone(long_run, monkeypatch):
    """Another thread may be using them."""
    first, second, written = torch.Generator(), torch.Generator(), []
    monkeypatch.setattr(torch, "set_rng_state", written.append)
    generators = itertools.chain([first], itertools.repeat(second))
    report = from_mid_run({}, lambda: torch.randn(100, generator=next(generators)))
    assert report.coverage.screened and not report.findings and not written


def test_ever_new_sizes_are_mostly_screened_and_not_all_remembered(long_run, monkeypatch):
    monkeypatch.setattr(planner, "REMEMBERED_SIGNATURES", 100)
    x = torch.rand(2000)
    with ulprit.check(quiet=True) as report:
        for length in range(1000, 2000):
            x[:length].exp()
        assert len(frontend().pipeline.planner.routes[torch.ops.aten.exp.default].profiles) <= 100
    assert report.coverage.full < 20 and report.coverage.checked == 1000


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_a_long_training_run_keeps_its_bits(long_run, options):
    def train():
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(30, 30), torch.nn.BatchNorm1d(30), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(70):
            optimizer.zero_grad()
            model(torch.randn(16, 30)).square().mean().backward()
            optimizer.step()
        return [*model.state_dict().values(), torch.get_rng_state()]

    with ulprit.check(quiet=True) as report:
        checked = train()
    assert all(map(torch.equal, checked, train()))
    assert not report.findings and report.coverage.screened > 10 * report.coverage.full


@pytest.mark.slow
def test_a_steady_training_step_waits_for_the_device_once_at_most():
    seen, _ = traffic.steady_steps(800)
    assert 0 < seen.reads <= traffic.STEPS and seen.bytes_read < 800 * 800


ALWAYS_ALIKE = [each for each in FAULTS if each.mechanism not in (Mechanism.FLIPPED_BIT, Mechanism.STALE_DATA)]


@pytest.mark.slow
@pytest.mark.parametrize("case", ALWAYS_ALIKE[::16], ids=str)
def test_simulated_faults_that_begin_late(case):
    assert depths.late(case)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_call_that_is_kept_for_the_end_holds_nothing_of_the_programs(device):
    with ulprit.check(quiet=True) as report:
        for length in (65, 67):
            grown, large = torch.zeros(0).to(device), torch.ones(10**5).to(device)
            grown.data = torch.cat([grown, large[:length]])
            with torch.inference_mode():
                torch.ones(length).to(device).mul_(3)
        frontend().settle()
        storage = weakref.ref(large.untyped_storage())
        del large
        assert frontend().pipeline.screener.new_sizes and storage() is None
    assert not report.findings


def test_a_known_answer_keeps_a_mask_whole(long_run):
    def counting(op, x, mask, source):
        counts.add(int(mask.sum()))
        return op(x, mask, source)

    counts, x, mask = set(), torch.zeros(400_000).to("sim"), (torch.arange(400_000) < 4000).to("sim")
    with simulator.replaced({"masked_scatter_": counting}):
        from_mid_run({}, lambda: x.masked_scatter_(mask, torch.ones(4000).to("sim")))
    assert counts == {4000}
