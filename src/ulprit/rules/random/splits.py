"""Where random draws can be cut into independent parts."""

from __future__ import annotations

from functools import partial

from ulprit.rules.call import Call
from ulprit.rules.parts import Split, letters
from ulprit.rules.splits import same_for_all, splits, uniform

RANDOM_GRAIN = 2**22  # chosen: more draws than a test of their distribution reads

splits("uniform rand rand_like randn randn_like normal.default exponential _philox_uniform _philox_normal")(
    partial(uniform, grain=RANDOM_GRAIN)
)


@splits("bernoulli")
def _coin_flips(call: Call) -> list[Split]:
    return same_for_all(call, letters(call.args[0].ndim), grain=RANDOM_GRAIN)
