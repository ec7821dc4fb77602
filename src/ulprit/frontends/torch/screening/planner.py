"""Which calls go to the host, which are screened, and which go by between two screens."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from ulprit.containment import clock
from ulprit.containment.failures import is_out_of_memory
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS, describe_op
from ulprit.frontends.torch.runtime.signatures import signer_of
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.profiles import Profile
from ulprit.frontends.torch.screening.readings import BlindDeviceError, Reading, fetch_with_controls, places
from ulprit.session.budget import Account
from ulprit.session.cadence import REPLAY_PERIOD, Cadence

REMEMBERED_SIGNATURES = 8192  # chosen: a few megabytes
KEPT_ANSWERS = 2**26  # chosen: bytes of the device's memory
# Chosen. A run's first calls all go to the host, so that a small program or test is judged in full.
WARM_UP_ELEMENTS = 2**26
LEAST_CHARGE = 2**14  # chosen: for a call, whatever its size
AUDIT_SHARE = 0.01  # chosen: of the time, for judging calls that raised no suspicion, and as much for new sizes
NEW_SIZES_RESERVE = 50.0  # chosen: seconds of the program's, whose share is there at the start
EARLIEST_AUDIT = 30.0  # chosen: seconds after a signature's last
SMALL_REPLAYS, LARGE_REPLAYS = 40, 128  # chosen: calls of a signature, after which its known answer is replayed
SMALL = 2**18  # chosen: bytes of a result


class Route:
    """What is decided once for each op."""

    def __init__(self, op: Op) -> None:
        self.schema, self.signer = describe_op(op), signer_of(op)
        self.allocates = self.schema.base in ALLOCATIONS and self.schema.namespace == "aten"
        self.is_composite = False  # on some device, where the ops inside it have to be seen
        self.profiles: dict[Hashable, Profile] = {}  # by exact signature
        self.classes: dict[Hashable, Profile] = {}
        self.until_a_replay = REPLAY_PERIOD


class Planner:
    def __init__(self) -> None:
        self.routes: dict[Op, Route] = {}
        self.cadence, self._warm_up, self._signatures = Cadence(), WARM_UP_ELEMENTS, 0
        self.new_sizes = Account(100 * AUDIT_SHARE, NEW_SIZES_RESERVE)
        self._answers: OrderedDict[Profile, int] = OrderedDict()  # with their bytes, the latest in use last
        self._answer_bytes = 0
        self.blind_devices: set[Hashable] = set()  # whose calls all go to the host

    def route(self, op: Op) -> Route:
        return self.routes.get(op) or self.routes.setdefault(op, Route(op))

    def profile(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Profile:
        route = self.route(op)
        if (profile := route.profiles.get(signature := route.signer.exact(args, kwargs))) is None:
            self._make_room()
            size_class = route.signer.by_size_class(args, kwargs)
            profile = route.classes.get(size_class) or Profile(can_be_screened=signature is not None)
            route.profiles[signature] = route.classes[size_class] = profile
            profile.has_a_new_size = True
        return profile

    def _make_room(self) -> None:
        """A growing sequence forgets its own older half, so that the other ops keep theirs."""
        self._signatures += 1
        if self._signatures > REMEMBERED_SIGNATURES:
            route = max(self.routes.values(), key=lambda each: len(each.profiles))
            self._signatures -= len(route.profiles) // 2
            route.profiles = dict(list(route.profiles.items())[len(route.profiles) // 2 :])
            kept = set(route.profiles.values())
            route.classes = {key: each for key, each in route.classes.items() if each in kept}

    def read(self, readings: Sequence[Reading]) -> list[float]:
        """A device that fails at this is not trusted with screens again."""
        try:
            return fetch_with_controls(readings)
        except Exception as error:
            if not is_out_of_memory(error):
                self.blind_devices.update([error.device] if isinstance(error, BlindDeviceError) else places(readings))
                self.look_at_the_next_calls()
            raise

    def look_at_the_next_calls(self) -> None:
        """The effort has changed, or a device."""
        for profile in [each for route in list(self.routes.values()) for each in list(route.classes.values())]:
            profile.passes = 0

    @property
    def is_warming_up(self) -> bool:
        return self._warm_up > 0

    def count_warm_up(self, elements: int) -> None:
        self._warm_up -= max(LEAST_CHARGE, elements)

    def schedule_audit(self, profile: Profile, seconds: float) -> None:
        """After a check on the host that took so long. Each signature gets an equal part of the time for audits."""
        classes = sum(len(each.classes) for each in self.routes.values())
        profile.next_audit = clock.monotonic() + max(EARLIEST_AUDIT, seconds * classes / AUDIT_SHARE)

    def is_replay_due(self, op: Op, profile: Profile) -> bool:
        is_small = profile.answer is not None and profile.answer.is_small and profile.result_bytes <= SMALL
        period = SMALL_REPLAYS if is_small else LARGE_REPLAYS
        return self.routes[op].until_a_replay <= 0 or profile.unanswered >= period

    def note_replay(self, op: Op, profile: Profile) -> None:
        """Or a check on the host, which does as well."""
        self.routes[op].until_a_replay, profile.unanswered = REPLAY_PERIOD, 0
        profile.replays += 1
        if profile in self._answers:
            self._answers.move_to_end(profile)

    def forget_answers(self) -> bool:
        """Says whether there were any."""
        profiles = list(self._answers)
        for profile in profiles:
            self.keep(profile, None)
        return bool(profiles)

    def keep(self, profile: Profile, answer: KnownAnswer | None) -> None:
        self._answer_bytes -= self._answers.pop(profile, 0)
        profile.answer = answer
        if answer is not None:
            self._answers[profile] = size = max(answer.nbytes, KEPT_ANSWERS // REMEMBERED_SIGNATURES * 8)
            self._answer_bytes += size
        while self._answer_bytes > KEPT_ANSWERS:
            self.keep(next(iter(self._answers)), None)
