"""All that a program can notice of its own run, plain and checked."""

import gc
import random
import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import ulprit


def _described(value):
    if not isinstance(value, torch.Tensor):
        return {"values": repr(value)}
    if torch._is_functional_tensor(value):  # one that has escaped its transform
        value = torch._from_functional_tensor(value)
    with torch.inference_mode(value.is_inference()), torch.no_grad():
        return _of_a_tensor(value)


def _of_a_tensor(value):
    facts = {
        "dtypes": (type(value), value.dtype, value.device),
        "autograd": (value.requires_grad, value.grad_fn is None),
    }
    dense = value.detach() if value.layout is torch.strided else value.detach().to_dense()
    facts["strides"] = value.layout, dense.shape, dense.stride(), dense.is_conj()
    if not value.is_meta:
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        facts["bits"] = flat.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
    return facts


def _text(message):
    """Without addresses, and the tracebacks that some errors quote."""
    return re.sub(r"0x\w+|\d{6,}", "", str(message).strip().partition("\n")[0])


def outcome(program, context):
    """By aspect. Also returns what the context has yielded."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    results, error, always = [], None, torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gc.disable()  # other programs' leftovers would warn
        try:
            with context as entered:
                try:
                    results = tree_leaves(program())
                except Exception as raised:
                    error = type(raised), _text(raised)
        finally:
            gc.enable()
            torch.set_warn_always(always)
    aspects = {
        "exceptions": error,
        "warnings": [(each.category, _text(each.message), each.filename, each.lineno) for each in caught],
        "random state": (torch.get_rng_state().tolist(), np.random.random(), random.random()),
        "global state": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_num_threads()),
    }
    for each in map(_described, results):
        for aspect, value in each.items():
            aspects.setdefault(aspect, []).append(value)
    return aspects, entered


@dataclass
class Comparison:
    differences: dict  # by aspect: the plain run's and the checked run's
    report: ulprit.Report
    has_raised: bool
    repeats: bool = True  # without the check

    @property
    def alarms(self):
        return [each for each in self.report.findings if each.verdict == "bug" or each.kind == "check-failed"]


def _differences(first, second):
    return {name: (first.get(name), second.get(name)) for name in first | second if first.get(name) != second.get(name)}


def compared(program, **options):
    """What a program does only once, like importing, or not the same way twice, is no difference."""
    plain, _ = outcome(program, nullcontext())
    checked, report = outcome(program, ulprit.check(quiet=True, diagnose=0, **options))
    if not _differences(plain, checked):
        return Comparison({}, report, plain["exceptions"] is not None)
    plain, again = (outcome(program, nullcontext())[0] for _ in range(2))
    if _differences(plain, again):
        return Comparison({}, report, plain["exceptions"] is not None, repeats=False)
    return Comparison(_differences(plain, checked), report, plain["exceptions"] is not None)
