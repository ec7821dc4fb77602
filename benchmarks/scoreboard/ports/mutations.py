"""Seeded mutations of the library's own code, each in one call that one module makes."""

import random
from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

KINDS = ("a constant", "an op", "an axis", "a mask", "one weight")
OTHER_OPS = {
    "add": torch.sub,
    "mul": torch.add,
    "silu": lambda x, **_: F.gelu(x),
    "gelu": lambda x, **_: F.silu(x),
    "tanh": lambda x: F.hardtanh(x, -0.9, 0.9),
    "cos": torch.sin,
    "neg": torch.abs,
    "rsqrt": torch.reciprocal,
    "mean": torch.sum,
    "layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5: F.rms_norm(x, shape, weight, eps) + bias,
}


def _changes(kind, name, args, kwargs, draws):
    """The call in its place, or None."""
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if not (tensors and tensors[0].is_floating_point()) and name not in ("cat", "embedding"):
        return None
    if kind == "a constant" and name in ("mul", "add", "div", "layer_norm"):
        at = next((at for at, each in enumerate(args) if type(each) is float and each), None)
        value = kwargs.get("eps") if at is None else args[at]
        new = value and value * draws.choice([10, 0.1] if abs(value) < 1e-4 else [1.01, 0.99, 1.1, 2])
        if new and at is None:
            return lambda f: f(*args, **{**kwargs, "eps": new})
        return new and (lambda f: f(*args[:at], new, *args[at + 1 :], **kwargs))
    if kind == "an op" and name in OTHER_OPS and not _is_masking(name, args):
        return lambda f: OTHER_OPS[name](*args, **kwargs)
    if kind == "an axis" and name == "softmax":
        return lambda f: f(args[0], **{**kwargs, "dim": -2})
    if kind == "an axis" and name == "mean":
        return lambda f: f(args[0], -2, **kwargs)
    if kind == "an axis" and name == "transpose" and args[0].ndim == 4:
        return lambda f: args[0].reshape(f(*args).shape)
    if kind == "a mask" and name == "softmax" and args[0].ndim == 4:
        row = draws.randrange(4, min(args[0].shape[-2:]))
        hidden = torch.zeros(args[0].shape[-2:], dtype=torch.bool)
        hidden[row, row - draws.randrange(4)] = True
        return lambda f: f(args[0].masked_fill(hidden, -torch.inf), *args[1:], **kwargs)
    return None


def _is_masking(name, args):
    return name == "add" and isinstance(args[1], torch.Tensor) and args[1].ndim == 4 and args[1].shape[1] == 1


@dataclass(frozen=True)
class Mutation:
    kind: str
    module: str
    call: str  # or the weight's name
    turn: int
    seed: int


class _Mutating(TorchFunctionMode):
    """Without a mutation, it lists those that are possible."""

    def __init__(self, model, mutation=None):
        super().__init__()
        self.model, self.mutation, self.possible, self._running, self._turns = model, mutation, [], [], Counter()

    def run(self, **inputs):
        self._turns.clear()
        hooks = []
        for name, part in self.model.named_modules():
            hooks.append(part.register_forward_pre_hook(lambda *_, name=name: self._running.append(name)))
            hooks.append(part.register_forward_hook(lambda *_: self._running.__delitem__(-1)))
        try:
            with self:
                return self.model(**inputs)
        finally:
            for each in hooks:
                each.remove()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = (
            kwargs or {},
            getattr(func, "__name__", "").strip("_").removeprefix("r" * (func is torch.Tensor.__radd__)),
        )
        module, own = self._running[-1] if self._running else "", self.mutation
        self._turns[module, name] += 1
        turn = self._turns[module, name]
        if own is None:
            self.possible += [
                (kind, module, name, turn) for kind in KINDS if _changes(kind, name, args, kwargs, random)
            ]
        elif (own.module, own.call, own.turn) == (module, name, turn):
            return _changes(own.kind, name, args, kwargs, random.Random(own.seed))(func)
        return func(*args, **kwargs)


def drawn(model, inputs, kind, seed):
    draws = random.Random(seed)
    if kind == "one weight":
        module, _, name = draws.choice([name for name, _ in model.named_parameters()]).rpartition(".")
        return Mutation(kind, module, name, 0, seed)
    (listing := _Mutating(model)).run(**inputs)
    possible = [each for each in listing.possible if each[0] == kind]
    return Mutation(*draws.choice(possible), seed) if possible else None


def mutated(model, mutation):
    """It changes the model."""
    if mutation.kind != "one weight":
        return _Mutating(model, mutation).run
    owner, draws = model.get_submodule(mutation.module), random.Random(mutation.seed)
    weight = getattr(owner, mutation.call).detach().clone()
    weight.view(-1)[draws.randrange(weight.numel())] *= draws.choice([1.05, 0.5, 0, -1])
    setattr(owner, mutation.call, torch.nn.Parameter(weight))
    return model
