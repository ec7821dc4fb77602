"""PyTorch's tensors and functions for `verify` and `assert_correct`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.arrays import Flat, Framework
from ulprit.frontends.recorded import Inputs, Request
from ulprit.frontends.torch.graphs.escapes import GaplessTape
from ulprit.frontends.torch.graphs.gradients import gradients_of
from ulprit.frontends.torch.graphs.module_state import ModuleState
from ulprit.frontends.torch.graphs.tape import marking_allocations
from ulprit.frontends.torch.graphs.translation import graph_of
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.random_state import keeping_streams
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, read, to_tensor
from ulprit.frontends.torch.shadow import recording
from ulprit.frontends.upstream import Upstream
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.kernel import Definition
from ulprit.judging.shadow.recording import Recording
from ulprit.numerics.formats import Array


@contextmanager
def _warning_of_lost_state() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # PyTorch cannot copy or compare every kind of tensor
        warnings.warn(f"ulprit cannot put a module's buffers back: {error}", stacklevel=1)


class PyTorch(Framework):
    has_strides = True

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def read(self, array: Any) -> Array:
        return read(array.detach())

    def new(self, values: Array, like: Any) -> Any:
        return to_tensor(values).to(like.device if self.owns(like) else "cpu")

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.stride())

    def view(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return flat.as_strided(shape, strides, offset).detach()

    def shares(self, first: Any, second: Any) -> bool:
        return self.owns(first) and hooks.storage_key(first) == hooks.storage_key(second)

    def unwatched(self) -> AbstractContextManager[Any]:
        return hooks.without_modes()  # type: ignore[no-any-return]

    def marking_new_memory(self) -> AbstractContextManager[Any]:
        return hooks.observed_only_by(hooks.Mode(marking_allocations))

    def with_gradients(self, function: Flat, upstream: Upstream, weights: Sequence[Any] = ()) -> Flat:
        def differentiated(*args: Any) -> list[Any]:
            with torch.enable_grad():
                args = tuple(each.detach().requires_grad_() if _is_real(each) else each for each in args)
                results = function(*args)
                return [*results, *gradients_of(results, [*filter(_is_real, args), *weights], upstream)]

        return differentiated

    def weights(self, function: object) -> dict[str, Any]:
        module = getattr(function, "__self__", function)
        if not isinstance(module, torch.nn.Module):
            return {}
        sparse = {
            id(each.weight)
            for each in module.modules()
            if getattr(each, "sparse", None) is True and hasattr(each, "weight")
        }
        named = (pair for pair in module.named_parameters() if id(pair[1]) not in sparse)  # a tape has no such layout
        return {name.replace("_orig_mod.", ""): each for name, each in named if each.requires_grad and _is_real(each)}

    def constants_among(self, arrays: dict[str, Any]) -> list[str]:
        """A parameter requires a gradient unasked, which says nothing of the others."""
        trained = {name: each for name, each in arrays.items() if self.owns(each) and each.requires_grad}
        is_chosen = any(not isinstance(each, torch.nn.Parameter) for each in trained.values())
        return [name for name in arrays if is_chosen and name not in trained]

    def has_state(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    def arrays_of(self, module: Any) -> list[Any]:
        return [each for each in module.parameters() if not torch.nn.parameter.is_lazy(each)]

    @contextmanager
    def keeping_state(self, module: Any) -> Iterator[None]:
        state = None
        with self.unwatched(), _warning_of_lost_state():
            state = ModuleState(module)
        try:
            yield
        finally:
            if state is not None:
                with self.unwatched(), _warning_of_lost_state():
                    state.restore()

    def count_other_leaves(self, results: Sequence[Any], known: Sequence[Any]) -> int:
        waiting, nodes = [each.grad_fn for each in results if self.owns(each)], set[Any]()
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes.add(node)
                waiting += [each for each, _ in node.next_functions]
        return len({id(each.variable) for each in nodes if hasattr(each, "variable")} - set(map(id, known)))

    def recorded(self, request: Request) -> Recording:
        return recording.recorded(request)

    def fitted(self, inputs: Inputs, modules: Sequence[Any]) -> Inputs | None:
        return recording.fitted(inputs, modules)

    def state(self, function: Flat, args: Sequence[Any]) -> Definition:
        tape = GaplessTape()
        with keeping_streams(args), torch.no_grad(), tape.recording():
            results = function(*args)
        if not all(map(self.owns, results)):
            raise TypeError("the reference returns something else than tensors")
        if tape.draws:
            raise NoJudgement("the reference draws random numbers: pass them in as an argument")
        with self.unwatched():
            graph = graph_of(tape, results)
        return Definition(Jitter(graph), [numpy_dtype(each.dtype) for each in results])


def _is_real(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


FRAMEWORK = PyTorch()
