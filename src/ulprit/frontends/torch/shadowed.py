"""PyTorch's part of a stored shadow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Interpreter, Node

from ulprit.frontends.stored.log import Log
from ulprit.frontends.torch.compiled import compiler
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.frontends.torch.shadow.calls import nodes_of_a_call
from ulprit.frontends.torch.shadow.program import ProgramRecorder
from ulprit.frontends.torch.shadow.recording import around_its_kernels
from ulprit.judging.shadow.recording import Place

__all__ = ["ROUNDS_LITERALS", "around_its_kernels", "nodes_of_a_call", "recording"]

ROUNDS_LITERALS = False
READERS = ("numpy", "tolist", "__repr__", "__reduce_ex__")  # which no op shows. The last is that of `torch.save`


@contextmanager
def recording(log: Log) -> Iterator[None]:
    recorder = ProgramRecorder(log)
    compiler.wrap_graphs(partial(_recorded_as_written, recorder))
    with ExitStack() as stack:
        for name in READERS:
            stack.enter_context(patch.object(torch.Tensor, name, _reading(recorder, getattr(torch.Tensor, name))))
        stack.enter_context(recorder.recording())
        yield
    recorder.close()


def _reading(recorder: ProgramRecorder, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def reading(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and recorder.is_recording:
            recorder.note_read(tensor)
            if method.__name__ == "numpy":
                recorder.note_sharing(tensor)
        return method(tensor, *args, **kwargs)

    return reading


class _Placed(Interpreter):
    def __init__(self, graph: GraphModule, recorder: ProgramRecorder) -> None:
        super().__init__(graph)
        self._recorder = recorder

    def run_node(self, n: Node) -> Any:
        self._recorder.place = Place("", compiler.line_of(n) or Place.line, compiler.module_of(n))
        try:
            with torch.no_grad():
                return super().run_node(n)
        finally:
            self._recorder.place = None


def _recorded_as_written(
    recorder: ProgramRecorder, graph: GraphModule | None, compiled: Callable[..., Any], backend: Any
) -> Callable[..., Any]:
    def recorded(*args: Any) -> Any:
        if graph is None or not recorder.is_recording:
            return compiled(*args)
        written = list(tensors_in(args))  # which ones, only running it tells
        return recorder.in_place_of(
            partial(compiled, *args), lambda own: _Placed(graph, recorder).run(*own), args, written
        )

    return recorded
