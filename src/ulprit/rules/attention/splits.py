"""Where attention can be cut into independent parts.

The letters are b for the batch, h for the heads of keys, H for their groups of query heads, i for the queries and j for
the keys. Inputs are cut only along the first three, and the rule reads the rows and keys that a part needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ulprit.rules.attention.definition import FEWEST_ROWS, MOST_KEYS
from ulprit.rules.attention.forms import FORMS, Form
from ulprit.rules.attention.fused import QUANTIZED
from ulprit.rules.attention.sequences import wanted_gradients
from ulprit.rules.attention.transformer import BLOCK_ELEMENTS, PADDING_MASK
from ulprit.rules.call import Call, arrays_in, is_array
from ulprit.rules.parts import WIDE_BYTES, Split, Tiling
from ulprit.rules.splits import splits

PART_SCORES = 2**19  # chosen: a part then takes about a twentieth of a second
FEWEST_LINES = 16  # chosen: rows or keys of each head in a part, however many heads have to stay together
# Measured: the time of one score, in the units of `Division.work`. A backward op takes twice as long.
SCORE_WORK = 6
TEMPORARIES = 16  # measured: arrays of a block's size that exist at one time
MASKS = 6  # bytes for each draw: three masks of a backward op, and three temporaries
JITTERED_WORK = 16  # measured: the time of a layer's score or hidden value in all of its runs, in the same units
FEWEST_POSITIONS = 32  # chosen: of a layer's part, each of which projects all keys and values again


@dataclass(frozen=True)
class _Fused:
    form: Form
    call: Call

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        return self.form.inputs(self.call.args)

    def _shape(self, array: Any) -> tuple[int, ...]:
        """The last four axes, with the heads first."""
        batch, second, third, size = (1, 1, *array.shape)[-4:]
        return (batch, third, second, size) if self.form.is_length_first else (batch, second, third, size)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        (batch, heads, queries, _), (_, shared, keys, _) = (self._shape(self._inputs[role]) for role in "qk")
        # cuDNN's values may have other groups than its keys.
        return {
            "b": batch,
            "h": math.gcd(shared, self._shape(self._inputs["v"])[1]),
            "H": heads,
            "i": queries,
            "j": keys,
        }

    def _labels(self, role: str, value: Any) -> str:
        if not is_array(value) or not value.size:
            return ""
        if role == "levels":  # they stay whole along the rows, where they may be padded
            batch = "b" if self._inputs["q_starts"] is None else "." * (value.ndim > 2)
            return f"{batch}H".ljust(value.ndim, ".")
        if role in ("bias", "dbias"):
            return "bH.." if role == "bias" else "bHij"
        heads = {"k": "K", "dk": "K", "v": "V", "dv": "V", "q": "H", "dq": "H", "g": "H", "out": "H"}.get(role)
        lines = {"dk": "j", "dv": "j", "dq": "i", "out": "." if self.form.is_backward else "i"}.get(role, ".")
        return "" if heads is None else f"b{lines}{heads}." if self.form.is_length_first else f"b{heads}{lines}."

    def _has_the_usual_shapes(self) -> bool:
        """Otherwise the rule gets to see all of it."""
        q, k, v = (self._inputs[role] for role in "qkv")
        if min(q.ndim, k.ndim, v.ndim) < 3 or not (q.size and k.size and v.size):
            return False
        like = {"out": (*q.shape[:-1], v.shape[-1]), "dq": q.shape, "dk": k.shape, "dv": v.shape}
        results = self.form.outputs([each.value for each in self.call.outputs])
        levels = (self._inputs if self.form.is_backward else results).get("levels")
        if levels is not None and levels.size:
            heads = self._shape(q)[:2] if self._inputs["q_starts"] is None else (self._sizes["H"],)
            if levels.shape[: 1 + (levels.ndim > 2)][-len(heads) :] != heads:
                return False
        if wanted_gradients(self._inputs)[3]:
            like["dbias"] = self._inputs["bias"].shape
        are_alike = all(results.get(role) is None or results[role].shape == shape for role, shape in like.items())
        return are_alike and q.shape[:-3] == k.shape[:-3] == v.shape[:-3] and self._sizes["H"] % self._sizes["h"] == 0

    def splits(self) -> list[Split]:
        if not self._has_the_usual_shapes():
            return []
        if not self.form.is_backward:
            return [self._split(self.form.results.split(), "bhi")]
        wanted = [
            role for role, each in zip(("dq", "dk", "dv", "dbias"), wanted_gradients(self._inputs), strict=True) if each
        ]
        # The gradient of a bias is a sum over the axes that it lacks, so those stay whole.
        shape = (1, 1, 1, *self._inputs["bias"].shape)[-4:] if "dbias" in wanted else ()
        summed = {
            label for label, size in zip("bhij", shape, strict=False) if size < self._sizes[label.replace("h", "H")]
        }
        is_short = self._scores({"b": 1, "h": 1}) <= 2 * PART_SCORES  # twice the parts would take longer
        found: dict[str, list[str]] = {}
        for role in wanted:
            axes = "bh" if is_short else "bhj" if role in ("dk", "dv") else "bhi"
            if role == "dbias" and summed & set(axes):
                axes = "".join(label for label in "bhij" if label not in summed)
            found.setdefault(axes, []).append(role)
        return [self._split(roles, axes) for axes, roles in found.items()]

    @cached_property
    def _packed_scores(self) -> int | None:
        """Of one head."""
        starts = [self._inputs[role] for role in ("q_starts", "k_starts")]
        if any(each is None for each in starts) or starts[0].size != starts[1].size:
            return None
        return int(np.diff(starts[0].astype(np.int64)) @ np.diff(starts[1].astype(np.int64)))

    def _scores(self, lengths: dict[str, int]) -> int:
        """Of a part with these lengths. Packed sequences count with their average."""
        sizes, own = self._sizes, self._sizes | lengths
        dense = math.prod(self._inputs["q"].shape[:-4]) * math.prod(own[label] for label in "bhij")
        scores = dense * (sizes["H"] // sizes["h"])
        return scores if self._packed_scores is None else scores * self._packed_scores // (sizes["i"] * sizes["j"])

    def _split(self, results: Sequence[str], axes: str) -> Split:
        """For those results, cut along those axes from the outermost on."""
        sizes, form, group = self._sizes, self.form, self._sizes["H"] // self._sizes["h"]
        fewest = {} if "dbias" in results else dict.fromkeys("ij", max(FEWEST_ROWS // group, FEWEST_LINES))
        lengths = {label: sizes[label] for label in axes}
        for label in axes:
            share = lengths[label] * PART_SCORES // max(self._scores(lengths), 1)
            lengths[label] = min(max(share, fewest.get(label, 1)), sizes[label])
        counts = {role.upper(): self._shape(self._inputs[role])[1] // sizes["h"] for role in "kv"} | {"H": group}
        tiling = Tiling(
            {label: sizes[label] for label in axes},
            lengths,
            max(self._scores({}) * SCORE_WORK * (1 + form.is_backward), 1),
            self._bytes(results, lengths),
            {label: ("h", count) for label, count in counts.items()},
        )
        args = [self._labels(*pair) for pair in zip(form.arguments.split(), self.call.args, strict=False)]
        got = form.outputs([each.value for each in self.call.outputs])
        outputs = [self._labels(role, each) if role in results else None for role, each in got.items()]
        if not form.is_backward:  # the others are not judged, and may be as large as all scores
            outputs = [each if role in ("out", "levels") else None for role, each in zip(got, outputs, strict=True)]
        return Split(args, outputs + [None] * (len(self.call.outputs) - len(outputs)), "bH..", tiling=tiling)

    def _bytes(self, results: Sequence[str], lengths: dict[str, int]) -> int:
        own, size = self._sizes | lengths, max(self._shape(self._inputs[role])[3] for role in "kv")
        heads = own["b"] * own["h"] * (self._sizes["H"] // self._sizes["h"])
        lines = {"out": own["i"] * size, "dq": own["i"] * size, "dk": own["j"] * size, "dv": own["j"] * size}
        elements = heads * sum(lines.get(role, own["i"] * own["j"] * (role == "dbias")) for role in results)
        keys = min(self._sizes["j"], MOST_KEYS)
        block = 8 * keys * (TEMPORARIES * FEWEST_ROWS + TEMPORARIES // 2 * size)
        return 2 * WIDE_BYTES * elements + block + MASKS * self._scores(lengths) * bool(self._inputs["rate"])


def _fused(form: Form, call: Call) -> list[Split]:
    return _Fused(form, call).splits()


for _op, _form in FORMS.items():
    splits(_op)(partial(_fused, _form))


@splits(" ".join(QUANTIZED))
def _refused(call: Call) -> list[Split]:
    """Nothing is read, so that the rule gets to give its reason at any size."""
    return [Split((), [None] * len(call.outputs), streams=True)]


@splits("_transform_bias_rescale_qkv")
def _heads(call: Call) -> list[Split]:
    return [Split(["bi."], ["b.i."] * 3)] * (call.args[0].ndim == 3)


def _layer(call: Call, sources: int, heads: int, at: int, mask_type: int | None, outputs: list[str]) -> list[Split]:
    """By sequence and by query. The mask is the argument `at`."""
    x, mask, result = call.args[0], call.args[at], call.outputs[0].value
    if x.ndim != 3 or not x.size or result is None or result.shape != x.shape:
        return []
    (batch, length, width), weights = x.shape, sum(each.size for each in arrays_in(call.args[sources:at]))
    by_row = heads * length + weights // width  # scores and hidden values
    rows = min(max(BLOCK_ELEMENTS // by_row, FEWEST_POSITIONS), length)
    lengths = {"b": max(BLOCK_ELEMENTS // (by_row * length), 1), "i": rows}
    # chosen: a weight and its square in float64, a matrix at a time.
    memory = 12 * weights + WIDE_BYTES * min(lengths["b"], batch) * (rows * by_row + length * width)
    tiling = Tiling({"b": batch, "i": length}, lengths, batch * length * by_row * JITTERED_WORK, memory)
    is_by_sequence = mask is not None and mask.ndim == 2 and mask_type == PADDING_MASK
    args = [*["b.."] * sources, *[""] * (at - sources), "b." if is_by_sequence else "b..."]
    return [Split(args, outputs, tiling=tiling)]


@splits("_native_multi_head_attention")
def _multi_head(call: Call) -> list[Split]:
    gives_weights, averages, mask_type = call.args[10:]
    return _layer(call, 3, call.args[4], 9, mask_type, ["bi.", ("bi." if averages else "b.i.") * gives_weights])


@splits("_transformer_encoder_layer_fwd")
def _encoder(call: Call) -> list[Split]:
    return _layer(call, 1, call.args[2], 18, call.args[19], ["bi."])
