"""One step in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.graph import Graph, Node, Op, map_values
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.shadow.likeness import as_numbers
from ulprit.judging.shadow.program import Step, Term, map_terms
from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Model, Noise
from ulprit.rules.call import arrays_in, map_arrays
from ulprit.rules.maps import in_float64
from ulprit.verdicts import Kind

BLOCK = 2**20  # chosen: elements of a weight that are lifted at a time, which then stay in the cache
COPIES = ("clone", "_to_copy", "lift_fresh_copy")


def lifted(step: Step, read: Callable[[Term], Array], follows: bool = True) -> dict[Term, Array]:
    """Given values stay in their own dtype for as long as they are only rearranged.

    If it `follows`, a decision goes as in the real run, on which the rest of the program may depend.
    """
    args, options = map_terms(read, [step.args, step.options])
    results: list[Any] = list(step.note.kept) if step.note.refusal is not None else _results(step, args, options)
    if step.free is not None:
        free = [each for each, term in zip(results, step.outputs, strict=False) if term is not None][-1]
        results = _as_decided(step, args[0], results) if follows or np.size(free) != step.free.size else results
    made = {} if step.free is None else {step.free: free}
    for term, result in zip(step.outputs, [*results, *[None] * len(step.outputs)], strict=False):
        if term is not None:
            made[term] = _fitted(step, term, result)
    return made


def _results(step: Step, args: list[Any], options: dict[str, Any]) -> list[Any]:
    if step.function is not None:
        return [step.function(*args)]
    assert step.node is not None
    op = step.node.op
    if step.rearranges and step.name in COPIES:
        return [next(arrays_in(args))]
    if step.name == "embedding":
        return [args[0][args[1]]]
    if step.name == "nan_to_num" and (own := step.results[0].format) is not None:  # its defaults follow the dtype
        given = zip(args[1:], (0.0, own.largest, -own.largest), strict=True)
        return [np.nan_to_num(in_float64(args[0]), True, *(usual if each is None else each for each, usual in given))]
    if isinstance(op, Op) and op.kernel is not None:
        try:
            if step.name in ("mm", "addmm") and args[-1].size > BLOCK and args[-1].dtype.itemsize < 8:
                return [_in_blocks(op.kernel, args, options)]
            result = op.kernel(*(args if step.rearranges else in_float64(args)), **in_float64(options))
            results = list(result) if isinstance(result, list | tuple) else [result]
            if step.inputs and not any(each.format for each in step.inputs) and _is_narrow(results[0]):
                results = list(op.kernel(*map_arrays(as_numbers, args), **options))  # integers give the default dtype
            return results
        except (RuntimeError, IndexError, np.linalg.LinAlgError) as error:
            if op.rule is None:
                reason = f"{step.place.op} fails in float64: {str(error).partition(chr(10))[0][:200]}"
                raise NoJudgement(reason, Kind.INCONCLUSIVE) from error
    return _by_its_definition(step.node, args, options)


def _is_narrow(result: Any) -> bool:
    return getattr(result, "dtype", None) == np.float32


def _in_blocks(kernel: Callable[..., Any], args: Sequence[Array], options: dict[str, Any]) -> Array:
    *biases, left, right = args
    result = np.empty((len(left), right.shape[1]), np.result_type(left := in_float64(left), np.float64))
    biases, width = [np.broadcast_to(in_float64(each), result.shape) for each in biases], max(1, BLOCK // len(right))
    for columns in (slice(at, at + width) for at in range(0, right.shape[1], width)):
        result[:, columns] = np.reshape(
            kernel(*(each[:, columns] for each in biases), left, in_float64(right[:, columns]), **options),
            (len(left), -1),
        )
    return result


def _by_its_definition(node: Node, args: list[Any], options: dict[str, Any]) -> list[Any]:
    """For loops, and for ops that only an accelerator has."""
    graph, arrays = Graph(), arrays_in([args, options])

    def given(like: Any) -> Any:
        return graph.new(like.shape, like.dtype, next(arrays))

    own = map_values(given, list(node.args))
    op = replace(node.op, options=map_values(given, dict(node.op.options))) if isinstance(node.op, Op) else node.op
    graph.outputs = [each and graph.new(each.shape, each.dtype) for each in node.outputs]
    graph.nodes.append(Node(op, own, graph.outputs))
    graph.buffers = {each.buffer: (0, each.dtype) for each in graph.outputs if each}
    return Jitter(graph)(Noise(Model(), 0))


def _as_decided(step: Step, first: Array, results: list[Any]) -> list[Any]:
    kept = [own if real is None else real for own, real in zip(results, step.note.kept, strict=False)]
    if step.note.axis is not None and np.ndim(first):
        places = kept[1] if np.ndim(kept[1]) == first.ndim else np.expand_dims(kept[1], step.note.axis)
        kept[0] = np.take_along_axis(in_float64(first), places, step.note.axis)
    return kept


def _fitted(step: Step, term: Term, result: Any) -> Array:
    """Scratch memory, and results that a kernel need not write, may come in any size."""
    if result is not None and np.size(result) == term.size:
        array = np.asarray(result).reshape(term.shape)
        if term.format is None:
            return array.astype(term.dtype, copy=False)
        return array if step.rearranges else np.asarray(array, np.complex128 if term.dtype.kind == "c" else np.float64)
    if term is step.results[0] and term.size:
        raise NoJudgement(f"the shape of {step.place.op}'s result depends on rounding", Kind.INCONCLUSIVE)
    return np.asarray(in_float64(np.zeros(term.shape, term.dtype)))
