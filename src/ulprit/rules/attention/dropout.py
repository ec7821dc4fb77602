"""Dropout of attention weights: what a known mask does to them, and whether it is one of fair draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import FLOAT32, Array
from ulprit.rules.random.statistics import FALSE_ALARM
from ulprit.rules.rule import Property
from ulprit.verdicts import Kind

# FlashAttention keeps a weight where a random byte is at most ⌊255·(1 − p)⌋, yet scales by 1/(1 − p).
RATE_STEP = 2.0**-8
TILE = 16  # chosen: rows and keys of a matrix unit's smallest tile
MOST_REDRAWS = 128  # chosen: enough for a single weight at p = 0.8
KEEPS_TOO_LITTLE = "its dropout keeps so few weights that a lost row or key cannot be told from a dropped one"


@dataclass(frozen=True)
class Dropout:
    """`kept` is [batch, heads, rows, keys], from that row and that key on."""

    rate: float
    kept: Array
    first_row: int = 0
    first_key: int = 0

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)

    @property
    def gain_error(self) -> float:
        """Relative. In float32, rounding p moves 1 − p by p/(1 − p) steps, and there are three more: −, / and ·."""
        return 2 * FLOAT32.u * (self.rate * self.gain + 3)

    def multipliers(self, batches: Array, heads: Array, rows: range, keys: range) -> Array:
        own_rows = slice(rows.start - self.first_row, rows.stop - self.first_row)
        own_keys = slice(keys.start - self.first_key, keys.stop - self.first_key)
        return np.asarray(self.kept[batches, heads, own_rows, own_keys] * self.gain)

    def unfair_shares(self, visible: Array) -> list[Property]:
        """The test that its `visible` draws fail, if any: the share that is kept, in all and by head, row, key or tile.

        By Bernstein's inequality, n independent draws keep a share within √(2σ²L/n) + 2L/3n of their chance, except
        with probability α, where L = ln(2/α). That chance is within 2⁻⁸ of 1 − p, so σ² ≤ p(1 − p) + 2⁻⁸.
        At p = 0.1, that is 0.05 for 3,000 draws and 0.012 for 100,000. Heads that share a mask may fail it.
        """
        if not self.kept.size:
            return []
        hits, odds = self.kept & visible, math.log(2 / FALSE_ALARM)
        variance = self.rate * (1 - self.rate) + RATE_STEP
        for name, draws, kept in _tallies(hits, visible):
            some = np.maximum(draws, 1)
            shares = np.where(draws > 0, kept / some, 1 - self.rate)
            bound = np.sqrt(2 * variance * odds / some) + 2 * odds / (3 * some) + RATE_STEP
            if np.any(np.abs(shares - (1 - self.rate)) > bound):
                expected = Ball(np.full(shares.shape, 1 - self.rate), bound)
                return [Property(f"the share that dropout keeps of {name}", shares, expected)]
        return []

    def lost_places(self, visible: Array, redrawn: Callable[[int, slice, slice], Array]) -> list[Property]:
        """The test that fails if a row, a key or a tile keeps no weight, however often its mask is drawn.

        A kernel that loses one looks as if it had dropped it. `redrawn` gives a part of the n-th later mask.
        A sound kernel drops m weights n times over with a chance of at most (p + 2⁻⁸)ᵐⁿ. Weights that are lost beside
        others of their row, key and tile that are not, show only in the shares.
        """
        heard, odds = self.kept & visible, math.log(FALSE_ALARM)
        for name, lengths in _groups(visible).items() if heard.size else ():
            draws, turns = _counts(visible, *lengths), 1
            while (silent := (draws > 0) & (_counts(heard, *lengths) == 0)).any():
                if (lost := silent & (draws * turns * math.log(self.rate + RATE_STEP) < odds)).any():
                    test = f"whether a {name} keeps no weight, because it is lost or the dropout mask never changes"
                    return [Property(test, lost.astype(np.int64), np.zeros(lost.shape, np.int64))]
                if turns > MOST_REDRAWS:
                    raise NoJudgement(KEEPS_TOO_LITTLE, Kind.INCONCLUSIVE)
                rows, keys = _around(silent.any((0, 1)), lengths, visible)
                heard[..., rows, keys] |= redrawn(turns, rows, keys) & visible[rows, keys]
                turns += 1
        return []


def _tallies(hits: Array, visible: Array) -> Iterator[tuple[str, Array, Array]]:
    """Of each kind of group: its name, and how many weights are drawn and kept."""
    for name, lengths in {"head": visible.shape, **_groups(visible)}.items():
        yield f"each {name}'s weights", _counts(visible, *lengths), _counts(hits, *lengths)
    draws = np.count_nonzero(visible) * math.prod(hits.shape[:2])
    yield "all weights, if heads draw independently", np.array([draws]), np.array([np.count_nonzero(hits)])


def _groups(visible: Array) -> dict[str, tuple[int, ...]]:
    """The rows and keys of each kind."""
    return {"row": (1, visible.shape[1]), "key": (visible.shape[0], 1), "tile": (TILE, TILE)}


def _around(groups: Array, lengths: tuple[int, ...], visible: Array) -> tuple[slice, slice]:
    """The rows and keys that hold all visible weights of the marked groups."""
    marked = groups[np.ix_(*(np.arange(size) // length for size, length in zip(visible.shape, lengths, strict=True)))]
    rows, keys = (np.flatnonzero((marked & visible).any(axis)).tolist() for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(keys[0], keys[-1] + 1)


def _counts(flags: Array, rows: int, keys: int) -> Array:
    """In each tile of that many rows and keys."""
    for axis, length in ((-1, keys), (-2, rows)):
        if length >= flags.shape[axis]:
            flags = flags.sum(axis, np.int64, keepdims=True)
        elif length > 1:
            flags = np.add.reduceat(flags, np.arange(0, flags.shape[axis], length), axis, np.int64)
    return flags
