"""The repro for a backward op that reads a buffer which its forward op should have filled.

Such a forward op saves the buffer before it writes it. Checkpointing stops recomputing once everything has been
saved, so the backward op alone shows nothing: the script compares gradients with and without checkpointing.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from ulprit.diagnosis.repro import CLOSE, Check
from ulprit.diagnosis.trial import Trial
from ulprit.diagnosis.values import NORMAL
from ulprit.frontends.torch.experiments import source
from ulprit.frontends.torch.runtime.schema import Schema, describe_op


def under_checkpointing(backward: Schema, trial: Trial) -> tuple[Trial, Check, str] | None:
    """The forward op's trial, the check and the call. None if the unwritten memory is the program's own affair."""
    op = getattr(getattr(torch.ops.aten, backward.base.removesuffix("_backward"), None), "default", None)
    if not backward.base.endswith("_backward") or op is None:
        return None
    forward, given = describe_op(op), dict(trial.arguments)
    names = [name for name in forward.positional if name in given]
    if not forward.written or names != list(forward.positional[: len(names)]):
        return None
    trial = replace(trial, arguments=tuple((name, given[name]) for name in names), positional=len(names))
    trial = trial.changed(lambda each: each.is_float, fill=NORMAL)
    args = [
        f"torch.full_like({code}, np.nan)" if name in forward.written else code
        for name, code in zip(names, source.arguments(trial)[0], strict=True)
    ]
    x = source.variable(names[0])
    body = (
        f"function = lambda {x}: CALL",
        "gradients = []",
        "for forward in (lambda x: checkpoint(function, x, use_reentrant=False), function):",
        "    torch.manual_seed(0)",
        f"    gradients += torch.autograd.grad(forward({x}.requires_grad_()).sum(), {x})",
        "return [np.array(each.tolist()) for each in gradients]  # with checkpointing, and without",
    )
    call = source.call(f"torch.ops.{forward.name.removesuffix('.default')}", args, {})
    return trial, Check(body, CLOSE.format(0)), call
