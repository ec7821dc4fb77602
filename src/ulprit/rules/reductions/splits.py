"""Where reductions and scans can be cut into independent parts."""

from __future__ import annotations

from ulprit.numerics.sums import axes_of
from ulprit.rules.call import Call
from ulprit.rules.parts import Split, letters
from ulprit.rules.splits import Splitter, along, splits, streamed

splits("cumsum cumprod logcumsumexp _logcumsumexp cummax cummin")(along(1))
splits("_foreach_norm _foreach_powsum _foreach_max dist _is_all_true _is_any_true")(streamed)


def _reduction(position: int, streams: bool) -> Splitter:
    def splitter(call: Call) -> list[Split]:
        ndim, axes = call.args[0].ndim, call.args[position] if position < len(call.args) else call.options.get("dim")
        if axes is not None and not isinstance(axes, int | list):
            return []
        labels = letters(ndim, axes_of(ndim, axes))
        kept = [labels if getattr(each.value, "ndim", 0) == ndim else labels.replace(".", "") for each in call.outputs]
        return [Split([labels], kept, streams=streams, grain=2**20 if streams else 2**17)]

    return splitter


splits("sum mean nansum var var_mean std std_mean amax amin max.default min.default")(_reduction(1, streams=True))
splits("all any aminmax count_nonzero")(_reduction(1, streams=True))
splits("linalg_vector_norm norm linalg__powsum")(_reduction(2, streams=True))
splits("max.dim min.dim argmax argmin logsumexp prod")(_reduction(1, streams=False))
