"""Which keys each query of an attention sees, however a side spells that."""

from __future__ import annotations

import numpy as np

from ulprit.judging.shadow.likeness import as_numbers, tamed
from ulprit.judging.shadow.program import Step, Term
from ulprit.judging.shadow.values import Stretch
from ulprit.numerics.formats import Array
from ulprit.numerics.spread import MASKING
from ulprit.rules import traits


def is_one_attention(stretch: Stretch) -> bool:
    """Or a part of one. In a longer stretch, another mask may be the least of the differences."""
    steps = [each for each in stretch.computing if not each.results[0].is_a_table]
    has_weights = any(
        each.is_given
        and len(each.shape) > 1
        and not each.is_a_table
        and not each.origin.is_an_argument
        and each.format
        and not _hides(stretch, each)
        for step in steps
        for each in step.inputs
    )
    return (
        not has_weights and sum(each.name in traits.SOFTMAXES or traits.is_attention(each.name) for each in steps) <= 1
    )


def _hides(stretch: Stretch, term: Term) -> bool:
    """Whether it has values far below all others, as a mask and masked scores do."""
    values = as_numbers(stretch.values[term])
    return bool(np.any((values.real <= 0.99 * MASKING) & (tamed(values) == 0)))


def visible(stretch: Stretch, other: Stretch) -> tuple[Step | None, Array] | None:
    """None unless it has an attention or a softmax over the keys, or one of the two ends in masked scores."""
    for step in reversed(stretch.computing):
        if traits.is_attention(step.name) and len(step.inputs) >= 3 and step.place.backward_of is None:
            return step, _of_attention(stretch, step)
        if step.name in traits.SOFTMAXES and (rank := len(step.results[0].shape)) > 1:
            seen = _seen(stretch.values[step.inputs[0]]) & (stretch.values[step.results[0]] > 0)
            return (step, seen) if step.args[1] % rank == rank - 1 else None
    if len(stretch.end.shape) > 1 and any(_hides(each, each.end) for each in (stretch, other)):
        return stretch.end.step, _seen(stretch.values[stretch.end])
    return None


def _seen(mask: Array) -> Array:
    return mask if mask.dtype == bool else np.asarray(as_numbers(mask).real > 0.99 * MASKING)


def _of_attention(stretch: Stretch, step: Step) -> Array:
    named = dict(zip(step.note.parameters, step.args, strict=False)) | step.options
    seen = np.ones((step.inputs[0].shape[-2], step.inputs[1].shape[-2]), bool)
    if named.get("is_causal"):
        seen = np.tril(seen)
    mask = next((each for name in ("attn_mask", "attn_bias") if isinstance(each := named.get(name), Term)), None)
    return seen if mask is None else np.asarray(seen & _seen(stretch.values[mask]))


def difference(own: Array, other: Array) -> str | None:
    """The first position that only one of them sees. With a cache, the queries are the last of the longer side's."""
    if own.shape[-1] != other.shape[-1] or own.shape[-2] != other.shape[-2]:
        return None
    own, other = (each.reshape(-1, *each.shape[-2:]) for each in (own, other))
    if max(len(own), len(other)) % min(len(own), len(other)):
        return None
    own, other = (np.repeat(each, max(len(own), len(other)) // len(each), 0) for each in (own, other))
    if not (places := np.argwhere(own != other)).size:
        return None
    first = places[np.lexsort(places.T[::-1][:2])[0]]
    here, there = ("visible", "masked") if own[tuple(first)] else ("masked", "visible")
    return f"position {first[2]} is {here} here and {there} there, seen from position {first[1]}"


def empty_row(own: Array, other: Array) -> str | None:
    """Where both have one beside other rows. A running maximum that begins at −∞ is no mask."""
    if own.shape[-2:] != other.shape[-2:] or any(each.any(-1).all() or not each.any() for each in (own, other)):
        return None
    return f"position {np.argwhere(~own.any(-1))[0][-1]} sees no position at all, as padding does"
