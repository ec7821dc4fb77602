"""How two environments differ, and what would make them alike."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

SIDES = "AB"
_PRODUCTS, _ONEDNN = "mm|mv|dot|linear|attention|rnn|matmul", "conv|gelu|rnn|batch_norm"
_MKL = rf"{_PRODUCTS}|conv|linalg|fft|^(a?(sin|cos|tan)h?|exp|log\d*|erf.*|sqrt)$"
# By a part of a setting's name: the ops that it can change. Any other setting may change any op.
REACH = {
    "MKL_CBWR|MKL_ENABLE|OPENBLAS|blas": _MKL,
    "ONEDNN|DNNL|mkldnn": f"{_ONEDNN}|{_PRODUCTS}",
    "cudnn": "conv|rnn|batch_norm|attention",
    "TF32|matmul": _PRODUCTS,
}
_DRAWS = "rand|normal|uniform|bernoulli"
_INSTRUCTION_SETS = ("DEFAULT", "AVX2", "AVX512")


class Topic(Enum):
    SETTING = auto()  # a variable, a switch or a part of the build, under its own identifier
    THREADS = auto()
    INSTRUCTION_SET = auto()  # of PyTorch's own kernels
    HARDWARE = auto()
    VERSION = auto()


@dataclass(frozen=True)
class ChangedSetting:
    """`variables` are for the environment of both runs."""

    topic: Topic
    name: str
    values: tuple[Any, Any]
    advice: str | None = None
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        a, b = ("unset" if each is None else each for each in self.values)
        return f"{self.name} is {a} in A and {b} in B"

    def reaches(self, op: str) -> bool:
        if self.topic is Topic.SETTING:
            return all(re.search(ops, op) for setting, ops in REACH.items() if re.search(setting, self.name))
        return self.topic is not Topic.THREADS or not re.match(_DRAWS, op)


def reaching(found: list[ChangedSetting], op: str) -> list[ChangedSetting]:
    """Products and convolutions run in libraries, and in PyTorch's own kernels only where those have none."""
    own = [each for each in found if each.reaches(op)]
    of_libraries = [each for each in own if each.topic is not Topic.INSTRUCTION_SET]
    return of_libraries or own if re.search("mm$|^convolution", op) else own


def _by_variables(topic: Topic, name: str, values: tuple[Any, Any], **variables: str) -> ChangedSetting:
    words = " ".join(f"{variable}={value}" for variable, value in variables.items())
    return ChangedSetting(topic, name, values, f"set {words} for both runs", variables)


def _unequal(tables: Sequence[dict[str, Any]]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    a, b = tables
    return ((name, (a.get(name), b.get(name))) for name in {**a, **b} if a.get(name) != b.get(name))


def differences(environments: Sequence[dict[str, Any]], devices: Sequence[str]) -> list[ChangedSetting]:
    """Those that can be mended come first."""
    found, variables = [], dict(_unequal([each.get("variables", {}) for each in environments]))
    for name, values in variables.items():
        if "THREADS" not in name:
            topic = Topic.INSTRUCTION_SET if name == "ATEN_CPU_CAPABILITY" else Topic.SETTING
            found.append(_by_variables(topic, name, values, **{name: values[1] if values[0] is None else values[0]}))
    threads = environments[0].get("threads"), environments[1].get("threads")
    if threads[0] != threads[1] and None not in threads and all(each.startswith("cpu") for each in devices):
        fewer = str(min(each for each in threads if each))
        advice = f"use the same number in both runs: torch.set_num_threads({fewer})"
        found.append(
            ChangedSetting(Topic.THREADS, "the number of threads", threads, advice, {"OMP_NUM_THREADS": fewer})
        )
    for name, values in _unequal([each.get("switches", {}) for each in environments]):
        is_narrow = values[0] in ("tf32", "bf16") or (values[0] is True and "allow" in name)
        found.append(ChangedSetting(Topic.SETTING, name, values, f"set it to {values[is_narrow]!r} in both runs"))
    used = [each.get("devices", {}).get(name, {}) for each, name in zip(environments, devices, strict=True)]
    is_set = any(each.topic is Topic.INSTRUCTION_SET for each in found)
    found += [each for each in _hardware(used) if not (is_set and each.topic is Topic.INSTRUCTION_SET)]
    for name, values in _unequal([each.get("libraries", {}) for each in environments]):
        if None not in values and name not in ("numpy", "scipy"):
            advice = "install the same build for both runs"
            found.append(ChangedSetting(Topic.VERSION, f"the version of {name}", values, advice))
    found += [
        ChangedSetting(Topic.SETTING, *each) for each in _unequal([{"blas": e.get("blas")} for e in environments])
    ]
    return sorted(found, key=lambda each: each.advice is None)


def _hardware(devices: list[dict[str, Any]]) -> Iterator[ChangedSetting]:
    unequal, are_processors = dict(_unequal(devices)), all("instruction_set" in each for each in devices)
    if are_processors and set(sets := unequal.get("instruction_set", (None, None))) <= set(_INSTRUCTION_SETS):
        older = min(unequal["instruction_set"], key=_INSTRUCTION_SETS.index).lower()
        yield _by_variables(Topic.INSTRUCTION_SET, "the instruction set", sets, ATEN_CPU_CAPABILITY=older)
    if are_processors and "name" in unequal:
        portable = {"MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
        yield _by_variables(Topic.HARDWARE, "the processor", unequal["name"], **portable)
    elif "name" in unequal:
        yield ChangedSetting(Topic.HARDWARE, "the device", unequal["name"])
    else:
        names = (name for name in ("driver_version", "cuda", "cudnn") if name in unequal)
        yield from (ChangedSetting(Topic.SETTING, name, unequal[name]) for name in names)
