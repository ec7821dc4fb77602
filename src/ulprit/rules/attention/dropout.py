"""Dropout of attention weights: what a known mask does to them, and whether it is one of fair draws."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import FLOAT32, Array
from ulprit.rules.random.statistics import FALSE_ALARM
from ulprit.rules.rule import Property

# FlashAttention keeps a weight where a random byte is at most ⌊255·(1 − p)⌋, yet scales by 1/(1 − p).
RATE_STEP = 2.0**-8
TILE = 16  # chosen: rows and keys of a matrix unit's smallest tile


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
        """The test that its `visible` draws fail, if any: the share that is kept, by head, row, key or tile.

        A kernel that loses a row, a key or a tile looks as if it had dropped them, and only these shares show it.
        By Bernstein's inequality, n independent draws keep a share within √(2σ²L/n) + 2L/3n of their chance, except
        with probability α, where L = ln(2/α). That chance is within 2⁻⁸ of 1 − p, so σ² ≤ p(1 − p) + 2⁻⁸.
        Only draws of one head are taken to be independent. At p = 0.1 fewer than about 35 pass whatever they are.
        """
        if not self.kept.size:
            return []
        hits, odds, (rows, keys) = self.kept & visible, math.log(2 / FALSE_ALARM), visible.shape
        variance = self.rate * (1 - self.rate) + RATE_STEP
        groups = {"head": (rows, keys), "row": (1, keys), "key": (rows, 1), "tile": (TILE, TILE)}
        for name, lengths in groups.items():
            draws = _counts(visible, *lengths)
            some = np.maximum(draws, 1)
            shares = np.where(draws > 0, _counts(hits, *lengths) / some, 1 - self.rate)
            bound = np.sqrt(2 * variance * odds / some) + 2 * odds / (3 * some) + RATE_STEP
            if np.any(np.abs(shares - (1 - self.rate)) > bound):
                expected = Ball(np.full(shares.shape, 1 - self.rate), bound)
                return [Property(f"the share of each {name}'s weights that dropout keeps", shares, expected)]
        return []


def _counts(flags: Array, rows: int, keys: int) -> Array:
    """In each tile of that many rows and keys."""
    for axis, length in ((-1, keys), (-2, rows)):
        if length >= flags.shape[axis]:
            flags = flags.sum(axis, np.int64, keepdims=True)
        elif length > 1:
            flags = np.add.reduceat(flags, np.arange(0, flags.shape[axis], length), axis, np.int64)
    return flags
