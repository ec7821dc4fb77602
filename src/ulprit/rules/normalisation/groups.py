"""Group normalisation. Arrays are viewed as (batch, group, channel, rest).

A part of a large call gets all of the data, and its own `places` instead of the batch's size and the channels' count.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulprit.numerics.arithmetic import shortcut
from ulprit.numerics.ball import Ball, ball
from ulprit.numerics.formats import FLOAT16, Array
from ulprit.rules.normalisation.standardise import Backward, gradients, inverse_deviation, saved, shaped, standardised
from ulprit.rules.reductions.moments import moments
from ulprit.rules.rule import Expected, Outputs, Witness, rule
from ulprit.rules.splits import span_of

WITHIN = (2, 3)  # the axes of one group
NARROW_EPS = "its eps is rounded to float16, which keeps few bits or none of so small a number"  # as in CUDA's kernel


@dataclass(frozen=True)
class _Region:
    """The images and channels to be judged, and the groups in which those lie."""

    images: slice
    channels: slice
    width: int  # channels in a group
    area: int

    @property
    def groups(self) -> slice:
        return slice(self.channels.start // self.width, -(-self.channels.stop // self.width))

    def in_groups(self, x: Array) -> Array:
        """Of data, or of a row that stands for all images."""
        part = x[:, self.groups.start * self.width : self.groups.stop * self.width]
        return part.reshape(len(x), self.groups.stop - self.groups.start, self.width, -1)

    def own(self, x: Array) -> Array:
        part = x[self.images, self.channels]
        return part.reshape(*part.shape[:2], 1, self.area)

    def of_each_channel(self, statistic: Ball) -> Ball:
        return statistic[:, np.arange(self.channels.start, self.channels.stop) // self.width - self.groups.start]

    def parameter(self, values: Array | None) -> Ball | None:
        return None if values is None else shaped(values.reshape(-1)[self.channels], (-1, 1, 1))

    def shape_in(self, x: Array) -> tuple[int, ...]:
        return x[self.images, self.channels].shape


@rule("native_group_norm")
def group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int | Array,
    channels: int | Array,
    area: int,
    groups: int,
    eps: float,
    *,
    got: Outputs,
) -> list[Expected]:
    if not x.size:
        return [x, None, None]
    if x.dtype == np.float16 and 0 < eps < FLOAT16.smallest_normal and shortcut(NARROW_EPS):
        eps = float(np.float16(eps))
    region = _Region(span_of(batch), span_of(channels), x.shape[1] // groups, area)
    found = moments(region.in_groups(x[region.images]), WITHIN)
    rstd, y = inverse_deviation(found.variance(), eps), None
    if got[0] is not None:
        statistics = region.of_each_channel(found.mean), region.of_each_channel(rstd)
        y = standardised(region.own(x), *statistics, region.parameter(weight), region.parameter(bias))
        y = y.reshape(region.shape_in(x))
    return [y, saved(found.mean, got[1], x.size), saved(rstd, got[2], x.size)]


@rule("native_group_norm_backward", witness=Witness(factors=(0,), addends=(1, 3, 4), zeros=(2,)))
def group_norm_backward(
    g: Array,
    x: Array,
    mean: Ball,
    rstd: Ball,
    weight: Array | None,
    batch: int | Array,
    channels: int | Array,
    area: int,
    groups: int,
    wanted: Sequence[bool],
    *,
    got: Outputs,
) -> list[Expected]:
    if not x.size:
        nothing = Ball(np.zeros(x.shape[1]))
        return [x if wanted[0] else None, *(nothing if asked else None for asked in wanted[1:])]
    region = _Region(span_of(batch), span_of(channels), x.shape[1] // groups, area)
    mean, rstd = (each.reshape((len(x), groups, 1, 1))[region.images, region.groups] for each in (mean, rstd))
    whole = Backward(region.in_groups(g[region.images]), region.in_groups(x[region.images]), mean, rstd)
    of_input = None
    if wanted[0]:
        scale = None if weight is None or not weight.size else ball(region.in_groups(weight.reshape(1, -1)))
        sums = (each / (region.width * area) for each in (whole.total(WITHIN, scale), whole.projection(WITHIN, scale)))
        own = Backward(region.own(g), region.own(x), region.of_each_channel(mean), region.of_each_channel(rstd))
        shift, projection = map(region.of_each_channel, sums)
        of_input = own.without(shift, projection, region.parameter(weight)).reshape(region.shape_in(x))
    of_weight = whole.projection((0, 3)).reshape((x.shape[1],)) if wanted[1] else None
    return gradients([of_input, of_weight, whole.total((0, 3)).reshape((x.shape[1],)) if wanted[2] else None], got)
