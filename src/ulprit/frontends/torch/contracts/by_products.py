"""Results that only an op's own backward op gets to see. Some back ends leave them wrong, and never use them."""

from __future__ import annotations

import traceback
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime import hooks
from ulprit.judging.bounds.expectations import true_outputs
from ulprit.judging.judge import Judge
from ulprit.numerics.formats import Array
from ulprit.report.findings import Finding
from ulprit.rules.call import Call
from ulprit.rules.parts import fetched, size_of
from ulprit.session.session import Session
from ulprit.verdicts import Judgement

# An op's results after its first, under the names by which its backward op takes them.
BY_PRODUCTS = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), ("total_weight",)),
    **dict.fromkeys(("native_layer_norm", "native_group_norm"), ("mean", "rstd")),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit"), ("save_mean", "save_invstd")),
    "_fused_rms_norm": ("rstd",),
    "_weight_norm_interface": ("saved_norms",),
    "multilabel_margin_loss_forward": ("is_target",),
}
LARGEST_CALL = 2**24  # chosen: elements, since it is judged in one piece
MOST_FOLLOWED = 4096  # chosen: more than one training step makes


@dataclass
class WrongByProduct:
    """`findings` accuse the op that has made it."""

    name: str
    true: Array
    inputs: frozenset[int]  # digests of its op's. A back end may give every call the same wrong value
    findings: list[tuple[Session, Finding]] = field(default_factory=list)


class ByProducts:
    """They are known by their values: autograd hands its backward ops other tensors than the forward op has made."""

    def __init__(self) -> None:
        self._wrong: dict[tuple[str, int, frozenset[int]], WrongByProduct] = {}
        self._names: set[str] = set()

    def may_reach(self, names: Collection[str]) -> bool:
        """For an op whose arguments have these names."""
        return bool(self._names) and not self._names.isdisjoint(names)

    def sole_faults(self, observation: Observation) -> list[WrongByProduct]:
        """Of a call that is wrong. There are none unless all else is right, and the program cannot see them."""
        names, rule = BY_PRODUCTS.get(observation.schema.base), observation.schema.rule
        if names is None or rule is None or _is_called_directly(observation.schema.base):
            return []
        if size_of(call := observation.calls()[0]) > LARGEST_CALL:
            return []
        call = replace(fetched(call), rerun=None, signature=None)
        true, outputs, found = dict(true_outputs(call, rule)), list(call.outputs), {}
        inputs = _digests(call)
        for at, name in enumerate(names, 1):
            if (own := outputs[at].value) is not None and outputs[at].name in true:
                found[name, _digest(own), inputs] = WrongByProduct(name, true[outputs[at].name], inputs)
                outputs[at] = replace(outputs[at], value=true[outputs[at].name])
        if Judge().of_call(replace(call, outputs=tuple(outputs)), rule).problems:
            return []
        self._wrong = dict([*self._wrong.items(), *found.items()][-MOST_FOLLOWED:])
        self._names.update(names)
        return list(found.values())

    def reaching(self, observation: Observation) -> tuple[list[WrongByProduct], Judgement] | None:
        """Those that a call takes, and its judgement had it taken the true ones."""
        schema = observation.schema
        if schema.rule is None or not self.may_reach(schema.positional):
            return None
        call = observation.calls()[0]
        shared = _digests(call)
        taken = [
            self._likeliest(name, each, shared) if name in self._names and isinstance(each, np.ndarray) else None
            for name, each in zip(schema.positional, call.args, strict=True)
        ]
        if not any(taken):
            return None
        args = [own if wrong is None else wrong.true for wrong, own in zip(taken, call.args, strict=True)]
        mended = replace(call, args=tuple(args), rerun=None, signature=None)
        return list(filter(None, taken)), Judge().of_call(mended, schema.rule)

    def _likeliest(self, name: str, value: Array, shared: frozenset[int]) -> WrongByProduct | None:
        """A backward op takes most of its forward op's inputs too."""
        own = name, _digest(value)
        candidates = (each for key, each in reversed(self._wrong.items()) if key[:2] == own)
        return max(candidates, key=lambda each: len(each.inputs & shared), default=None)


def _digests(call: Call) -> frozenset[int]:
    return frozenset(_digest(each) for each in call.args if isinstance(each, np.ndarray))


def _digest(values: Array) -> int:
    return xxhash.xxh3_64_intdigest(values.tobytes())


def _is_called_directly(base: str) -> bool:
    """As by `torch.native_layer_norm`, which returns them."""
    return hooks.is_called_by_name() or any(base in frame.f_code.co_names for frame, _ in traceback.walk_stack(None))
