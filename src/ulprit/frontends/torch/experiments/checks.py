"""The ways in which a script can test for a failure, the most convincing first. `script` tries them in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, Misfit, Subject
from ulprit.diagnosis.repro import CLOSE, UNEQUAL, Baseline, Check, value_checks
from ulprit.diagnosis.trial import HOST, Operand, Trial
from ulprit.frontends.torch.contracts.derivatives import DOMAINS
from ulprit.frontends.torch.experiments.capture import has_opaque_buffer
from ulprit.frontends.torch.experiments.runner import direction_of
from ulprit.frontends.torch.experiments.source import memory_variable, reference, variable
from ulprit.frontends.torch.runtime.schema import Schema
from ulprit.judging.derivative import Direction
from ulprit.numerics.formats import format_of
from ulprit.verdicts import Kind, Problem

WITH_PRECISION = ", precision=None"
LARGEST_JACOBIAN = 4096  # chosen: input elements
# Their vectors are defined up to a sign or a phase.
UP_TO_SIGN = frozenset({"_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_qr", "geqrf"})
STATISTICS = ("{}.mean()", "{}.std()", "{}.max()", "{}.min()", "np.float64(np.unique({}).size)")


def _array(tensor: str) -> str:
    return f"np.array({tensor}.tolist())"


def checks(schema: Schema, subject: Subject, problem: Problem, trial: Trial, misfit: Misfit) -> Iterator[Check]:
    if problem.kind is Kind.WRONG_GRADIENT:
        yield from _derivatives(schema, problem, trial)
    elif problem.kind is Kind.MUTATED_INPUT:
        for operand in trial.operands:
            if operand.name.partition("[")[0] == misfit.output:
                yield _unchanged(reference(trial, operand), "CALL")
    elif problem.kind is Kind.ALIASED_OUTPUT:
        for operand, output in itertools.product(trial.operands, _outputs(schema, trial, None)):
            yield _unchanged(
                reference(trial, operand), "result = CALL", f"{output}.copy_({output} == 0)  # must not reach an input"
            )
    elif problem.kind is Kind.STRAY_WRITE:
        yield from (_unchanged_around(trial, operand) for operand in trial.operands if operand.margin)
    elif problem.kind is Kind.WRONG_METADATA:
        for output in _outputs(schema, trial, None):
            body = "result = CALL", f'return np.array(f"{{{output}.dtype}} {{list({output}.shape)}}")'
            yield Check.against_the_host(body, UNEQUAL)
    elif subject.is_random:
        yield from _statistics(schema, trial)
    elif misfit.is_property:
        yield from _against_float64(schema, trial)
    else:
        yield from _values(schema, trial, misfit)


def _outputs(schema: Schema, trial: Trial, name: str | None) -> Iterator[str]:
    """The code for the output of that name, or for each. A public function may return only the first."""
    _, bracket, position = (name or "").partition("[")
    for number, (own, argument) in enumerate(schema.returns):
        if argument is None and name in (None, own + bracket + position):
            yield from [f"result{bracket}{position}"] * (number == 0)
            yield from [f"result[{number}]{bracket}{position}"] * (len(schema.returns) > 1)
    for argument, value in trial.arguments:
        # A shortened list keeps its operands' names, and outputs are named by their present position.
        named = (
            [(f"{argument}[{at}]", item) for at, item in enumerate(value)]
            if isinstance(value, tuple)
            else [(argument, value)]
        )
        written = (each for own, each in named if name in (None, own) and isinstance(each, Operand) and each.is_written)
        yield from (reference(trial, each) for each in written)


def _values(schema: Schema, trial: Trial, misfit: Misfit) -> Iterator[Check]:
    precision = _precision(trial)
    expected = (f'expected = run("cpu", {precision})',)
    wider = [Baseline(expected, WITH_PRECISION, may_share_the_fault=trial.device == HOST)] if precision else []
    for output in _outputs(schema, trial, misfit.output):
        # A list of millions of elements is slow.
        is_large = trial.elements > CHEAP_ELEMENTS and "complex" not in str(trial.dtype)
        got = f"{output}.cpu().double().numpy()" if is_large else _array(output)
        yield from value_checks(got if schema.returns_tensors else "np.array(result)", trial, misfit, wider)


def _precision(trial: Trial) -> str | None:
    """The one type in which the reference run takes all floating-point operands, if that is wider."""
    types = {each.dtype for each in trial.widened().operands if each.is_float}
    return (
        f"torch.{types.pop()}"
        if len(types) == 1 and trial.widened() != trial and not has_opaque_buffer(trial)
        else None
    )


def _unchanged(tensor: str, *steps: str) -> Check:
    body = f"before = {_array(tensor)}", *steps, f"return {_array(tensor)}, before  # the op only reads it"
    return Check(body, CLOSE.format(0))


def _unchanged_around(trial: Trial, operand: Operand) -> Check:
    memory = memory_variable(trial, operand)
    body = (
        f"outside = torch.ones({memory}.numel(), dtype=torch.bool)",
        f"outside.as_strided({operand.shape}, {operand.strides}, {operand.offset}).fill_(False)",
        f"before = {_array(memory)}.ravel()[outside.numpy()]",
        "CALL",
        f"return {_array(memory)}.ravel()[outside.numpy()], before",
    )
    return Check(body, CLOSE.format(0))


def _against_float64(schema: Schema, trial: Trial) -> Iterator[Check]:
    """Where the rule tests a residual, a script is easier to believe if it compares results, normwise."""
    own = format_of(np.dtype(getattr(ml_dtypes, trial.dtype, trial.dtype))) if trial.dtype else None
    precision = _precision(trial)
    expected = (f'expected = run("cpu"{f", {precision}" * bool(precision)})',)
    # 16-bit results leave room for a tenth only.
    for digits in range(1, math.ceil(-math.log10(32 * own.u)) if own and own.bits > 11 else 2):
        for output in _outputs(schema, trial, None):
            got = f"abs({_array(output)})  # signs are free" if schema.base in UP_TO_SIGN else _array(output)
            limit = f"1e-{digits} * abs(np.nan_to_num(expected)).max()" if own else 0
            yield Check(
                ("result = CALL", f"return {got}"),
                CLOSE.format(limit),
                expected,
                WITH_PRECISION * bool(precision),
                not precision,
            )


def _statistics(schema: Schema, trial: Trial) -> Iterator[Check]:
    expected = 'sound = [run("cpu") for _ in range(40)]', "expected = np.median(sound)"
    outputs = [f"{_array(output)}.astype(float)" for output in _outputs(schema, trial, None)]
    statistics = [statistic.format(output) for output in outputs for statistic in STATISTICS]
    if len(schema.returns) == 2:  # dropout and its mask
        statistics.append(f"np.mean(({_array('result[0]')} != 0) == {_array('result[1]')})")
    for statistic in statistics:
        yield Check(
            ("result = CALL", f"return {statistic}"),
            CLOSE.format("10 * np.std(sound) + 1e-6"),
            expected,
            trusts_the_host=True,
        )


def _derivatives(schema: Schema, problem: Problem, trial: Trial) -> Iterator[Check]:
    jacobian = "jacfwd" if direction_of(problem) is Direction.FORWARD else "jacrev"
    for operand in trial.operands:
        if operand.dtype != "float64" or operand.size > LARGEST_JACOBIAN or (schema.base, operand.name) in DOMAINS:
            continue
        x = variable(operand.name)
        for output in _outputs(schema, trial, None):
            body = (
                f"def function({x}):",
                *[f"    {x} = {x}.clone()"] * operand.is_written,
                "    result = CALL",
                f"    return {output}",
                f"steps = 1e-6 * torch.eye({x}.numel(), dtype={x}.dtype).view(-1, *{x}.shape)",
                f"slopes = torch.stack([(function({x} + h) - function({x} - h)) / 2e-6 for h in steps], -1)",
                f"return torch.func.{jacobian}(function)({x}).reshape(slopes.shape).numpy(), slopes.numpy()",
            )
            yield Check(body, CLOSE.format("1e-4 * abs(expected).max()"))
