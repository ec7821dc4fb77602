"""Which of a function's products with a mask a compiler has turned into selections. Only true runs are used."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ulprit.judging.jitter.rewrites import Masks, Results, Selections, changed
from ulprit.numerics.ball import distance
from ulprit.numerics.formats import widen
from ulprit.numerics.noise import Model, Noise
from ulprit.rules.call import Output

MOST_PRODUCTS = 6  # chosen: each choice among them takes one run


@dataclass(frozen=True)
class Choice:
    nearest: Selections | None  # some products but not all, if there are several
    is_complete: bool  # no other choice is left that could explain the result


def some_selections(outputs: Sequence[Output], run: Callable[[Noise, Selections], Results]) -> Choice:
    """The choice that comes nearest to the outputs.

    Of too many products, only those are tried that change a result if they alone are selected, or alone spared.
    That counts as complete if the others change nothing but signs of zeros, as every padding mask does.
    """
    noise, nothing = Noise(Model(), 0), frozenset[Hashable]()
    none, every = run(noise, nothing), run(noise, Masks.ALL)
    hides_a_nan = dict(noise.masked_products)

    def matters(product: Hashable) -> bool:
        alone, others = run(noise, nothing | {product}), run(noise, frozenset(hides_a_nan) - {product})
        return any(map(np.any, [*changed(none, alone), *changed(every, others)]))

    tried = [each for each in hides_a_nan if len(hides_a_nan) <= MOST_PRODUCTS or matters(each)]
    if len(tried) > MOST_PRODUCTS:
        return Choice(None, is_complete=False)
    choices = [frozenset(each) for count in range(1, len(tried)) for each in combinations(tried, count)]
    nearest = min(choices, key=lambda each: _gap(outputs, run(noise, each)), default=None)
    return Choice(nearest, is_complete=not any(hides_a_nan[each] for each in hides_a_nan.keys() - tried))


def _gap(outputs: Sequence[Output], run: Results) -> float:
    """The sum of the elements' relative distances, each at most one."""
    pairs = [(got.value, own) for got, own in zip(outputs, run, strict=True) if own is not None]
    wide = [(widen(got), widen(own)) for got, own in pairs if got is not None and got.shape == own.shape]
    shares = [np.where((gap := distance(a, b)) == 0, 0, np.fmin(gap / (abs(a) + abs(b)), 1)) for a, b in wide]
    return float(sum(map(np.sum, shares)))
