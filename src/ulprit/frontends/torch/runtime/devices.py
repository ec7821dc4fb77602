"""What the checker asks of a device beyond running ops. Every answer is optional: plug-ins differ."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.torch.runtime import backends, captures, hooks
from ulprit.report.environment import processor
from ulprit.verdicts import Kind

HOST = torch.device("cpu")
_first_streams: dict[torch.device, Any] = {}


def _ask(device: torch.device, question: str, *args: Any) -> Any:
    """The answer of `torch.<device type>.<question>`, or None if the plug-in does not offer it."""
    function = None if device.type == "cpu" else getattr(getattr(torch, device.type, None), question, None)
    if function is None:
        return None
    try:
        return function(*args)
    except TypeError:  # some take no device
        return function()


def device_of(tensors: Iterable[torch.Tensor], requested: object = None) -> torch.device:
    """The device that does the work: an accelerator if one takes part. For a result on `meta` there is none to do."""
    requested = requested if isinstance(requested, torch.device) else None  # a custom op may mean anything by the word
    if requested is not None and requested.type == "meta":
        return requested
    taking_part = [*(tensor.device for tensor in tensors), *([requested] if requested else [])]
    return next((device for device in taking_part if device.type != "cpu"), HOST)


def wait_for(tensors: Iterable[torch.Tensor]) -> None:
    """Let an asynchronous copy finish. Reading host memory, unlike reading the device's, does not wait."""
    wait_on({tensor.device for tensor in tensors})


def wait_on(devices: Iterable[torch.device]) -> None:
    for device in devices:
        stream = _ask(device, "current_stream", device)
        # Only this stream, where there are streams: a collective on another may be waiting for this process.
        if stream is not None:
            stream.synchronize()
        else:
            _ask(device, "synchronize", device)


def wait_for_a_download(arguments: dict[str, Any], result: Any) -> None:
    """An upload needs no wait, since its stream keeps the order."""
    if arguments.get("non_blocking") and getattr(result, "is_cpu", False):
        wait_for(each for each in arguments.values() if isinstance(each, torch.Tensor))


def wait_for_default_streams(devices: Iterable[torch.device]) -> None:
    """Before reading, from a side stream, what was computed there."""
    for device in filter(is_on_side_stream, devices):
        _main_stream(device).synchronize()


def current_stream(device: torch.device) -> Any:
    return _ask(device, "current_stream", device)


def is_capturing(device: torch.device) -> bool:
    """Whether ops are being recorded into a device graph, where any read from the host is an error."""
    return (captures.is_under_way() and device.type != "cpu") or bool(_ask(device, "is_current_stream_capturing"))


def refuse_a_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise NoJudgement("a device graph is being captured, and no capture or replay can be read", Kind.NOT_OBSERVABLE)


def is_on_side_stream(device: torch.device) -> bool:
    return (main := _main_stream(device)) is not None and bool(_ask(device, "current_stream", device) != main)


def _main_stream(device: torch.device) -> Any:
    """XPU has no default stream, so there it is the first that was seen."""
    if (main := _ask(device, "default_stream", device) or _first_streams.get(device)) is None:
        main = _first_streams[device] = _ask(device, "current_stream", device)
    return main


def describe_device(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return {"name": processor(), "instruction_set": torch.backends.cpu.get_cpu_capability()}
    facts = {"name": _ask(device, "get_device_name", device)}
    properties = _ask(device, "get_device_properties", device)
    for name in ("major", "minor", "gcnArchName", "total_memory", "multi_processor_count", "driver_version"):
        facts[name] = getattr(properties, name, None)
    if device.type == "cuda":
        facts.update(cuda=torch.version.cuda, hip=torch.version.hip, cudnn=torch.backends.cudnn.version())
    for driver in {"cuda": ("nvidia", "amdgpu"), "hpu": ("habanalabs",)}.get(device.type, ()):
        version = Path("/sys/module", driver, "version")
        if version.exists():
            facts["driver_version"] = version.read_text().strip()
    return {name: value if isinstance(value, int) else str(value) for name, value in facts.items() if value is not None}


def activation(name: str) -> list[str]:
    """The code that makes a device work, where importing a plug-in is not enough."""
    return backends.ACTIVATIONS.get(name.partition(":")[0], [])


@cache
def activate(name: str) -> None:
    exec("\n".join(activation(name)), {})


def is_made_of_modes(device: torch.device) -> bool:
    """torchax has no kernels in the dispatcher, and its tensors have no memory there."""
    return device.type == "jax"


def unobserved_on(device: torch.device) -> AbstractContextManager[Any]:
    """Like `hooks.unobserved`, as far as the device still works then."""
    return nullcontext() if is_made_of_modes(device) else hooks.unobserved()


def named(name: str | None) -> torch.device:
    """A device that works. By default the accelerator, or else the CPU."""
    if name is None:
        name = str(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else "cpu"
    try:
        activate(name)
        probe = torch.zeros(1, device="cpu").to(name)
        probe.cpu()
    except Exception as error:
        cause = (
            str(error).partition("\n")[0][:100] if "Expected one of" not in str(error) else "PyTorch does not know it"
        )
        raise UsageError(
            f"cannot use the device {name}: {cause}. If it needs a plug-in, add --import MODULE."
        ) from None
    return probe.device


def memory_beyond_the_peak(device: torch.device) -> int | None:
    """What would be left if the process again took as much as it ever has."""
    cached, peak = (_ask(device, each, device) for each in ("memory_reserved", "max_memory_allocated"))
    return None if cached is None or peak is None or (free := free_memory(device)) is None else free + cached - peak


def free_memory(device: torch.device) -> int | None:
    answer = _ask(device, "mem_get_info", device)
    return None if answer is None else int(answer[0])
