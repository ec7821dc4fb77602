"""One PyTorch call as torchax lowers it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.jax.listing import JaxComputation, library_code
from ulprit.frontends.torch.listings.listing import Listing
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import read
from ulprit.judging.graph import Graph
from ulprit.judging.judge import GraphRun
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind

DEVICE = "jax"
OVERFLOW = "its integers overflow 32 bits, which is wrong unless the program asked for int32 and not int64"


@dataclass
class Lowering(Listing):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.code, self.variables = library_code(), JaxComputation.variables

    def inputs_of(self, args: Sequence[Any]) -> list[Array]:
        return list(map(values_of, args))

    def _twin(self, inputs: Sequence[Array]) -> tuple[Graph, list[Array]]:
        """Unless JAX has 64 bits switched on, int32 also stands for the int64 that indices need on the CPU."""
        try:
            return super()._twin(inputs)
        except NoJudgement:
            if not any(each.dtype == np.int32 for each in inputs):
                raise
        return super()._twin(_in_64_bits(inputs))

    def ran(self, inputs: Sequence[Array], results: Sequence[Array | None], device: str) -> GraphRun:
        if any(each.dtype == np.int32 for each in inputs) and all(each.dtype.kind in "iub" for each in inputs):
            narrow, wide = (self._twin(each)[1] for each in (inputs, _in_64_bits(inputs)))
            if not all(np.array_equal(*pair, equal_nan=True) for pair in zip(narrow, wide, strict=True)):
                raise NoJudgement(OVERFLOW, Kind.INCONCLUSIVE)
        return super().ran(inputs, results, device)

    @contextmanager
    def _as_the_program(self) -> Iterator[None]:
        import torchax

        with hooks.with_only(torchax.default_env()):
            yield


def _in_64_bits(inputs: Sequence[Array]) -> list[Array]:
    return [each.astype(np.int64) if each.dtype == np.int32 else each for each in inputs]


def values_of(held: Any) -> Array:
    """Of a JAX array, a CPU tensor, or a view, which computes its values when asked."""
    if isinstance(held, torch.Tensor):
        return np.asarray(held.jax()) if hasattr(held, "jax") else read(held)
    return np.asarray(held)
