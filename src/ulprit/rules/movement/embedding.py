"""Embedding tables: lookups, bags, their gradients and renormalisation."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, ball, where
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import contract
from ulprit.rules.movement.conversion import native, require_shape, same
from ulprit.rules.movement.groups import Groups, Targets, Updated
from ulprit.rules.reductions.norms import renorm
from ulprit.rules.rule import Expected, Outputs, Witness, rule
from ulprit.verdicts import Kind

FIRST_IS_SUMMED = Witness(factors=(0,))


class Mode(IntEnum):
    SUM = 0
    MEAN = 1
    MAX = 2


@rule("embedding")
def embedding(table: Array, indices: Array, *gradient_options: object) -> Array:
    return np.asarray(table[indices])


def _table_gradient(rows: Ball, words: Array, length: int, padding: int, by_frequency: bool, got: Array) -> Updated:
    kept = words != padding
    if not kept.all():
        rows, words = rows[kept], words[kept]
    zeros = np.broadcast_to(np.zeros((), got.dtype), (length, rows.shape[1]))
    if not rows.size:
        return zeros
    targets = Targets(zeros.shape, (0,), (words,))
    if by_frequency:
        rows = rows / targets.groups.sizes(2)[targets.groups.labels]
    return targets.updated(zeros, targets.groups.total(rows), got)


@rule("embedding_dense_backward", witness=FIRST_IS_SUMMED)
def embedding_backward(
    grad: Ball, indices: Array, length: int, padding: int, by_frequency: bool, *, got: Outputs
) -> Updated:
    rows = grad.reshape([indices.size, grad.shape[-1]])
    return _table_gradient(rows, indices.ravel(), length, padding, by_frequency, got[0])


@rule("embedding_renorm")
def embedding_renorm(table: Array, indices: Array, limit: float, order: float, *, got: Outputs) -> Updated:
    if not (table.size and indices.size):
        return table
    targets = Targets(table.shape, (0,), (indices.ravel(),))
    return targets.updated(table, renorm(ball(targets.touched(table)), order, 0, limit), got[0])


def _bags_of(indices: Array, offsets: Array) -> Array:
    return np.asarray(np.searchsorted(offsets, np.arange(indices.size), "right") - 1)


@rule("_embedding_bag", witness=FIRST_IS_SUMMED)
def embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    has_last_offset: bool,
    padding: int,
    *,
    got: Outputs,
) -> list[Expected]:
    """The bags, then each word's bag, the bags' sizes and the maxima's words.

    Devices differ in which of the last three they fill, and in their lengths. Each is checked where it is
    there and the gradient needs it. Words after a last offset may or may not count towards the last bag.
    """
    words, count = indices.ravel(), offsets.size - has_last_offset
    labels = _bags_of(indices, offsets[:count])
    kept = (words != padding) & (labels >= 0)
    groups, rows = Groups(labels[kept], count), table[words[kept]]
    sizes = groups.sizes(2)
    bags: Ball | Array
    if mode == Mode.MAX:
        bags = groups.fold(np.maximum, native(rows), 0)
    else:
        bags = groups.total(ball(rows) if weights is None else ball(rows) * weights.reshape(-1, 1)[kept])
        bags = bags / np.maximum(sizes, 1) if mode == Mode.MEAN else bags
    if has_last_offset and offsets[-1] != words.size:
        return [ball(bags).unbounded(np.arange(count)[:, None] == count - 1)]
    if len(got) == 1 or not bags.size:
        return [bags]
    expected: list[Expected] = [bags, None, None, None]
    if got[1].shape == labels.shape:
        expected[1] = np.where(kept, labels, got[1])
    if mode != Mode.SUM and got[2].shape in ((count,), offsets.shape):
        expected[2] = np.concatenate([sizes[:, 0], got[2][count:]])
    if mode == Mode.MAX and got[3].shape == bags.shape:
        expected[3] = _winners(groups, words[kept], native(rows), got[0], got[3])
    return expected


def _winners(groups: Groups, words: Array, rows: Array, maxima: Array, got: Array) -> Array:
    """Any word of the bag that has the returned value."""
    require_shape(maxima, got.shape)
    is_winner = same(rows, native(maxima)[groups.labels])
    valid = groups.add_up(is_winner & (got[groups.labels] == words[:, None])) > 0
    some_winner = groups.fold(np.maximum, np.where(is_winner, words[:, None], -1), -1)
    return np.where(valid | (some_winner < 0), got, some_winner)


@rule("_embedding_bag_forward_only", witness=FIRST_IS_SUMMED)
def embedding_bag_without_gradient(*args: Any, got: Outputs) -> list[Expected]:
    return embedding_bag(*args, got=got[:1])


def _gradient_rows(indices: Array, offsets: Array, labels: Array, grad: Ball) -> Array:
    """Each word's bag. Kernels that have no use for the list leave it empty."""
    labels = labels if labels.size else _bags_of(indices, offsets)
    if np.any((labels < 0) | (labels >= grad.shape[0])):
        raise NoJudgement("the gradient of words that belong to no bag is unspecified", Kind.INCONCLUSIVE)
    return labels


@rule("_embedding_bag_dense_backward", witness=FIRST_IS_SUMMED)
def embedding_bag_dense_backward(
    grad: Ball,
    indices: Array,
    labels: Array,
    sizes: Array,
    winners: Array,
    length: int,
    by_frequency: bool,
    mode: int,
    weights: Ball | None,
    padding: int,
    *,
    got: Outputs,
) -> Updated:
    if mode == Mode.MAX:
        bags, features = np.nonzero(np.broadcast_to(sizes[: grad.shape[0], None] > 0, grad.shape))
        zeros = np.broadcast_to(np.zeros((), got[0].dtype), (length, grad.shape[1]))
        targets = Targets(zeros.shape, (0, 1), (winners[bags, features], features))
        return targets.updated(zeros, targets.groups.total(grad[bags, features]), got[0]) if bags.size else zeros
    rows = grad[labels] if weights is None else grad[labels] * weights.reshape([labels.size, 1])
    if mode == Mode.MEAN:
        rows = rows / np.maximum(sizes[labels, None], 1)
    return _table_gradient(rows, indices.ravel(), length, padding, by_frequency, got[0])


@rule("_embedding_bag_backward", witness=FIRST_IS_SUMMED)
def embedding_bag_backward(
    grad: Ball,
    indices: Array,
    offsets: Array,
    labels: Array,
    sizes: Array,
    winners: Array,
    length: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Ball | None,
    padding: int,
    *,
    got: Outputs,
) -> Updated:
    labels = labels if mode == Mode.MAX else _gradient_rows(indices, offsets, labels, grad)
    return embedding_bag_dense_backward(
        grad, indices, labels, sizes, winners, length, by_frequency, mode, weights, padding, got=got
    )


@rule("_embedding_bag_per_sample_weights_backward", witness=Witness(factors=(0, 1)))
def embedding_bag_weights_backward(
    grad: Ball, table: Array, indices: Array, offsets: Array, labels: Array, mode: int, padding: int
) -> Ball:
    rows = grad[_gradient_rows(indices, offsets, labels, grad)]
    products = contract(lambda a, b: np.einsum("ij,ij->i", a, b), rows, table[indices], table.shape[1])
    return where(indices == padding, 0.0, products)
