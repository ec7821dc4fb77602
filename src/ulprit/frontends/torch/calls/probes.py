"""Fused attention run again with the same draws, on inputs that are made on its device and show its dropout mask."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ulprit.containment.quiet import Silenced
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.snapshots import Snapshot, rebuild
from ulprit.frontends.torch.runtime.alignment import compact
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.random_state import RandomState
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, read, tensors_in, to_tensor
from ulprit.frontends.torch.runtime.transparency.calls import call_with_own_warnings
from ulprit.numerics.formats import Array
from ulprit.rules.attention.forms import FORMS, Form
from ulprit.rules.attention.masks import NOT_REPLAYED, Index, Patch
from ulprit.verdicts import Kind

ZEROS = ("g", "q", "k", "v", "out", "levels", "own_levels", "bias")
UNRECOVERED = "its dropout mask cannot be recovered"
OTHER_SEED = f"{UNRECOVERED}: it returned another seed or offset, so a thread has drawn or it leaves them unwritten"


@dataclass
class AttentionProber:
    """`before` has every argument by name, with snapshots for the program's tensors."""

    op: Op
    form: Form
    before: dict[str, Any]
    host: HostState
    state: RandomState

    @cached_property
    def _names(self) -> dict[str, str]:
        """By role."""
        return dict(zip(self.form.arguments.split(), describe_op(self.op).positional, strict=False))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {role: self.form.heads_first(self.before[self._names[role]].values).shape for role in "qkv"}

    @cached_property
    def _templates(self) -> dict[str, Snapshot]:
        """Of the arguments that are zeros in a probe, by name."""
        names = (self._names[role] for role in ZEROS if role in self._names)
        return {name: each for name in names if isinstance(each := self.before[name], Snapshot)}

    @cached_property
    def _others(self) -> dict[str, Any]:
        others = {name: each for name, each in self.before.items() if name not in self._templates}
        # The gradient of a bias shows nothing more, and is as large as all scores.
        asked = {"wanted": [True, True, True, False], "wants_dbias": False}
        fixed = {self._names[role]: value for role, value in asked.items() if role in self._names}
        return rebuild(others, {}, same_memory=True) | fixed | {"scale": None}

    def run(self, patches: Sequence[Patch], result: str, index: Index) -> Array:
        return np.array(read(self._heads_first(self._results(patches)[result])[index], keep=False))

    @cached_property
    def later(self) -> AttentionProber:
        return replace(self, state=self._called([])[1])

    def paired(self) -> tuple[AttentionProber, AttentionProber]:
        assert self.form.forward is not None
        base, _, overload = self.form.forward.partition(".")
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        # Both name their arguments alike.
        own = {"compute_log_sumexp": True, "return_debug_mask": False, **self.before}
        arguments = {name: own.get(name, default) for name, default in describe_op(op).defaults.items()}
        forward = replace(self, op=op, form=FORMS[self.form.forward], before=arguments)
        drawn = forward._results([])
        seeds = {self._names[role]: drawn[role] for role in ("seed", "offset")}
        return forward, replace(self, before=self.before | seeds)

    def _results(self, patches: Sequence[Patch]) -> dict[str, Any]:
        return self._called(patches)[0]

    def _called(self, patches: Sequence[Patch]) -> tuple[dict[str, Any], RandomState]:
        """Its results by role, and the state that it leaves."""
        try:
            arguments = self._others | {name: self._zeros(name) for name in self._templates}
            for patch in patches:
                _write(self._heads_first(arguments[self._names[patch.role]])[patch.index], patch.values)
            args = [arguments.pop(name) for name in describe_op(self.op).positional]
            with self.host.restored(), self.state.replayed(), Silenced():
                results = call_with_own_warnings(self.op, args, arguments)
                self.require_the_same_draws(args[0].dtype, results)
                return self.form.outputs(results), self.state.now()
        except RuntimeError as error:
            reason = f"{UNRECOVERED}, since a probe failed: {str(error).partition(chr(10))[0]}"
            raise NoJudgement(reason, Kind.INCONCLUSIVE) from error

    def require_the_same_draws(self, dtype: torch.dtype, results: Sequence[Any]) -> None:
        """Right after any run of its op, the program's included. A backward op is given its seed.

        The generator's state only counts the draws. If a thread draws in every run, the seed shows whether that
        came first. Otherwise it is left alone, since a kernel may not write it.
        """
        if self.form.is_backward:
            return
        if not self.state.ends_as_before((self.op, dtype)):
            raise NoJudgement(NOT_REPLAYED, Kind.INCONCLUSIVE)
        if sum(not isinstance(each, threading._DummyThread) for each in threading.enumerate()) < 2:
            return
        named = self.form.outputs(results)
        roles = self.form.of_its_draws(0 if (seed := named.get("seed")) is None else seed.numel())
        drawn = tuple(read(each).tobytes() for each in tensors_in([named.get(role) for role in roles]))
        if not self.state.gives_as_before((self.op, dtype, "seed"), drawn):
            raise NoJudgement(OTHER_SEED, Kind.INCONCLUSIVE)

    def _zeros(self, name: str) -> torch.Tensor:
        """A bias keeps its expanded axes and aligned rows. The others get room for a patch in every head."""
        like = self._templates[name]
        if name != self._names.get("bias"):
            return torch.zeros_like(like.tensor)
        layout, hides_nothing = compact(like.layout), like.tensor.dtype is torch.bool
        return like.tensor.new_full((layout.length,), hides_nothing).as_strided(layout.shape, layout.strides)

    def _heads_first(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if tensor.ndim == 4 else tensor[None]
        return tensor.transpose(1, 2) if self.form.is_length_first else tensor


def _write(place: torch.Tensor, values: Array) -> None:
    """It is read back, or a faulty copy would be blamed on attention."""
    values = np.broadcast_to(values, place.shape).astype(numpy_dtype(place.dtype))
    place.copy_(to_tensor(values).to(place.device))
    if not np.array_equal(read(place, keep=False), values):
        raise NoJudgement(
            f"{UNRECOVERED}, since its device did not copy a probe's inputs faithfully", Kind.INCONCLUSIVE
        )
