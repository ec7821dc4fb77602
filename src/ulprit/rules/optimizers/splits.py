"""Where the gradient scaler's kernel can be cut into independent parts."""

from __future__ import annotations

from ulprit.rules.call import Call
from ulprit.rules.parts import Split, letters
from ulprit.rules.splits import splits


@splits("_amp_foreach_non_finite_check_and_unscale")
def _unscaling(call: Call) -> list[Split]:
    """Each gradient alone, and then the flag, for which all of them are read even in a sample."""
    grads = call.args[0]

    def alone(at: int) -> Split:
        labels, before, after = letters(grads[at].ndim), [None] * at, [None] * (len(grads) - at - 1)
        return Split([labels], [*before, labels, *after, None], fixed={0: [*before, grads[at], *after]})

    return [*map(alone, range(len(grads))), Split((), [None] * len(grads), streams=True)]
