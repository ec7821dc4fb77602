"""From the command line of `ulprit probe` to its report."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

from ulprit.commands.probe import wording
from ulprit.commands.probe.measure import measure
from ulprit.containment.import_hook import import_plugins
from ulprit.errors import UsageError
from ulprit.frontends.installed import FRAMEWORKS, part_of, require_a_framework
from ulprit.report.answer import Answer
from ulprit.report.ledger import Ledger
from ulprit.session.device import Device, LackingError


def _opened(name: str | None, plugins: Sequence[str]) -> Device:
    """A name may begin with its framework's, as "jax" and "jax:gpu:1" do. Any other is the first installed one's."""
    require_a_framework()
    installed, prefix = list(filter(find_spec, FRAMEWORKS)), (name or "").partition(":")[0]
    if prefix in FRAMEWORKS and prefix not in installed:
        raise UsageError(f"{FRAMEWORKS[prefix]} is not installed.")
    probed = part_of(prefix if prefix in installed else installed[0], "probed")
    import_plugins(plugins)
    device: Device = probed.Probed(name)
    return device


def probe(name: str | None, plugins: Sequence[str]) -> Ledger:
    device, ledger = _opened(name, plugins), Ledger()
    try:
        found, curves = measure(device)
    except LackingError as error:
        raise UsageError(f"{error}.") from None
    ledger.note_environment(device.environment())
    ledger.sections = wording.sections(found, curves)
    ledger.answer = Answer(wording.headline(found), probe=found.to_json())
    return ledger
