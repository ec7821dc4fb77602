from contextlib import closing
from itertools import islice

import pytest
import torch
from scoreboard import real_faults

from ulprit import simulator
from ulprit.commands.qualify.cases import SeededCase, Stream
from ulprit.commands.qualify.worker import tester
from ulprit.commands.qualify.worker.between import recipes_between
from ulprit.commands.qualify.worker.large import LADDERS
from ulprit.commands.qualify.worker.recipes import RECIPES
from ulprit.commands.qualify.worker.schedule import Schedule, rounds
from ulprit.settings import op_matches
from ulprit.simulator import faults, variations

SIM, CPU = torch.device("sim", 0), torch.device("cpu")


@pytest.fixture
def run(tmp_path):
    """Returns the outcomes and the accusations."""

    def run(cases, kernels=None, device=SIM, recipes=RECIPES):
        journal, found = tester.CaseJournal(tmp_path), {}
        with simulator.replaced(kernels or {}), closing(tester.Tester(journal, device, recipes, 0, [])) as own:
            outcomes = []
            for case in cases:
                outcomes.append(own.run(SeededCase.parse(str(case))))
                found |= journal.accused
        return outcomes, list(found.values())

    return run


def first_cases(name, count):
    return list(islice(rounds(Stream.OPS, {name: RECIPES[name]}, {}), count))


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other bugs")
def test_every_recipe_runs_and_accuses_only_known_faults(run):
    outcomes, found = run([case for name in RECIPES for case in first_cases(name, 2)], device=CPU)
    assert not {each.case: each.refusal for each in outcomes if each.refusal}
    known = [op for fault in real_faults.REAL_FAULTS for op in fault.ops] + ["floor_divide_"]
    assert not [each.op for each in found if not op_matches(each.op, known)]


def test_the_boundary_product_and_the_shared_scatter_are_found(run, monkeypatch):
    monkeypatch.setattr(tester, "RETRY_SECONDS", 60)  # so that a busy machine gets the same answer
    assert run(first_cases("mm", 20), {"mm": faults.product_losing_a_term()})[1][0].verdict == "bug"
    rare = {"scatter.src": faults.now_and_then(faults.scatter_into_shared_input(), rate=0.02)}
    assert "mutated-input" in {each.kind for each in run(["soak/scatter/bool/0"], rare)[1]}


@pytest.mark.slow
def test_the_soak_sees_a_low_bit_that_the_allowance_hides(run):
    [outcome], [finding] = run(["soak/exp/float32/0"], {"exp": faults.now_and_then(faults.flipped_bit(22), rate=0.1)})
    _, failures, runs = outcome.soaked
    assert 0 < failures < runs / 3 and "identical calls" in finding.summary


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_soak_lets_atomics_pass(run, dtype):
    [outcome], found = run([f"soak/mm/{dtype}/0"], {"mm": variations.blocked_product(8, shuffle=True)})
    assert not found and outcome.soaked[1] == 0 < outcome.soaked[2]


def test_a_backward_op_that_the_device_lacks_is_no_bug(run):
    def lacking(op, *args):
        raise NotImplementedError

    [outcome], found = run(["ops/tanh/float32/0"], {"tanh_backward": lacking})
    assert outcome.is_lacking and not found


def test_large_cases_run_and_show_an_index_that_wraps(run):
    outcomes, found = run([f"large/{name}/{each.dtypes[0]}/0" for name, each in LADDERS.items()])
    assert not found and all(each.elements >= 2**18 for each in outcomes)
    wraps = {"neg": lambda op, x: op(x[torch.arange(len(x)) % 2**20])}
    assert run(["large/neg/int8/1"], wraps)[1][0].op == "aten.neg.default"


def test_large_cases_grow_while_they_fit():
    streams = {Stream.LARGE: None}
    schedule = Schedule(streams, 1e9, lambda case: case.recipe == "neg" and case.round < 6)
    streams[Stream.LARGE], seen = schedule.climb({}), []
    while (case := schedule.next()) is not None:
        schedule.charge(case, 1.0, has_run=True)
        seen.append(LADDERS["neg"].elements(case.round))
    assert seen == sorted(seen) and 2**31 < seen[-1] < 2**32


def test_a_split_product_blames_the_device_of_its_wrong_part(run):
    cases, recipes = ["ops/transfers/float32/1", "ops/split_product/float32/0"], recipes_between([CPU, SIM])
    assert not run(cases, device=CPU, recipes=recipes)[1]
    assert [each.device for each in run(cases, {"mm": faults.wrong_tail()}, CPU, recipes)[1]] == ["sim:0"]
