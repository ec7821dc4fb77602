"""The scales of a float8 factor, from each of PyTorch's layouts to one: a row for each line, a column for each block.

A line is a row of the first factor or a column of the second, and a block is a run of its terms. An axis of length one
stands for all lines or all terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import Array

BLOCK = 128  # terms that share a float32 scale, and lines too under the recipe 128x128
MICRO_BLOCK = 32  # terms that share a power of two in the OCP's microscaling formats
TILE_LINES, TILE_BLOCKS, TILE_BAND = 128, 4, 32  # of cuBLAS's layout for those powers


class Recipe(IntEnum):
    """As `torch.nn.functional.ScalingType` numbers them."""

    WHOLE_TENSOR = 0
    EACH_LINE = 1
    MICRO_BLOCKS = 3
    BLOCKS = 4
    SQUARES = 5


def _count(length: int, each: int) -> int:
    return -(-length // each)


def _require(is_known: bool) -> None:
    if not is_known:
        raise NoJudgement("scales in this layout are not supported")


def _unswizzled(scales: Array, lines: int, blocks: int) -> Array:
    """Tiles of 128 lines by 4 blocks follow each other, and in each, lines that are 32 apart are neighbours."""
    down, across = _count(lines, TILE_LINES), _count(blocks, TILE_BLOCKS)
    _require(scales.size == down * TILE_LINES * across * TILE_BLOCKS)
    tiles = scales.reshape(down, across, TILE_BAND, TILE_LINES // TILE_BAND, TILE_BLOCKS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(down * TILE_LINES, -1)[:lines, :blocks]


def by_recipe(
    scales: Sequence[Array], recipes: Sequence[int], swizzles: Sequence[int], lines: int, terms: int
) -> Array:
    """As the ops named v2 take them. Under 128x128 the blocks come first, padded to a multiple of four."""
    _require(len(scales) == len(recipes) == 1 and recipes[0] in list(Recipe))
    [own], [recipe], blocks = scales, recipes, _count(terms, BLOCK)
    if recipe == Recipe.MICRO_BLOCKS:
        if any(swizzles):
            return _unswizzled(own, lines, _count(terms, MICRO_BLOCK))
        _require(own.size == lines * _count(terms, MICRO_BLOCK))
        return own.reshape(lines, -1)
    if recipe == Recipe.SQUARES:
        _require(own.ndim == 2 and len(own) >= blocks and own.shape[1] == _count(lines, BLOCK))
        return np.repeat(own[:blocks].T, BLOCK, 0)[:lines]
    _require(own.shape in ((lines, blocks), (1, blocks)) if recipe == Recipe.BLOCKS else own.size in (1, lines))
    return own if recipe == Recipe.BLOCKS else own.reshape(-1, 1)


def recipe_of(scales: Array, terms: int) -> Recipe:
    """The one under which `by_recipe` leaves its own result as it is."""
    if scales.shape[1] == 1:
        return Recipe.EACH_LINE
    return Recipe.BLOCKS if scales.shape[1] == _count(terms, BLOCK) else Recipe.MICRO_BLOCKS


def by_shape(scales: Array, lines: int, terms: int) -> Array:
    """As `_scaled_mm` takes them for its first factor, and transposed for its second."""
    if scales.dtype != np.float32:
        raise NoJudgement("this op does not say in which vendor's layout its block scales are; _scaled_mm_v2 does")
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    _require(scales.shape[1] in (1, _count(terms, BLOCK)) and len(scales) in (1, lines, _count(lines, BLOCK)))
    return scales if len(scales) in (1, lines) else np.repeat(scales, BLOCK, 0)[:lines]
