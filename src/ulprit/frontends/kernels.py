"""A hand-written kernel's results against a function in any framework."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ulprit.containment.failures import failure_of
from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.arrays import NUMPY, Flat, converted, flattened, framework_of, stated, to_host
from ulprit.frontends.upstream import Upstream
from ulprit.judging.jitter.casts import rounded_to
from ulprit.judging.jitter.fit import Nudge
from ulprit.judging.jitter.verdict import Outcome, narrowest
from ulprit.judging.kernel import Definition, judge_kernel
from ulprit.judging.ladder import Shortcut
from ulprit.numerics.formats import FLOAT64, Array, DType
from ulprit.rules.call import Output


def inputs_of(args: Sequence[Any]) -> list[Array]:
    return [to_host(each) for each in flattened(args) if framework_of(each)]


def judged(
    outputs: Sequence[Output],
    function: Flat,
    args: Sequence[Any],
    upstream: Upstream | None = None,
    actual: Any = None,
    nudge: Nudge | None = None,
    weights: Sequence[Any] = (),
    shortcuts: Sequence[Shortcut] = (),
    strict_from: float = 0,
) -> Outcome:
    """Raises only what the reference raises on these arguments, and `UsageError`.

    `actual` holds the outputs as the kernel gave them, where the arguments may not tell its framework and device.
    """
    raised: list[Exception] = []

    def noting(*own: Any) -> list[Any]:
        try:
            return function(*own)
        except Exception as error:
            raised.append(error)
            raise

    def restated(dtype: DType) -> Definition:
        return stated(function, converted(list(args), change=partial(rounded_to, dtype)), upstream, weights)

    reference = None
    try:
        reference = stated(noting, args, upstream, weights)
        inputs = inputs_of(args)
        floor = narrowest([*inputs, *(each.value for each in outputs)]) or FLOAT64  # None would mean a compiler
        own = next(filter(None, map(framework_of, flattened([actual, args]))), NUMPY)
        code = replace(
            own.code,
            floor=floor,
            may_cut=_is_off_the_cpu([actual, args]),
            nudge=nudge,
            inputs=inputs,
            shortcuts=shortcuts,
        )
        return judge_kernel(outputs, reference, restated, code, strict_from)
    except UsageError:
        raise
    except Exception as error:
        if reference is None and error in raised and not isinstance(error, NoJudgement):
            raise
        return Outcome(failure_of(error))


def _is_off_the_cpu(value: Any) -> bool:
    devices = (own.device(each) for each in flattened(value) if (own := framework_of(each)))
    return any("cpu" not in each.lower() for each in devices)
