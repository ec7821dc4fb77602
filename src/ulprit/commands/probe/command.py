"""From the command line of `ulprit probe` to its report."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

from ulprit.commands.probe import wording
from ulprit.commands.probe.measure import measure
from ulprit.containment.import_hook import import_plugins
from ulprit.errors import UsageError
from ulprit.frontends.installed import part_of, require_a_framework
from ulprit.report.answer import Answer
from ulprit.report.ledger import Ledger
from ulprit.session.device import Device, LackingError


def _opened(name: str | None, plugins: Sequence[str]) -> Device:
    """JAX's devices are "jax", "jax:gpu" or "jax:gpu:1"."""
    require_a_framework()
    is_jax = (name or "").partition(":")[0] == "jax" or find_spec("torch") is None
    if is_jax and find_spec("jax") is None:
        raise UsageError("JAX is not installed.")
    probed = part_of("jax" if is_jax else "torch", "probed")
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
