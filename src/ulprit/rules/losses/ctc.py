"""Connectionist temporal classification: the negative logarithm of the total probability of all alignments.

Kernels run a recursion over the T frames in log space. Each frame adds a log-probability and takes a logsumexp
of three values, whose weights sum to one, so errors add up as in a sum of 2T terms. A value that matters is at
most |loss| in size, plus twice what unnormalised frames add, and exp and log contribute their ULPs at size one.
That sum's error is absolute in the loss, and relative in each posterior probability of the gradient.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy.special import logsumexp

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, rounded, stack, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import exp, log
from ulprit.numerics.sums import accumulate, accumulation_error
from ulprit.rules.rule import Expected, rule
from ulprit.verdicts import Kind

Lengths: TypeAlias = "Sequence[int] | Array"


def _arrivals(emissions: Array, states: Array) -> Array:
    """The log-probability of reaching each state at each frame, before that frame's emission."""
    skips = np.flatnonzero(states[2:] != states[:-2]) + 2  # over a blank, between two different labels
    result = np.full(emissions.shape, -np.inf)
    result[:1, :2] = 0
    for frame in range(1, len(emissions)):
        before, now = result[frame - 1] + emissions[frame - 1], result[frame]
        now[0], now[1:] = before[0], np.logaddexp(before[1:], before[:-1])
        now[skips] = np.logaddexp(now[skips], before[skips - 2])
    return result


@dataclass(frozen=True)
class _Sample:
    log_probs: Array  # (frame, class), cut to the input's length
    states: Array  # the labels, with a blank before, between and after them

    @cached_property
    def emissions(self) -> Array:
        return self.log_probs[:, self.states]

    @cached_property
    def forward(self) -> Array:
        return np.asarray(_arrivals(self.emissions, self.states) + self.emissions)

    @cached_property
    def normalisers(self) -> Array:
        """Zero for true log-probabilities."""
        return np.asarray(logsumexp(self.log_probs, 1)) if self.log_probs.size else np.zeros(0)

    def _error(self, size: Array) -> Array:
        size = size + 2 * np.sum(np.maximum(self.normalisers, 0)) + exp.ulps + log.ulps
        return np.asarray(accumulation_error(2 * len(self.log_probs) + 2, size, lambda power: size**power))

    def loss(self) -> Ball:
        if not len(self.log_probs):
            return Ball(np.asarray(0.0 if len(self.states) == 1 else np.inf))
        value = np.asarray(-np.logaddexp.reduce(self.forward[-1, -2:]))
        # Whether a NaN or +∞ that no complete alignment passes through reaches the result is unspecified.
        is_stray = np.any(~(self.emissions < np.inf)) and not np.isnan(self.emissions).all(1).any()
        return rounded(value, self._error(np.abs(value)), []).unbounded(bool(is_stray))

    def gradient(self, loss: float, doubt: float = 0.0) -> Ball:
        """probability − posterior: PyTorch's convention, which is the derivative by the logits of a softmax."""
        backward = _arrivals(self.emissions[::-1, ::-1], self.states[::-1])[::-1, ::-1]
        logs = self.forward + backward + loss
        # Both recursions err, and so may the loss, if the kernel works it out again.
        posteriors = exp(rounded(logs, 3 * self._error(abs(loss) + np.abs(logs)) + doubt, []))
        classes = self.log_probs.shape[1]

        def by_class(values: Array) -> Array:
            sums = np.zeros((classes, len(values)))
            np.add.at(sums, self.states, values.T)
            return sums.T

        posterior = accumulate(by_class, posteriors, np.bincount(self.states, minlength=classes))
        is_undefined = not np.isfinite(loss) or bool(np.any(~(self.emissions < np.inf)))
        return (exp(Ball(self.log_probs, doubt)) - posterior).unbounded(is_undefined)


def _samples(log_probs: Array, targets: Array, inputs: Lengths, lengths: Lengths, blank: int) -> Iterator[_Sample]:
    """Targets are padded rows, or all in one vector."""
    ends = np.cumsum(lengths)
    for at, (frames, length) in enumerate(zip(inputs, lengths, strict=True)):
        labels = targets[at, :length] if targets.ndim == 2 else targets[ends[at] - length : ends[at]]
        if np.any((labels < 0) | (labels >= log_probs.shape[2]) | (labels == blank)):
            raise NoJudgement("a target is the blank or no valid class, which is unspecified", Kind.INCONCLUSIVE)
        states = np.full(2 * length + 1, blank)
        states[1::2] = labels
        yield _Sample(widen(log_probs[:frames, at]), states)


def _batched(gradients: Sequence[Ball], frames: int) -> Ball:
    """Frames beyond a sample's length get zero."""
    return stack([each.moved(lambda rows: np.pad(rows, ((0, frames - len(rows)), (0, 0)))) for each in gradients], 1)


@rule("_ctc_loss")
def ctc(
    log_probs: Array, targets: Array, inputs: Lengths, lengths: Lengths, blank: int, zero_infinity: bool
) -> list[Expected]:
    """`zero_infinity` is applied by the caller, and log_alpha is scratch."""
    return [stack([sample.loss() for sample in _samples(log_probs, targets, inputs, lengths, blank)]), None]


@rule("_ctc_loss_backward")
def ctc_backward(
    g: Ball,
    log_probs: Array,
    targets: Array,
    inputs: Lengths,
    lengths: Lengths,
    losses: Array,
    log_alpha: object,
    blank: int,
    zero_infinity: bool,
) -> Ball:
    samples = _samples(log_probs, targets, inputs, lengths, blank)
    slopes = _batched([each.gradient(float(loss)) for each, loss in zip(samples, losses, strict=True)], len(log_probs))
    counts = (np.arange(len(log_probs))[:, None] < np.asarray(inputs)) & ~(zero_infinity & (losses == np.inf))
    return where(counts[..., None], slopes * g.reshape((-1, 1)), 0.0)


@rule("_cudnn_ctc_loss", "miopen_ctc_loss")
def library_ctc(
    log_probs: Array, targets: Array, inputs: Lengths, lengths: Lengths, blank: int, repeats: bool, zero_infinity: bool
) -> list[Expected]:
    """These libraries return the loss with its gradient, and may take a softmax of the input first.

    So whatever the frames lack of being normalised is a further error. What they return for a target that cannot
    be aligned, and beyond a sample's length, is unspecified.
    """
    losses, gradients = [], []
    for sample in _samples(log_probs, targets, inputs, lengths, blank):
        loss, doubt = sample.loss(), float(np.sum(np.abs(sample.normalisers)))
        losses.append(loss.widened(doubt).unbounded(np.isinf(loss.value)))
        gradients.append(sample.gradient(float(loss.value), doubt))
    beyond = np.arange(len(log_probs))[:, None] >= np.asarray(inputs)
    return [stack(losses), _batched(gradients, len(log_probs)).unbounded(beyond[..., None])]
