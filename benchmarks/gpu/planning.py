"""What the default depth would do with each op that a program dispatches, from shapes alone."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import item_of
from ulprit.frontends.torch.checker import host_limits
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import describe, numpy_dtype, tensors_in
from ulprit.frontends.torch.screening.host import FIRST_WORK
from ulprit.judging.bounds.blockwise import Blockwise
from ulprit.rules.call import Call, Output

aten = torch.ops.aten
JUDGED, NO_RULE = "judged", "no rule"


def _blank(value):
    """As a rule would get it, but without memory."""
    if isinstance(value, list | tuple):
        return [_blank(each) for each in value]
    if isinstance(value, torch.Tensor):
        return np.broadcast_to(np.zeros((), numpy_dtype(value.dtype)), tuple(value.shape))
    return numpy_dtype(value) if isinstance(value, torch.dtype) else value


def _call(schema, inputs, outputs):
    flat = [each for value in outputs for each in (value if isinstance(value, list) else [value])]
    named = tuple(Output(str(at), each if each is None else np.asarray(each)) for at, each in enumerate(flat))
    options = {name: value for name, value in inputs.items() if name not in schema.positional}
    return Call(schema.name, tuple(inputs[name] for name in schema.positional), named, options)


def plan(op, args, kwargs, result):
    """JUDGED, NO_RULE, or the kind of the refusal."""
    schema = describe_op(op)
    if schema.rule is None:
        return NO_RULE
    arguments = schema.bind(args, kwargs)
    inputs = {name: _blank(value) for name, value in arguments.items() if name not in schema.buffers}
    outputs = [_blank(value) for _, value in schema.outputs(arguments, result)]
    calls = [(inputs, outputs)]
    if schema.each_tensor:
        calls = [
            ({name: item_of(value, at) for name, value in inputs.items()}, [item_of(each, at) for each in outputs])
            for at in range(len(args[0]))
        ]
    try:
        for each in calls:
            Blockwise(_call(schema, *each), schema.rule, host_limits(FIRST_WORK, 0, is_frugal=True))
    except NoJudgement as refusal:
        return str(refusal.kind)
    return JUDGED


def _like(*values):
    return [None if each is None else torch.empty_like(each) for each in values]


# Results that fake tensors cannot give. A number that depends on data is taken to be zero.
RESULTS = {
    "_local_scalar_dense": lambda x: 0.0 if x.is_floating_point() else 0,
    "_amp_foreach_non_finite_check_and_unscale": lambda *_: None,
    "_amp_update_scale": lambda scale, *_: scale,
    "_fused_sgd": lambda *_: None,
    "_fused_adagrad": lambda *_: None,
    "_fused_rms_norm": lambda x, *_: (*_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)),
    "_lstm_mps": lambda x, states, *_: (
        x.new_empty(*x.shape[:2], states[0].shape[-1]),
        *_like(*states, x, x, x),
    ),
    "lstm_mps_backward": lambda *args: (*_like(args[5]), _like(*args[7]), _like(*args[8])),
    "_cudnn_rnn_backward": lambda x, weights, _, __, h, c, *___: (*_like(x, h, c), _like(*weights)),
}


class Planned(TorchDispatchMode):
    """Enter it inside a FakeTensorMode. `calls` has the plan for each op and set of shapes."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, describe_op(op)
        is_known = schema.base == "_local_scalar_dense" and args[0].constant is not None
        result = RESULTS[schema.base](*args) if schema.base in RESULTS and not is_known else op(*args, **kwargs)
        if schema.computes and schema.namespace == "aten":
            key = schema.base, tuple(map(describe, tensors_in([args, result])))
            if key not in self.calls:
                self.calls[key] = plan(op, args, kwargs, result)
        return result
