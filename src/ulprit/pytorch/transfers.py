"""All that the checker knows of a device comes through its copies, so those are tested before an op is blamed."""

from __future__ import annotations

import numpy as np
import torch

from ulprit.core.comparison import same_bits
from ulprit.core.formats import Array
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.tensors import read, tensors_in, to_tensor
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

ROUND_TRIPS = 16  # for a fault that strikes now and then
MOST_BYTES = 2**28  # of all round trips together, beyond the first
TRANSFERS = frozenset({"_to_copy", "copy", "_copy_from", "_copy_from_and_resize"})


def unreliable_transfers(observation: Observation, result: object) -> Judgement | None:
    """In place of an accusation that faulty copies could have caused: a finding against the copies."""
    tensors = list(tensors_in([observation.arguments, result]))
    if observation.schema.base in TRANSFERS and len({tensor.device for tensor in tensors}) > 1:
        return None
    for tensor in {
        (each.device, each.dtype, each.numel()): each for each in tensors if each.device.type != "cpu"
    }.values():
        values = np.ascontiguousarray(read(tensor))
        if not all(
            _survives(values, tensor.device) for _ in range(min(ROUND_TRIPS, 1 + MOST_BYTES // max(values.nbytes, 1)))
        ):
            summary = (
                f"a copy of {values.size:,} {values.dtype} elements to the device and back does not keep their bits"
            )
            fault = Problem(Verdict.BUG, Kind.WRONG_RESULT, summary, culprit="aten._to_copy.default")
            doubt = Problem(
                Verdict.UNCHECKED, Kind.INCONCLUSIVE, "it looks wrong, but copies from its device are faulty"
            )
            return Judgement(Verdict.UNCHECKED, (fault, doubt))
    return None


def _survives(values: Array, device: torch.device) -> bool:
    # Reversed, because values that a faulty copy has already spoiled would survive the same fault again.
    sent = values.ravel()[::-1].copy()
    return same_bits(sent, read(to_tensor(sent).to(device), keep=False))
