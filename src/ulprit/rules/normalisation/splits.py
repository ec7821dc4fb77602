"""Where softmaxes and normalisation layers can be cut into independent parts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulprit.rules.call import Call, is_array
from ulprit.rules.parts import Split, letters
from ulprit.rules.splits import along, places, splits, streamed

splits("_softmax _log_softmax _safe_softmax")(along(1))
splits("_softmax_backward_data _log_softmax_backward_data")(along(2))
splits("batch_norm_gather_stats batch_norm_gather_stats_with_counts")(streamed)  # they never read the data


@splits("native_layer_norm _fused_rms_norm")
def _layer_norm(call: Call) -> list[Split]:
    labels = letters(call.args[0].ndim, range(-len(call.args[1]), 0))
    return [Split([labels], [labels] * len(call.outputs))]


@splits("native_layer_norm_backward _fused_rms_norm_backward")
def _layer_norm_gradients(call: Call) -> list[Split]:
    """Layer norm has two statistics and two parameters, and RMS norm one of each."""
    ndim, normalised, wanted, last = call.args[0].ndim, len(call.args[2]), call.args[-1], len(call.args) - 1
    rows, columns, count = letters(ndim, range(-normalised, 0)), letters(normalised), len(wanted) - 1
    by_row = Split([rows, rows, "", *[rows] * count], [rows, *[None] * count], fixed={last: [True, *[False] * count]})
    by_column = Split(
        [columns, columns, columns, *[""] * count, *[columns] * count],
        [None, *[columns] * count],
        fixed={last: [False, *wanted[1:]]},
        grain=2**20,
        streams=True,
    )
    return [by_row] * wanted[0] + [by_column] * any(wanted[1:])


def _channels(values: Sequence[object], batch: str = "") -> list[str]:
    def labels(value: object) -> str:
        is_data = is_array(value) and value.dtype != np.uint8
        return batch + "c" + "." * (np.ndim(value) - 2) if is_data else ""  # type: ignore[arg-type]

    return [labels(each) for each in values]


@splits(
    "native_batch_norm miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "cudnn_batch_norm native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward "
    "_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats _batch_norm_no_update "
    "_batch_norm_with_update _batch_norm_with_update_functional batch_norm_backward "
    "batch_norm_update_stats batch_norm_stats batch_norm_backward_reduce"
)
def _by_channel(call: Call) -> list[Split]:
    return [Split(_channels(call.args), _channels([each.value for each in call.outputs]), streams=True)]


@splits("batch_norm_elemt batch_norm_backward_elemt")
def _by_channel_and_image(call: Call) -> list[Split]:
    """An eighth argument has a count for each process."""
    return [Split(_channels(call.args[:7], "n"), _channels([call.outputs[0].value], "n"))]


@splits("native_group_norm")
def _group_norm(call: Call) -> list[Split]:
    """A part may begin within a group, so it gets all of the data, and the places that are its own."""
    x = call.args[0]
    space, own = "." * (x.ndim - 2), {3: places(x.shape[0]), 4: places(x.shape[1])}
    return [
        Split(["", "", "", "n", "c"], [f"nc{space}", None, None], fixed=own, grain=2**19, streams=True),
        Split([f"n.{space}", "", "", "n"], [None, "n.", "n."], grain=2**19, streams=True),
    ]


@splits("native_group_norm_backward")
def _group_norm_gradients(call: Call) -> list[Split]:
    x, wanted = call.args[1], call.args[9]
    space, images, channels = "." * (x.ndim - 2), places(x.shape[0]), places(x.shape[1])
    own = {5: images, 6: channels, 9: [True, False, False]}
    by_place = Split([*[""] * 5, "n", "c"], [f"nc{space}", None, None], fixed=own, grain=2**19, streams=True)
    # Given its group's statistics, each channel is a group of its own.
    shape, repeats = (x.shape[0], call.args[8]), x.shape[1] // call.args[8]
    mean, rstd = (np.repeat(each.reshape(shape), repeats, 1) for each in call.args[2:4])
    by_channel = Split(
        [f"c{space}", f"c{space}", "c", "c", "c", "", "c", "", "c"],
        [None, "c", "c"],
        fixed={2: mean, 3: rstd, 8: x.shape[1], 9: [False, *wanted[1:]]},
        grain=2**20,
        streams=True,
    )
    return [by_place] * wanted[0] + [by_channel] * any(wanted[1:])
