"""A tape as a Graph. The rules go by ATen's names, so only the arguments need translating."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import item_of
from ulprit.frontends.torch.graphs.tape import Entry, Tape
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.devices import HOST
from ulprit.frontends.torch.runtime.schema import ADDRESSES_STORAGE, describe_op
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, read, wide_type
from ulprit.judging.graph import Graph, Node, Op, Value, View, map_values, values_in
from ulprit.rules.call import map_arrays
from ulprit.rules.maps import MOVED, in_float64
from ulprit.verdicts import Kind

BYTES_PER_ELEMENT = 40  # five float64 arrays: constants, radii, and the band's own


def graph_of(tape: Tape, results: Sequence[torch.Tensor | None]) -> Graph:
    """It gives what lies in these tensors at the tape's end."""
    graph = Graph(outputs=[None if each is None else tape.value(each) for each in results], around=unnoticed)
    graph.buffers = {
        number: (size // dtype.itemsize, numpy_dtype(dtype)) for number, (size, dtype) in tape.sizes.items()
    }
    with unnoticed():
        graph.nodes = [node for entry in tape.entries for node in nodes_of(entry)]
        graph.nodes = graph.needed()
        used = {
            each.buffer for each in values_in([graph.outputs, *([each.inputs, each.outputs] for each in graph.nodes)])
        }
        graph.constants = {number: read(each, keep=False) for number, each in tape.constants.items() if number in used}
    return graph


@contextmanager
def unnoticed() -> Iterator[None]:
    with hooks.unobserved(), hooks.without_autocast(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def reads_bits(op: Any) -> bool:
    """A graph has its values in float64, whose bits are others."""
    return op is torch.ops.aten.view_copy.dtype


def nodes_of(entry: Entry) -> Iterator[Node]:
    if reads_bits(entry.op):
        raise NoJudgement("it reads the bits of floating-point numbers", Kind.INCONCLUSIVE)
    schema = describe_op(entry.op)
    # Only numbers that the program has written count as its constants, so defaults are no Python floats.
    defaults = {name: np.float64(each) if type(each) is float else each for name, each in schema.defaults.items()}
    given = {**defaults, **dict(zip(schema.positional, entry.args, strict=False)), **entry.kwargs}
    arguments = {name: _on_the_host(each) for name, each in given.items()}
    outputs = [each for _, each in schema.outputs(arguments, entry.result)]
    if entry.drawn:
        yield from _drawn(entry, [each for each in _flat(outputs) if each is not None])
    elif schema.each_tensor:
        lists = {name for name, each in arguments.items() if isinstance(each, list)}
        count = len(next(each for each in arguments.values() if isinstance(each, list)))
        if isinstance(scalars := arguments.get("scalars"), Value) and scalars.view is not None:
            view, lists = scalars.view, {*lists, "scalars"}
            arguments["scalars"] = [
                replace(scalars, shape=(), view=View((), view.offset + at * view.strides[0])) for at in range(count)
            ]
        for at in range(count):
            own = {name: item_of(each, at) for name, each in arguments.items()}
            yield _node(entry, own, [item_of(each, at) for each in outputs], lists)
    else:
        yield _node(entry, arguments, outputs, set())


def _node(entry: Entry, arguments: dict[str, Any], outputs: list[Any], lists: set[str]) -> Node:
    """Each argument in `lists` is one item of a list that the op takes."""
    schema = describe_op(entry.op)
    options = {name: each for name, each in arguments.items() if name not in (*schema.positional, *schema.buffers)}
    kernel: Any = partial(_run, entry, {name: arguments[name] for name in schema.buffers}, lists)
    if schema.base in ADDRESSES_STORAGE:
        options["self_layout"], kernel = (arguments["self"].view.strides, arguments["self"].view.offset), None
    first_wins = arguments.get("stable") is True or schema.base in ("argmax", "argmin")
    op = Op(schema.base, schema.rule, kernel, options, first_wins=first_wins)
    return Node(op, [arguments[name] for name in schema.positional], _flat(outputs))


def _flat(outputs: list[Any]) -> list[Value | None]:
    items = (item for each in outputs for item in (each if isinstance(each, list) else [each]))
    return [each if isinstance(each, Value) else None for each in items]


def _on_the_host(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return numpy_dtype(wide_type(argument))
    return HOST if isinstance(argument, torch.device) else argument


def _drawn(entry: Entry, outputs: list[Value]) -> Iterator[Node]:
    name, drawn = describe_op(entry.op).base, [in_float64(read(each)) for each in entry.drawn.values()]
    yield Node(Op.of_family(name, MOVED, lambda: list(drawn)), [], outputs)
    if name == "native_dropout" and entry.args[1] < 1 and entry.args[2] is not False:
        scaled = Op.named("native_dropout_backward", lambda x, mask, scale: x * mask * scale)
        yield Node(scaled, [entry.args[0], outputs[1], np.float64(1 / (1 - entry.args[1]))], outputs[:1])


def _run(entry: Entry, buffers: dict[str, Any], lists: set[str], /, *args: Any, **options: Any) -> list[Any]:
    """PyTorch's own kernel, on the CPU in float64."""
    schema = describe_op(entry.op)
    arguments = {**dict(zip(schema.positional, args, strict=True)), **options}
    arguments |= {
        name: map_values(lambda own: in_float64(np.zeros(own.shape, own.dtype)), each) for name, each in buffers.items()
    }
    for name, each in arguments.items():
        if isinstance(each, np.dtype):
            arguments[name] = getattr(torch, each.name)
        else:
            copied = map_arrays(np.copy, each) if name in schema.written else each
            arguments[name] = map_arrays(
                lambda array: torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy()), copied
            )
        if name in lists:
            arguments[name] = [] if each is None else [arguments[name]]
    keywords = {name: arguments[name] for name in entry.kwargs if name != "pin_memory"}
    result = entry.op(*(arguments[name] for name in schema.positional[: len(entry.args)]), **keywords)
    outputs = [item_of(each, 0) if schema.each_tensor else each for _, each in schema.outputs(arguments, result)]
    items = (item for each in outputs for item in (each if isinstance(each, list | tuple) else [each]))
    return [
        read(each, keep=False) if isinstance(each, torch.Tensor) else each if each is None else np.asarray(each)
        for each in items
    ]
