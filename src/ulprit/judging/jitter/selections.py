"""Which of a function's products with a mask a compiler has turned into selections. Only true runs are used."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ulprit.judging.jitter.rewrites import Masks, Results, Selections, changed
from ulprit.numerics.ball import distance
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.noise import Model, Noise
from ulprit.rules.call import Output

MOST_PRODUCTS = 6  # chosen: each choice among them takes one run


@dataclass(frozen=True)
class Choice:
    """Some but not all products, if there are several. With too many to try, the elements that they change."""

    nearest: Selections | None = None
    open_elements: list[Array | bool] | None = None


def some_selections(outputs: Sequence[Output], run: Callable[[Noise, Selections], Results]) -> Choice:
    """The choice that comes nearest to the outputs.

    A product is left out only where there are too many, it changes nothing but signs of zeros, and neither selecting
    it alone nor sparing it alone changes a result. Every padding mask is of that kind.
    """
    noise, nothing = Noise(Model(), 0), frozenset[Hashable]()
    none, every = run(noise, nothing), run(noise, Masks.ALL)
    hides_infinities = dict(noise.masked_products)
    products, changes = list(hides_infinities), {}
    for each in products if len(products) > MOST_PRODUCTS else ():
        alone, others = run(noise, nothing | {each}), run(noise, frozenset(products) - {each})
        changes[each] = [a | b for a, b in zip(changed(none, alone), changed(every, others), strict=True)]
    if changes:
        products = [each for each in products if hides_infinities[each] or any(map(np.any, changes[each]))]
    if len(products) > MOST_PRODUCTS:
        return Choice(
            open_elements=[np.any(own, 0) for own in zip(changed(none, every), *changes.values(), strict=True)]
        )
    choices = [frozenset(each) for count in range(1, len(products)) for each in combinations(products, count)]
    return Choice(min(choices, key=lambda each: _gap(outputs, run(noise, each)), default=None))


def _gap(outputs: Sequence[Output], run: Results) -> float:
    """The sum of the elements' relative distances, each at most one."""
    pairs = [(got.value, own) for got, own in zip(outputs, run, strict=True) if own is not None]
    wide = [(widen(got), widen(own)) for got, own in pairs if got is not None and got.shape == own.shape]
    shares = [np.where((gap := distance(a, b)) == 0, 0, np.fmin(gap / (abs(a) + abs(b)), 1)) for a, b in wide]
    return float(sum(map(np.sum, shares)))
