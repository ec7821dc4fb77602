"""An entry of a tape as plain data, and its nodes from that."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.tape import Entry
from ulprit.frontends.torch.graphs.translation import nodes_of
from ulprit.frontends.torch.runtime.devices import HOST
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.judging.graph import Node
from ulprit.numerics.nested import map_leaves

NAMED = (torch.dtype, torch.layout, torch.memory_format)


def as_data(entry: Entry) -> list[Any]:
    own = map_leaves((*NAMED, torch.device), _by_name, [entry.args, entry.kwargs, entry.result])
    return [str(entry.op), *own]


def _by_name(value: Any) -> SimpleNamespace:
    return SimpleNamespace(name=None if isinstance(value, torch.device) else str(value).removeprefix("torch."))


def _named(value: SimpleNamespace) -> Any:
    if value.name is not None and not isinstance(vars(torch).get(value.name), NAMED):
        raise NoJudgement(f"this PyTorch has no {value.name}")
    return HOST if value.name is None else getattr(torch, value.name)


def nodes_of_a_call(call: list[Any]) -> list[Node]:
    namespace, name, overload = call[0].split(".")
    op = getattr(getattr(torch.ops.aten, name, None), overload, None) if namespace == "aten" else None
    if op is None or describe_op(op).rule is None:  # some others read or write files
        raise NoJudgement(f"this PyTorch or this ulprit does not know {call[0]}")
    args, kwargs, result = map_leaves(SimpleNamespace, _named, call[1:])
    return list(nodes_of(Entry(op, args, kwargs, result, {})))
