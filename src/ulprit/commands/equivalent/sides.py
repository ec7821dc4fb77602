"""Records one side, in whichever framework it is written, and on inputs that it takes."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ulprit.containment import signals
from ulprit.errors import UsageError
from ulprit.frontends.arrays import Framework, arrays_named_by, framework_of, loaded, to_host, with_state
from ulprit.frontends.recorded import Inputs, OtherFrameworkError, Request
from ulprit.judging.crashes import in_brief
from ulprit.judging.shadow.recording import Recording
from ulprit.numerics.formats import Array
from ulprit.report.model import Report

LARGE = 2**25  # chosen: elements of weights, from which a check of each kernel would take most of the time
Check = Callable[[], AbstractContextManager[Report]]


class Recorded:
    """`reports` are those of the checks on its kernels."""

    def __init__(self, name: str, function: Any, inputs: Inputs, gradients: bool, check: Check) -> None:
        if not callable(function):
            raise UsageError(f"the {name} must be a function or a module, not a {type(function).__name__}.")
        self.name, self.reports, self._check = name, list[Report](), check
        owners = with_state([function, *(each for _, each in inputs.leaves)])
        errors, arrays = list[Exception](), arrays_named_by(function)
        weights = [*(e for owner, module in owners for e in owner.arrays_of(module)), *(each for _, each in arrays)]
        sizes = {id(each): math.prod(each.shape) for each in weights if framework_of(each)}
        self._usual: Callable[[], AbstractContextManager[Any]] = (
            nullcontext if sum(sizes.values()) > LARGE else self._checking
        )
        for framework, own in _attempts(inputs, owners):
            modules = [module for owner, module in owners if owner is framework]
            request = Request(function, own, modules, named_arrays=arrays)
            self.reports.clear()
            try:
                self.recording = framework.recorded(request if gradients else replace(request, checking=self._usual))
            except OtherFrameworkError:
                continue
            except Exception as error:
                if signals.is_from_a_handler(error) or _is_our_own(error):
                    raise
                errors.append(error)
            else:
                self._again = framework.recorded, request
                return
        if not errors:
            raise UsageError(f"the {name} returns neither PyTorch's nor JAX's arrays, so it cannot be lifted.")
        if isinstance(errors[0], UsageError):
            raise UsageError(f"the {name} cannot be compared: {errors[0]}.") from None
        shown = ", ".join(
            f"{label} {each.dtype}{list(each.shape)}" for label, each in inputs.leaves[:8] if framework_of(each)
        )
        raise UsageError(
            f"the {name} does not take these inputs ({shown or 'none'}): {in_brief(errors[0])}"
        ) from errors[0]

    @contextmanager
    def _checking(self) -> Iterator[None]:
        with self._check() as report:
            self.reports.append(report)
            yield

    def record_gradients(self, above: dict[str, Array]) -> None:
        """After a first run, whose results had to be paired."""
        record, request = self._again = self._again[0], replace(self._again[1], above=above)
        try:
            self.recording = record(replace(request, checking=self._usual))
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"the {self.name} cannot be differentiated: {in_brief(error)}") from error

    def check_its_kernels(self) -> None:
        record, request = self._again
        record(replace(request, checking=self._checking))

    def led_by(self, leader: Recording) -> Recording:
        record, request = self._again
        return record(replace(request, led_by=leader))


def _attempts(inputs: Inputs, owners: list[tuple[Framework, object]]) -> Iterator[tuple[Framework, Inputs]]:
    """As they are given, then as the modules' weights are, and then in the other frameworks."""
    given = [framework_of(each) for _, each in inputs.leaves]
    frameworks = loaded()
    for framework in dict.fromkeys(
        each for each in (*(owner for owner, _ in owners), *given, *frameworks) if each in frameworks
    ):
        assert framework is not None
        own = inputs.copied(partial(_in, framework))
        yield framework, own
        if (fitted := framework.fitted(own, [module for owner, module in owners if owner is framework])) is not None:
            yield framework, fitted


def _in(framework: Framework, array: Any) -> Any:
    if framework_of(array) in (framework, None):
        return array
    with framework.unwatched():
        return framework.new(framework.as_held(to_host(array)), array)


def _is_our_own(error: Exception) -> bool:
    """What an op raises comes from the framework's frames."""
    innermost = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return innermost.is_relative_to(Path(__file__).parents[2] / "frontends") and not isinstance(
        error, UsageError | TypeError
    )
