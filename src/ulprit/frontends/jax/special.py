"""jax.scipy.special, held to SciPy's definitions. Its jaxprs only say which approximation it uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special

from ulprit.frontends.jax import hooks
from ulprit.judging.jitter.case import Outcome, judge_function
from ulprit.judging.jitter.fit import Code
from ulprit.judging.jitter.noise import Noise
from ulprit.judging.jitter.numpy_steps import elementwise
from ulprit.judging.problems import imprecise
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Verdict


def watch(is_watching: Callable[[], bool], run: Callable[..., Any]) -> None:
    """Calls on real arrays. Inside jit or grad a function is judged by its primitives, like any other code."""

    def watched(name: str, function: Any) -> Any:
        @wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            is_plain = (
                not kwargs and len(args) == getattr(scipy.special, name).nin and not any(map(hooks.is_tracer, args))
            )
            is_real = is_plain and not hooks.is_tracer(jax.numpy.zeros(())) if is_watching() else False
            return run(name, function, args) if is_real else function(*args, **kwargs)

        return call

    for name, function in list(vars(jax.scipy.special).items()):
        if isinstance(definition := getattr(scipy.special, name, None), np.ufunc) and definition.nout == 1:
            setattr(jax.scipy.special, name, watched(name, function))


def judged(name: str, args: Sequence[Any], result: Any) -> Outcome:
    """Libraries differ at poles and outside the domain. An error in the lower half of the digits is `imprecise`."""
    got, definition = np.array(result), getattr(scipy.special, name)
    own, inputs = format_of(got.dtype), [widen(np.asarray(each).astype(got.dtype)) for each in args]
    assert own is not None
    is_defined = np.isfinite(definition(*inputs))

    def evaluate(noise: Noise) -> list[Array | None]:
        noise.nominal = own
        return [np.where(is_defined, elementwise(noise, definition.__name__, definition, inputs), widen(got))]

    outcome = judge_function([Output("the result", got)], evaluate, Code())
    measure = next((each.measure for each in outcome.judgement.problems if each.verdict is Verdict.BUG), None)
    if measure is None:
        return outcome
    sizes = np.abs(measure.expected)
    if np.all(~measure.wrong | (measure.error <= math.sqrt(own.u) * (sizes + np.median(sizes[is_defined])))):
        problem = imprecise(Cause.APPROXIMATION, "the library approximates it coarsely", measure, own)
        return replace(outcome, judgement=Judgement.of(problem))
    return outcome
