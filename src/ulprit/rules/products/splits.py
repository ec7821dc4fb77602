"""Where products can be cut into independent parts: into tiles of rows i by columns j, each with all of its terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ulprit.rules.call import Call, is_array
from ulprit.rules.parts import Cuts, Split, letters
from ulprit.rules.products.float8 import plain_scales, plain_scales_by_recipe
from ulprit.rules.products.grouped import groups_of_lines, refuse_block_scales
from ulprit.rules.products.quantised import OPAQUE, int4_steps, opaque_weights
from ulprit.rules.products.scales import recipe_of
from ulprit.rules.products.suspects import suspect_lines
from ulprit.rules.splits import splits

TILE = 512  # chosen: rows and columns of a product's part, so that widening its factors costs little beside the product
LARGEST_TILE = 9 * 2**20  # chosen: elements; caps the memory of a part with very long sums
BLOCK_SUMS = 2**20  # chosen: that a part keeps at once, where each block of terms is added up alone


def _tiles(args: Sequence[str], outputs: Sequence[str | None], terms: int, side: int = TILE, **more: Any) -> Split:
    grain = min(2 * side * terms + min(side**2, 2**9 * terms), LARGEST_TILE)
    return Split(args, outputs, grain=max(grain, 2**17), terms=max(terms, 2), **more)


@splits("mm bmm addmm baddbmm _int_mm _addmm_activation")
def _product(call: Call) -> list[Split]:
    has_addend = is_array(call.args[2]) if len(call.args) > 2 else False
    terms = call.args[has_addend].shape[-1]
    batch = "a" * (call.args[has_addend].ndim - 2)
    args = [f"{batch}ij"] * has_addend + [f"{batch}i.", f"{batch}.j"]
    suspects = None if "use_gelu" in call.options else partial(suspect_lines, has_addend=has_addend)
    return [_tiles(args, [f"{batch}ij"], terms, suspects=suspects)]


@splits("mv addmv")
def _matrix_by_vector(call: Call) -> list[Split]:
    return [Split(["i", "i.", ""][-len(call.args) :], ["i"], terms=max(call.args[-1].size, 2), grain=2**20)]


def _rows(ndim: int) -> str:
    """The letters of all axes but the last."""
    return letters(ndim - 2) + "i" if ndim > 1 else ""


def _suspect_rows(call: Call) -> list[Cuts]:
    x, weight, bias = call.args
    as_a_product = replace(call, args=(bias, x, weight.T), options={"beta": int(bias is not None)})
    return suspect_lines(as_a_product, has_addend=True) if x.ndim > 1 else []


@splits("linear")
def _linear(call: Call) -> list[Split]:
    x, weight = call.args[:2]
    rows = _rows(x.ndim)
    split = _tiles([f"{rows}.", "j.", f"{rows}j"], [f"{rows}j"], x.shape[-1], suspects=_suspect_rows)
    return [split] * (weight.ndim == 2)


@splits("linear_backward")
def _linear_gradients(call: Call) -> list[Split]:
    x, g, weight, wanted = call.args
    rows = _rows(x.ndim)
    by_row = _tiles(
        [f"{rows}k", f"{rows}.", "k"], [f"{rows}k", None, None], g.shape[-1], fixed={3: [True, False, False]}
    )
    by_weight = _tiles(["k", "j", "jk"], [None, "jk", None], math.prod(x.shape[:-1]), fixed={3: [False, True, False]})
    by_bias = Split(
        ["", "j"], [None, None, "j"], fixed={0: x[..., :1], 2: weight[:1], 3: [False, False, True]}, grain=2**20
    )
    return [
        split for split, asked in zip((by_row, by_weight, by_bias), wanted, strict=True) if asked and weight.ndim == 2
    ]


@splits("_weight_int8pack_mm")
def _int8_weights(call: Call) -> list[Split]:
    return [_tiles(["i.", "j.", "j"], ["ij"], call.args[0].shape[-1], TILE // 2)]


@splits("_weight_int4pack_mm_for_cpu")
def _int4_weights(call: Call) -> list[Split]:
    x, packed, group, scales_and_zeros = call.args
    got = call.outputs[0].value
    if got is None or got.shape != (len(x), len(packed)):
        return []
    steps = int4_steps(x, packed, group, scales_and_zeros, got)
    return [_tiles(["i.", ".j", "", "j."], ["ij"], x.shape[-1], TILE // 2, fixed={1: steps})]


splits(" ".join(OPAQUE))(opaque_weights)  # or a large call would be refused for its size, which is not the obstacle


def _side_for(blocks: int) -> int:
    return min(TILE, math.isqrt(BLOCK_SUMS // blocks))


@splits("_scaled_mm")
def _scaled_product(call: Call) -> list[Split]:
    rows, columns = plain_scales(*call.args[:4])
    args, terms = ["i.", ".j", "i.", ".j", "j"], call.args[0].shape[1]
    return [_tiles(args, ["ij"], terms, _side_for(rows.shape[1]), fixed={2: rows, 3: columns.T})]


@splits("_scaled_mm_v2")
def _scaled_product_by_recipe(call: Call) -> list[Split]:
    (rows, columns), terms = plain_scales_by_recipe(*call.args), call.args[0].shape[1]
    fixed = dict(enumerate([each for own in (rows, columns) for each in ([own], [recipe_of(own, terms)], [])], 2))
    args = ["i.", ".j", "i.", "", "", "j.", "", "", "j"]
    return [_tiles(args, ["ij"], terms, _side_for(rows.shape[1]), fixed=fixed)]


def _grouped(call: Call, scales: Sequence[int], ends_at: int) -> list[Split]:
    """`scales` are the positions of the rows' and the columns', if there are any."""
    a, b, ends = *call.args[:2], call.args[ends_at]
    batch, terms = "g" * (ends is None), a.shape[-1]
    labels = {0: f"{batch}i.", 1: f"{batch}.j"} | dict(zip(scales, (f"{batch}i", f"{batch}j"), strict=False))
    fixed: dict[int, Any] = {}
    for at, factor, lines in zip(scales, (a, b), (a.shape[-2], b.shape[-1]), strict=False):
        own = call.args[at][0] if isinstance(call.args[at], list) else call.args[at]
        refuse_block_scales(own)
        own = own.reshape(-1 if factor.ndim < max(a.ndim, b.ndim) else (-1, lines))
        fixed[at] = [own] if isinstance(call.args[at], list) else own
    if a.ndim != b.ndim:
        line, lines, groups = ("i", len(a), len(b)) if a.ndim == 2 else ("j", b.shape[1], len(a))
        labels[ends_at], fixed[ends_at] = f"{line}.", groups_of_lines(ends, lines)
    split = _tiles([labels.get(at, "") for at in range(len(call.args))], [f"{batch}ij"], terms, fixed=fixed)
    if a.ndim != b.ndim:
        # A part holds its share of every group's matrix, but widens only one at a time.
        return [replace(split, streams=True, grain=2 * terms * math.isqrt(2 * TILE**2 * groups) + 2 * TILE**2)]
    return [split if ends is None else replace(split, terms=max(terms // max(ends.size, 1), 2))]


splits("_grouped_mm")(partial(_grouped, scales=(), ends_at=2))
splits("_scaled_grouped_mm")(partial(_grouped, scales=(2, 3), ends_at=4))
splits("_scaled_grouped_mm_v2")(partial(_grouped, scales=(2, 5), ends_at=8))
