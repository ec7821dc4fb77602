"""One call of a function, which leaves no trace in its modules, its arguments or the random streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ulprit.errors import UsageError
from ulprit.frontends.recorded import Inputs, OtherFrameworkError, Request, gradient_of
from ulprit.frontends.torch.compiled import compiler
from ulprit.frontends.torch.graphs.translation import unnoticed
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.random_state import keeping_streams
from ulprit.frontends.torch.runtime.tensors import is_dense, numpy_dtype, read, tensors_in, to_tensor
from ulprit.frontends.torch.shadow.attributes import keeping_attributes
from ulprit.frontends.torch.shadow.recorder import Recorder
from ulprit.judging.bounds.workers import single_threaded_blas
from ulprit.judging.graph import Graph, Node, Value
from ulprit.judging.shadow.recording import Note, Place, Recording, Result
from ulprit.numerics.formats import Array

NAMED_PICKS = ("topk", "sort", "argmax", "argmin", "argsort")  # whose places a program may read past the dispatcher


def tensors_of(modules: Sequence[torch.nn.Module]) -> dict[str, torch.Tensor]:
    named: dict[str, torch.Tensor] = {}
    for module in modules:
        for name, each in (*module.named_parameters(), *module.named_buffers()):
            if not torch.nn.parameter.is_lazy(each) and is_dense(each) and not each.is_meta:
                name = name.replace("_orig_mod.", "")
                named[name if named.get(name, each) is each else f"{type(module).__name__}.{name}"] = each
    return named


def fitted(inputs: Inputs, modules: Sequence[torch.nn.Module]) -> Inputs | None:
    """On the device of the modules' weights, and in their dtype."""
    weights = [each for each in tensors_of(modules).values() if each.is_floating_point()]
    if (like := max(weights, key=torch.Tensor.numel, default=None)) is None:
        return None

    def moved(array: Any) -> Any:
        if not isinstance(array, torch.Tensor):
            return array
        return array.detach().to(like.device, like.dtype if array.is_floating_point() else None)

    with hooks.unobserved():
        return inputs.copied(moved)


class _Call:
    def __init__(self, request: Request) -> None:
        self._request, self.named = request, tensors_of(request.modules)
        self.inputs = request.inputs.copied(partial(_private, request.above is not None))
        arguments = {
            name: each for name, each in self.inputs.leaves if isinstance(each, torch.Tensor) and is_dense(each)
        }
        self.named = arguments | self.named
        self.trained = {
            name: each for name, each in self.named.items() if each.requires_grad and request.above is not None
        }
        self.left_out: list[str] = []

    def __call__(self) -> dict[str, torch.Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() or self._request.above is not None):
            leaves = self._request.called(self.inputs)
            results = {name: each for name, each in leaves.items() if isinstance(each, torch.Tensor) and is_dense(each)}
            self.left_out = [f"{name}, a {type(each).__name__}" for name, each in leaves.items() if name not in results]
            if not results and any(hasattr(each, "__dlpack__") for each in leaves.values()):
                raise OtherFrameworkError
            if not results:
                raise UsageError(f"it returns no tensor{''.join(f', but {each}' for each in self.left_out[:1])}")
            return results | self._gradients(results) if self.trained else results

    def _gradients(self, results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        above, leaves = self._request.above or {}, list(self.trained.values())
        roots = {name: each for name, each in results.items() if each.requires_grad and name in above}
        with hooks.unobserved():
            given = [to_tensor(above[name]).to(each) for name, each in roots.items()]
        found = (
            torch.autograd.grad(list(roots.values()), leaves, given, allow_unused=True)
            if roots
            else [None] * len(leaves)
        )
        pairs = zip(self.trained.items(), found, strict=True)
        return {gradient_of(name): torch.zeros_like(leaf) if each is None else each for (name, leaf), each in pairs}


def _private(has_a_gradient: bool, array: Any) -> Any:
    """The same memory, but a call may change its shape in place."""
    if type(array) is not torch.Tensor:
        return array
    return array.detach().requires_grad_(array.requires_grad or (has_a_gradient and array.is_floating_point()))


@contextmanager
def _undone(request: Request, call: _Call, recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(keeping_streams(list(call.named.values())))
        stack.enter_context(keeping_attributes(request.modules))
        stack.callback(recorder.restore)
        with request.checking():
            yield


def recorded(request: Request) -> Recording:
    """Compiled code is recorded as it is written, and a custom op as its reference. They are then run as they are."""
    call, recorder = _Call(request), Recorder(request.led_by.decisions if request.led_by else {})
    with _undone(request, call, recorder):
        with compiler.uncompiled() as compiled, recorder.recording():
            results = call()
        with hooks.unobserved():
            for each in results.values():
                recorder.note_if_unwritten(each, Place("return"))
            values = {name: recorder.value(each) for name, each in results.items()}
            reals = {name: read(each) for name, each in results.items()}
    if compiled or recorder.has_substituted:
        with _undone(request, again := _Call(request), recorder):
            others = again()
            with hooks.unobserved():
                reals = {name: read(each) for name, each in others.items()}
    with hooks.unobserved():
        names = {recorder.value(each).buffer: name for name, each in reversed(call.named.items())}
        of = {gradient_of(name): recorder.value(each) for name, each in call.trained.items()}
        weights = {recorder.value(each).buffer for each in call.named.values() if isinstance(each, torch.nn.Parameter)}
    notes = without_idle_picks(recorder.notes, recorder.used | {each.buffer for each in values.values()})
    buffers = {number: (size // dtype.itemsize, numpy_dtype(dtype)) for number, (size, dtype) in recorder.sizes.items()}
    return Recording(
        Graph(nodes=list(notes), buffers=buffers, around=around_its_kernels),
        partial(_given, recorder.constants),
        {number: names.get(number, "") for number in recorder.constants},
        notes,
        [Result(name, each, reals[name], of.get(name)) for name, each in values.items()],
        str(next(tensors_in(results)).device),
        recorder.views,
        weights,
        recorder.imported,
        call.left_out,
    )


@contextmanager
def around_its_kernels() -> Iterator[None]:
    """NumPy's idle threads would spin on the cores that PyTorch's need."""
    with unnoticed(), single_threaded_blas(True):
        yield


def without_idle_picks(notes: dict[Node, Note], used: set[int]) -> dict[Node, Note]:
    """Where only a maximum's value is used, nothing follows the real run."""

    def is_idle(node: Node, note: Note) -> bool:
        is_a_pick = note.turn is not None and note.refusal is None and node.op.name not in NAMED_PICKS
        return is_a_pick and node.outputs[-1] is not None and node.outputs[-1].buffer not in used

    return {node: replace(note, kept=(), turn=None) if is_idle(node, note) else note for node, note in notes.items()}


def _given(storages: dict[int, torch.Tensor], value: Value) -> Array:
    """A device's weight is fetched whenever it is used."""
    assert value.view is not None
    with hooks.unobserved():
        flat = storages[value.buffer]
        flat = flat if numpy_dtype(flat.dtype) == value.dtype else flat.view(getattr(torch, value.dtype.name))
        return value.signed(read(flat.as_strided(value.shape, value.view.strides, value.view.offset), keep=False))
