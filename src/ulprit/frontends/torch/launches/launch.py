"""One launch of a kernel, alike for Triton's compiler and its interpreter."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol

import torch

REMEMBERED_KERNELS = 4096  # chosen: more than a program has

signature_of = lru_cache(REMEMBERED_KERNELS)(inspect.signature)


@dataclass(frozen=True)
class Order:
    """Of a grid's programs in the interpreter, which runs one after another. A device takes what order it likes."""

    is_backwards: bool = False
    midway: Callable[[], None] | None = None  # called between the two halves


class Start(Protocol):
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, order: Order | None = None) -> Any: ...


@dataclass
class Launch:
    """`function` is the kernel as it was written, and `compile` does what the first launch would do before it runs."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    start: Start
    is_interpreted: bool
    has_hooks: bool
    compile: Callable[[], object] = lambda: None

    @property
    def name(self) -> str:
        return f"triton.{self.function.__name__}"

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By the kernel's parameters, which leaves out options like `num_warps`."""
        parameters = signature_of(self.function).parameters
        given = {**dict(zip(parameters, self.args, strict=False)), **self.kwargs}
        for at, (name, each) in enumerate(parameters.items()):
            if each.kind is each.VAR_POSITIONAL:
                given[name] = self.args[at:]
        return {name: given.get(name, each.default) for name, each in parameters.items()}

    @cached_property
    def leaves(self) -> dict[str, Any]:
        """The arguments, with tuples taken apart."""
        return dict(pair for name, value in self.arguments.items() for pair in _leaves(name, value))

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, each in self.leaves.items() if (tensor := tensor_behind(each)) is not None}

    @cached_property
    def integers(self) -> set[int]:
        """Sizes, strides and blocks, among others."""
        values = [plain(each) for each in self.leaves.values()]
        for each in self.leaves.values():
            if not isinstance(each, torch.Tensor) and tensor_behind(each) is not None:
                values += [size for part in ("shape", "strides", "block_shape") for size in getattr(each, part, ())]
        return {each for each in values if type(each) is int}

    @property
    def reinterprets(self) -> bool:
        """Whether it takes a tensor in another dtype than its own."""
        return any(_dtypes(self.leaves[name]) != {each.dtype} for name, each in self.tensors.items())

    def fix_the_grid(self) -> None:
        """So that the program's function for it is called once, on its own arguments."""
        if callable(self.grid):
            self.grid = self.grid(dict(self.arguments))

    def run(self) -> Any:
        return self.start(self.args, self.kwargs, self.grid)

    def run_on(self, copies: dict[int, torch.Tensor], order: Order | None) -> None:
        """`copies` take the place of the tensors with these ids."""

        def replaced(value: Any) -> Any:
            if (tensor := tensor_behind(value)) is None or not (tensor.numel() or id(tensor) in copies):
                return value
            if tensor is value:
                return copies[id(tensor)]  # a KeyError is better than a launch on the program's own memory
            wrapper = copy.copy(value)
            vars(wrapper).update(dict.fromkeys({"base", "data"} & vars(value).keys(), replaced(value.base)))
            return wrapper

        kwargs = {name: map_leaves(replaced, each) for name, each in self.kwargs.items()}
        self.start(map_leaves(replaced, self.args), kwargs, self.grid, order)


def tensor_behind(value: Any) -> torch.Tensor | None:
    """Triton's descriptors, and what `triton.reinterpret` returns, keep theirs as `base`."""
    if isinstance(value, torch.Tensor):
        return value
    return tensor_behind(getattr(value, "base", None)) if is_tritons(value) else None


def _dtypes(value: Any) -> set[Any]:
    own = {value.dtype} if hasattr(value, "dtype") else set()
    return own if isinstance(value, torch.Tensor) else own | _dtypes(value.base)


def is_tritons(value: object) -> bool:
    return type(value).__module__.startswith("triton.")


def plain(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return change(value)
    items = [map_leaves(change, each) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _leaves(f"{name}[{position}]", item)
    else:
        yield name, value
