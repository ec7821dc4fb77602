"""Which launches are looked at. A look takes four extra launches and several copies to the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from ulprit.frontends.torch.launches.launch import Launch, plain
from ulprit.frontends.torch.launches.memory import storage_bytes
from ulprit.session.budget import Account
from ulprit.session.session import Sessions
from ulprit.settings import Depth

FIRST_LOOKS = 2  # chosen: of a signature. The first launch often has zeros where later ones have values
FREE_LOOKS = 16  # chosen: of one kernel, over all its signatures
FREE_SECONDS = 20.0  # chosen: of all such looks. After that only a kernel's very first is free
VARIANTS = 8  # chosen: sets of integers that are told apart. More are seeds, steps or positions
PERCENT = 5.0  # chosen: of the program's time for further new signatures, and as much for later looks at known ones
REMEMBERED_SIGNATURES = 20_000  # chosen: a few megabytes


@dataclass(eq=False)
class Signature:
    looks: int = 0
    has_passed: bool = False  # its latest look, against a reference


class Turns:
    def __init__(self) -> None:
        self._signatures: dict[Hashable, dict[Hashable, Signature]] = {}
        self._seconds = 0.0
        self._looks: Counter[Hashable] = Counter()
        self._for_new, self._for_known = Account(PERCENT), Account(PERCENT)

    def signature(self, launch: Launch, place: Hashable) -> Signature:
        layouts = tuple((each.dtype, each.shape, each.stride(), each.device) for each in launch.tensors.values())
        switches = tuple(each for each in launch.leaves.values() if each is None or type(each) in (bool, str))
        if len(self._signatures) > REMEMBERED_SIGNATURES:
            self._signatures.clear()
        variants = self._signatures.setdefault((launch.function, place, layouts, switches), {})
        integers = tuple(each for each in map(plain, launch.leaves.values()) if type(each) is int)
        return variants.setdefault(integers if integers in variants or len(variants) < VARIANTS else None, Signature())

    def grants(self, launch: Launch, signature: Signature, sessions: Sessions) -> bool:
        if sessions.budget is not None:
            return sessions.budget.grants(signature, partial(storage_bytes, launch.tensors))
        if sessions.depth is Depth.FULL or self._is_free(launch, signature):
            return True
        return not (self._for_known if signature.looks else self._for_new).is_spent()

    def _is_free(self, launch: Launch, signature: Signature) -> bool:
        looks = self._looks[launch.function]
        return not looks or (signature.looks < FIRST_LOOKS and looks < FREE_LOOKS and self._seconds < FREE_SECONDS)

    def charge(self, launch: Launch, signature: Signature, sessions: Sessions, seconds: float) -> None:
        if sessions.budget is not None:
            sessions.budget.charge_to(signature, seconds)
        elif self._is_free(launch, signature):
            self._seconds += seconds
        else:
            (self._for_known if signature.looks else self._for_new).charge(seconds)
        signature.looks += 1
        self._looks[launch.function] += 1
