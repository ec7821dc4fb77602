"""`auto` once its warm-up is over: faults that begin late, on the simulated device."""

import pytest
import torch
from checking import accusations

import ulprit
from ulprit import simulator
from ulprit.frontends.torch.screening import backlog, planner, screen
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


def test_healing_is_at_once():
    a, b = factors()
    report, result = late({"mm": faults.wrong_tail()}, lambda: a @ b, heal=True)
    assert report.findings[0].healed == 1
    torch.testing.assert_close(result.cpu(), a.cpu() @ b.cpu(), atol=1e-3, rtol=0)


def test_an_accelerator_is_not_waited_for_after_each_call(monkeypatch):
    fetches, fetch = [], backlog.fetch
    monkeypatch.setattr(backlog, "fetch", lambda readings: fetches.append(1) or fetch(readings))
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
