"""One call as a line of Python."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulprit.diagnosis.computation import Statement
from ulprit.diagnosis.repro import number
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.contracts.by_products import BY_PRODUCTS
from ulprit.frontends.torch.experiments.source import call
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.verdicts import Kind

Namer = Callable[[torch.Tensor], str]
WRITTEN = "_new_"  # in the name of a written argument


@dataclass(frozen=True)
class Line:
    """Its code sets the variables that it `makes`, from those that it `uses`. No variable changes afterwards."""

    statement: Statement
    code: str
    uses: tuple[str, ...]
    makes: tuple[str, ...]
    elements: int  # of what it makes
    by_products: tuple[str, ...]  # of those, the ones that only its backward op gets to see

    def origin_of(self, name: str) -> str:
        _, is_written, argument = name.partition(WRITTEN)
        what = argument if is_written else "output"
        file, number = self.statement.line or ("", 0)
        return f"{what} from {self.statement.op}" + f" at {Path(file).name}:{number}" * bool(number)


class Draft:
    """A line whose call has not run yet. Each tensor that it makes or writes gets a name that begins with `stem`.

    What it writes is copied first. A back end may write a view in another way, so the copy of one is a view too.
    """

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        name_of: Namer,
        stem: str,
        is_autocast: bool = False,
        is_a_view: Callable[[torch.Tensor], bool] = lambda tensor: False,
    ):
        self.op, self._stem = name_of_function(function), stem
        self.made: dict[str, torch.Tensor] = {}
        names = {id(each): name_of(each) for each in tensors_in([args, kwargs])}
        self._uses, self._copies = tuple(dict.fromkeys(names.values())), list[str]()
        self.written: dict[str, torch.Tensor] = {}
        for argument, tensor in _written_by(function, args, kwargs):
            if tensor is not self.written.get(names[id(tensor)]):
                self.written[copy := f"{stem}{WRITTEN}{argument}"] = tensor
                self._copies.append(f"{copy} = {names[id(tensor)]}.clone(){'[...]' * is_a_view(tensor)}")
                names[id(tensor)] = copy
        self._names, base = names, describe_op(function).base if hooks.is_operator(function) else ""
        self._by_products = len(BY_PRODUCTS.get(base.removesuffix("_functional").removesuffix("_no_training"), ()))
        keywords = {name: self._spelled(each, is_a_place=name == "device") for name, each in kwargs.items()}
        given = [self._spelled(each, is_a_place=function is torch.Tensor.to) for each in args]
        may_be_autocast = is_autocast and "dtype" not in kwargs
        self._autocast_from = {each.dtype for each in tensors_in([args, kwargs]) if may_be_autocast}
        self._call = call(_code_of(self.op) if hooks.is_operator(function) else self.op, given, keywords)

    def finished(self, result: Any, line: tuple[str, int] | None) -> Line:
        code = f"{target} = {self._call}" if (target := self._target(result, self._stem)) != "_" else self._call
        returned = {id(each) for each in self.made.values()}
        self.made |= {name: each for name, each in self.written.items() if id(each) not in returned}
        elements = sum(each.shape.numel() for each in self.made.values())
        hidden = tuple(f"{self._stem}_{at}" for at in range(1, self._by_products + 1))
        casts = [f"{name} = {name}.to({each.dtype})" for name, each in self.made.items() if self._is_autocast(each)]
        code = "; ".join([*self._copies, code, *casts])
        return Line(Statement(self.op, line), code, self._uses, tuple(self.made), elements, hidden)

    def _is_autocast(self, result: torch.Tensor) -> bool:
        """Autocast also acts inside some kernels, whose results then have another dtype than on the CPU."""
        return bool(self._autocast_from) and result.is_floating_point() and result.dtype not in self._autocast_from

    def _target(self, result: Any, name: str) -> str:
        if isinstance(result, torch.Tensor):
            self.made[name] = result
            return name
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._target(each, f'{name}_{at}') for at, each in enumerate(result))}]"
        return "_"

    def _spelled(self, value: Any, is_a_place: bool = False) -> str:
        if isinstance(value, torch.Tensor):
            return self._names[id(value)]
        if isinstance(value, torch.device) or (is_a_place and isinstance(value, str)):
            return '"cpu"' if str(value).startswith("cpu") else "device"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self._spelled, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            return call("slice", [self._spelled(each) for each in (value.start, value.stop, value.step)], {})
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if type(value := value.item() if isinstance(value, np.generic) else value) in (bool, int, float, complex):
            return number(value)
        if value is None or value is Ellipsis or type(value) is str:
            return ascii(value)
        raise NoJudgement(f"it takes a {type(value).__name__}, which cannot be written down", Kind.NOT_OBSERVABLE)


def name_of_function(function: Any) -> str:
    """Like "aten.mm.default" or "torch.einsum"."""
    if hooks.is_operator(function):
        return str(function)
    if (name := torch.overrides.resolve_name(function)) is None:
        raise NoJudgement("it is none of PyTorch's public functions")
    return str(name if name.startswith("torch.") else f"torch.ops.{name}")


def _code_of(op: str) -> str:
    packet, _, overload = f"torch.ops.{op}".rpartition(".")
    return f'getattr({packet}, "{overload}")' if keyword.iskeyword(overload) else f"{packet}.{overload}"


def _written_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """With their arguments' names."""
    schema = describe_op(function) if hooks.is_operator(function) else None
    arguments = kwargs if schema is None else schema.bind(args, dict(kwargs))
    for name in ("out",) if schema is None else schema.written:
        for at, tensor in enumerate(tensors_in(arguments.get(name))):
            yield f"{name}{at or ''}", tensor
