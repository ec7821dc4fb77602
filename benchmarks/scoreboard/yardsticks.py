"""Today's usual method: replay each op on the CPU in float64, and compare with a fixed tolerance."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import describe_op

TOLERANCES = {"assert_close defaults": {}, "rtol = atol = 1e-2": {"rtol": 1e-2, "atol": 1e-2}}


def alarms(program, names=TOLERANCES):
    """For each tolerance, the ops that fail it. Random ops and ops without a float64 kernel pass."""
    found = {name: set() for name in names}

    def replay_and_compare(op, types, args, kwargs):
        schema = describe_op(op)
        if not schema.computes or (schema.is_random and "attention" not in schema.base):
            return op(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(_widened, (args, kwargs))
        result = op(*args, **kwargs)
        try:
            replayed = op(*wide_args, **wide_kwargs)
        except (RuntimeError, TypeError, ValueError):
            return result
        # Ops that return nothing have written into their arguments.
        pairs = (result, replayed) if schema.returns else (args, wide_args)
        for got, expected in zip(*map(tree_leaves, pairs), strict=False):
            for name in names:
                if not _is_close(got, expected, TOLERANCES[name]):
                    found[name].add(str(op))
        return result

    with hooks.Mode(replay_and_compare).pushed():
        program()
    return found


def _widened(value):
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True).to(_widened(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _is_close(got, expected, tolerance):
    if not (isinstance(got, torch.Tensor) and isinstance(expected, torch.Tensor)) or got.layout is not torch.strided:
        return True
    try:
        torch.testing.assert_close(got.cpu(), expected.to(got.dtype), equal_nan=True, **tolerance)
    except AssertionError:
        return False
    return True
