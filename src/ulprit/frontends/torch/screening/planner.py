"""Which calls go to the host, which are screened, and which are left out."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ulprit.containment import clock
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.signatures import signature_of
from ulprit.frontends.torch.screening.profiles import Profile

REMEMBERED_SIGNATURES = 20_000  # chosen: a few megabytes
# Chosen. A run's first calls all go to the host, so that a small program or test is judged in full.
WARM_UP_ELEMENTS = 2**26
LEAST_CHARGE = 2**14  # chosen: for a call, whatever its size
AUDIT_SHARE = 0.04  # chosen: of the time, for judging calls that raised no suspicion


class Planner:
    def __init__(self) -> None:
        self._profiles: dict[Hashable, Profile] = {}
        self._warm_up = WARM_UP_ELEMENTS

    def profile(self, op: Op, arguments: dict[str, Any]) -> Profile:
        signature = signature_of(op, arguments) or op
        if (profile := self._profiles.get(signature)) is None:
            if len(self._profiles) >= REMEMBERED_SIGNATURES:
                self._profiles = dict(list(self._profiles.items())[REMEMBERED_SIGNATURES // 2 :])
            profile = self._profiles[signature] = Profile(is_readable=signature is not op)
        return profile

    @property
    def is_warming_up(self) -> bool:
        return self._warm_up > 0

    def count_warm_up(self, elements: int) -> None:
        self._warm_up -= max(LEAST_CHARGE, elements)

    def schedule_audit(self, profile: Profile, seconds: float) -> None:
        """After a check on the host that took so long. Each signature gets an equal part of the time for audits."""
        profile.next_audit = clock.monotonic() + seconds * len(self._profiles) / AUDIT_SHARE
