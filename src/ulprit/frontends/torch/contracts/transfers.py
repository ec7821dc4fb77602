"""All that the checker knows of a device comes through its copies, so those are tested before an op is blamed."""

from __future__ import annotations

import numpy as np
import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.frontends.torch.runtime.tensors import read, tensors_in, to_tensor
from ulprit.judging.contract import faulty_transfer
from ulprit.numerics.bits import same_bits
from ulprit.numerics.comparison import Measure
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS
from ulprit.verdicts import Judgement, Kind

COPY = torch.ops.aten._to_copy.default
ROUND_TRIPS = 16  # chosen: for a fault that strikes now and then
MOST_BYTES = 2**28  # chosen: of all round trips together, beyond the first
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
                return faulty_transfer(str(COPY), sent, received)
    return None


def has_short_doubles(observation: Observation) -> bool:
    """Whether the call is in float64, on a device from which such values come back rounded to float32."""
    tensors, arguments = list(tensors_in(observation.arguments)), observation.arguments
    device = devices.device_of(tensors, arguments.get("device"))
    dtypes = {arguments.get("dtype"), *(each.dtype for each in tensors)}
    if device.type == "cpu" or dtypes.isdisjoint({torch.float64, torch.complex128}):
        return False
    sent = np.random.default_rng(0).standard_normal(ENOUGH_ELEMENTS)
    return same_bits(read(to_tensor(sent).to(device)), sent.astype(np.float32).astype(np.float64))


def unreliable_clones(observation: Observation) -> Judgement | None:
    """A screened call reaches the host as the copies that its own device made."""
    for tensor in tensors_in(observation.arguments):
        sent = read(tensor).ravel()[::-1].copy()
        original = to_tensor(sent).to(tensor.device)
        for _ in range(min(ROUND_TRIPS, 1 + MOST_BYTES // max(sent.nbytes, 1))):
            if not same_bits(sent, read(original.clone())):
                return Judgement.unchecked(Kind.INCONCLUSIVE, "it looks wrong, but copies within its device are faulty")
    return None


def faulty_copy(measure: Measure, device: torch.device) -> Observation:
    """The round trip that failed, as a call that can be diagnosed: reading its result is the way back."""
    return Observation(COPY, [to_tensor(measure.expected)], {"device": device}, STANDARD)
