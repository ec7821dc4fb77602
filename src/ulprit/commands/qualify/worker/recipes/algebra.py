"""Factorisations, solves and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fft, linalg

from ulprit.commands.qualify.worker.draw import Draw, Values
from ulprit.commands.qualify.worker.recipes.recipe import FLOATS, WIDE, Recipe

COMPLEX = ("complex64", "complex128")


def _matrices(d: Draw, most: int = 32) -> torch.Tensor:
    size = d.length(most)
    return d.tensor(*d.in_turn((), (3,)), size, size)


def _with_columns(d: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    a = _matrices(d, 96)
    return a, d.constant(*a.shape[:-1], 4)


def _cholesky(d: Draw) -> Any:
    a = d.values((d.length(128), 300), Values.NORMAL)
    return linalg.cholesky(d.tensor(len(a), len(a), values=a @ a.T), upper=d.in_turn(False, True))


def _substitute(d: Draw) -> Any:
    size = d.length(128)
    a = d.tensor(size, size, values=d.values((size, size), Values.NORMAL) / size + 2 * np.eye(size))
    upper, is_unit = d.in_turn(True, False, False), d.in_turn(True, False)
    return linalg.solve_triangular(a, d.constant(size, 4), upper=upper, unitriangular=is_unit)


def _tall(d: Draw) -> torch.Tensor:
    return d.tensor(d.length(1024), 8)


def _nearly_dependent(d: Draw) -> torch.Tensor:
    powers = np.vander(d.values((d.length(1024),), Values.POSITIVE), 6)
    return d.tensor(*powers.shape, values=powers)


def _unpack(d: Draw) -> Any:
    return torch.lu_unpack(
        d.tensor(5, 5), d.place(np.array([d.random.integers(at, 6) for at in range(1, 6)]), torch.int32)
    )


def _solver(name: str, call: Callable[[Draw], Any]) -> Recipe:
    """LAPACK and its likes promise nothing for NaN, not even to return."""
    return Recipe(name, call, WIDE, needs_finite_values=True)


RECIPES = [
    _solver("solve", lambda d: linalg.solve(*_with_columns(d))),
    _solver("inv", lambda d: linalg.inv(_matrices(d))),
    _solver("cholesky", _cholesky),
    _solver("solve_triangular", _substitute),
    _solver("eigh", lambda d: linalg.eigh(_matrices(d), d.in_turn("L", "U"))),
    _solver("svd", lambda d: linalg.svd(_matrices(d, 16), full_matrices=False)),
    _solver("lu_factor", lambda d: linalg.lu_factor(_tall(d))),
    _solver("qr", lambda d: linalg.qr(d.in_turn(_tall, _nearly_dependent)(d))),
    _solver("det", lambda d: linalg.det(d.tensor(8, 5, 5))),
    _solver("matrix_exp", lambda d: linalg.matrix_exp(d.tensor(6, 6, values=Values.NORMAL))),
    Recipe("lu_unpack", _unpack, FLOATS),
    Recipe("fft", lambda d: d.in_turn(fft.fft, fft.ifft, fft.fft, fft.fft2)(d.tensor(*d.shape())), COMPLEX),
    Recipe("rfft", lambda d: fft.rfft(d.tensor(*d.rows()), norm=d.in_turn("ortho", None)), WIDE),
    Recipe("irfft", lambda d: fft.irfft(d.tensor(*d.shape())), COMPLEX),
]
