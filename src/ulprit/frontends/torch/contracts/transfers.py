"""All that the checker knows of a device comes through its copies, so those are tested before an op is blamed."""

from __future__ import annotations

import numpy as np
import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.frontends.torch.runtime.tensors import read, tensors_in, to_tensor
from ulprit.numerics.bits import bits_of, same_bits
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

COPY = torch.ops.aten._to_copy.default
ROUND_TRIPS = 16  # for a fault that strikes now and then
MOST_BYTES = 2**28  # of all round trips together, beyond the first
TRANSFERS = frozenset({"_to_copy", "copy", "_copy_from", "_copy_from_and_resize"})


def unreliable_transfers(observation: Observation, result: object) -> Judgement | None:
    """In place of an accusation that faulty copies could have caused: a finding against the copies."""
    tensors = list(tensors_in([observation.arguments, result]))
    if observation.schema.base in TRANSFERS and len({tensor.device for tensor in tensors}) > 1:
        return None
    distinct = {(each.device, each.dtype, each.numel()): each for each in tensors if each.device.type != "cpu"}
    for tensor in distinct.values():
        # Reversed, because values that a faulty copy has already spoiled would survive the same fault again.
        sent = read(tensor).ravel()[::-1].copy()
        for _ in range(min(ROUND_TRIPS, 1 + MOST_BYTES // max(sent.nbytes, 1))):
            received = read(to_tensor(sent).to(tensor.device))
            if not same_bits(sent, received):
                return _against_the_copies(sent, received)
    return None


def unreliable_clones(observation: Observation) -> Judgement | None:
    """A screened call reaches the host as the copies that its own device made."""
    for tensor in tensors_in(observation.arguments):
        sent = read(tensor).ravel()[::-1].copy()
        original = to_tensor(sent).to(tensor.device)
        for _ in range(min(ROUND_TRIPS, 1 + MOST_BYTES // max(sent.nbytes, 1))):
            if not same_bits(sent, read(original.clone())):
                return Judgement.unchecked(Kind.INCONCLUSIVE, "it looks wrong, but copies within its device are faulty")
    return None


def _against_the_copies(sent: Array, received: Array) -> Judgement:
    changed = (bits_of(sent) != bits_of(received)).astype(np.float64)
    measure = Measure("the result", received, sent, changed, np.zeros(sent.shape))
    summary = f"a copy of {sent.size:,} {sent.dtype} elements to the device and back does not keep their bits"
    evidence = "ulprit made this copy itself, to test how it reads the results of the line shown"
    fault = Problem(Verdict.BUG, Kind.WRONG_RESULT, summary, None, [evidence], culprit=str(COPY), measure=measure)
    doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, "it looks wrong, but copies from its device are faulty")
    return Judgement(Verdict.UNCHECKED, (fault, doubt))


def faulty_copy(measure: Measure, device: torch.device) -> Observation:
    """The round trip that failed, as a call that can be diagnosed: reading its result is the way back."""
    return Observation(COPY, [to_tensor(measure.expected)], {"device": device}, STANDARD)
