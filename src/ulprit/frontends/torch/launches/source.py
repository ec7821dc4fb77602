"""What a kernel's source, and that of the functions it names, says about launching it again."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.registered import kernel_function
from ulprit.frontends.torch.launches.launch import REMEMBERED_KERNELS, plain
from ulprit.verdicts import Kind

PRINTS = frozenset({"print", "device_print", "static_print", "breakpoint", "set_trace"})
MAKES_POINTERS = re.compile(r"pointer_type|pi32_t|_experimental_descriptor_\w+|\w*reinterpret_tensor_descriptor")
NUMBER_TYPE = re.compile(r"element_ty|(u?int|b?float)\d\w*")
READS_THE_MACHINE = frozenset({"globaltimer", "smid", "memrealtime"})
FOREIGN = frozenset({"inline_asm_elementwise", "extern_elementwise", "extern_call"})
MEMORY_INSTRUCTION = re.compile(r"\b(atom|red|multimem|ld|st|cp)\.|\b(global|flat|buffer)_|%(clock|smid|globaltimer)")
TRITONS_OWN = ("triton.language", "triton.experimental.gluon.language")


@dataclass
class Traits:
    words: set[str] = field(default_factory=set)  # every function and attribute that is named
    has_foreign_effects: bool = False
    may_cast_to_pointers: bool = False
    waits: bool = False
    locks: set[str] = field(default_factory=set)  # parameters that it waits for, and itself releases
    only_stored: set[str] = field(default_factory=set)  # names whose memory it cannot read

    @property
    def has_atomics(self) -> bool:
        return any("atomic_" in each for each in self.words)

    @property
    def prints(self) -> bool:
        return bool(self.words & PRINTS)

    @property
    def makes_pointers(self) -> bool:
        return any(map(MAKES_POINTERS.fullmatch, self.words))


def traits_of(kernel: Callable[..., Any], arguments: Iterable[Any]) -> Traits:
    """Other kernels may come as arguments."""
    others = (kernel_function(each) for each in map(plain, arguments) if callable(each))
    return _traits(kernel, tuple(filter(None, others)))


@lru_cache(REMEMBERED_KERNELS)
def _traits(kernel: Callable[..., Any], others: tuple[Callable[..., Any], ...]) -> Traits:
    traits = Traits(only_stored=_only_stored(_tree(kernel), kernel))
    for function in _reached([kernel, *others]):
        tree = _tree(function)
        traits.words |= _words(tree, function)
        traits.has_foreign_effects |= any(_has_effects(each, function) for each in _calls(tree))
        traits.may_cast_to_pointers |= any(_may_give_a_pointer(each, function) for each in _calls(tree))
        for loop in (each for each in ast.walk(tree) if isinstance(each, ast.While)):
            if function is kernel and (lock := _lock_taken_by(loop, tree)) is not None:
                traits.locks.add(lock)
            else:
                traits.waits |= _polls(loop, function)
    traits.has_foreign_effects |= bool(traits.words & READS_THE_MACHINE)
    return traits


@lru_cache(REMEMBERED_KERNELS)
def _tree(function: Callable[..., Any]) -> ast.AST:
    """Its body. Decorators and annotations are evaluated on the host."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        reason = f"the source of {function.__name__} cannot be read, so another launch might not be safe"
        raise NoJudgement(reason, Kind.NOT_OBSERVABLE) from None
    return ast.Module(definition.body, []) if isinstance(definition, ast.FunctionDef) else definition


def _resolved(node: ast.AST, function: Any) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolved(node.value, function)
        return None if owner is None else plain(inspect.getattr_static(owner, node.attr, None))
    if not isinstance(node, ast.Name):
        return None
    if node.id in (free := function.__code__.co_freevars):
        return plain(function.__closure__[free.index(node.id)].cell_contents)
    return plain(function.__globals__.get(node.id))


def _named(tree: ast.AST, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The functions that are not Triton's own, and the methods of such classes."""
    for value in (_resolved(each, function) for each in ast.walk(tree)):
        for each in vars(value).values() if inspect.isclass(value) else [value]:
            inner = getattr(each, "__func__", each)
            found = inspect.unwrap(inner) if inspect.isfunction(inner) else kernel_function(inner)
            is_on_the_host = type(inner).__name__ == "ConstexprFunction"
            if found is not None and not is_on_the_host and not (found.__module__ or "").startswith(TRITONS_OWN):
                yield found


def _reached(functions: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
    reached = list(dict.fromkeys(functions))
    for function in reached:
        reached += [each for each in dict.fromkeys(_named(_tree(function), function)) if each not in reached]
    return reached


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    return (each for each in ast.walk(tree) if isinstance(each, ast.Call))


def _word(node: ast.AST, function: Callable[..., Any] | None = None) -> str:
    """An import may have given it another name."""
    if isinstance(node, ast.Name):
        value = None if function is None else _resolved(node, function)
        return str(value.__name__) if inspect.isfunction(value) or inspect.isclass(value) else node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def _words(tree: ast.AST, function: Callable[..., Any]) -> set[str]:
    attributes = {each.attr for each in ast.walk(tree) if isinstance(each, ast.Attribute)}
    return attributes | {_word(each.func, function) for each in _calls(tree)}


def _only_stored(tree: ast.AST, function: Callable[..., Any]) -> set[str]:
    """The names that occur only as `out` does in `tl.store(out + at, x.to(out.dtype.element_ty))`."""

    def terms(node: ast.AST) -> list[ast.AST]:
        return [*terms(node.left), *terms(node.right)] if isinstance(node, ast.BinOp) else [node]

    def is_a_store(called: Any) -> bool:
        return inspect.isfunction(called) and called.__name__ == "store" and called.__module__.startswith(TRITONS_OWN)

    stores = (each for each in _calls(tree) if each.args and is_a_store(_resolved(each.func, function)))
    stored = {term for each in stores for term in terms(each.args[0])}
    stored |= {each.value for each in ast.walk(tree) if isinstance(each, ast.Attribute) and each.attr == "element_ty"}
    stored |= {each.value for each in stored if isinstance(each, ast.Attribute)}
    names = [each for each in ast.walk(tree) if isinstance(each, ast.Name)]
    return {each.id for each in names} - {each.id for each in names if each not in stored}


def _has_effects(call: ast.Call, function: Callable[..., Any]) -> bool:
    """Assembly or a library's function that may do more than compute."""
    if _word(call.func, function) not in FOREIGN:
        return False
    is_pure = any(each.arg == "is_pure" and ast.unparse(each.value) == "True" for each in call.keywords)
    return not is_pure or MEMORY_INSTRUCTION.search(ast.unparse(call).replace("\\n", " ")) is not None


def _may_give_a_pointer(call: ast.Call, function: Callable[..., Any]) -> bool:
    """As `address.to(other.dtype)` does."""
    if _word(call.func, function) not in ("to", "cast"):
        return False
    arguments = [*call.args, *(each.value for each in call.keywords)]
    return not any(isinstance(each, ast.Attribute) and NUMBER_TYPE.fullmatch(each.attr) for each in arguments)


def _polls(loop: ast.While, function: Callable[..., Any]) -> bool:
    """Whether it may go on until someone else writes memory. One that steps through a range does not."""

    def reads(tree: ast.AST) -> bool:
        words = _words(tree, function).union(*(_words(_tree(each), each) for each in _reached(_named(tree, function))))
        return any(each == "load" or "atomic_" in each for each in words)

    tested = {each.id for each in ast.walk(loop.test) if isinstance(each, ast.Name)}
    steps = (each for each in loop.body if isinstance(each, ast.AugAssign) and not reads(each.value))
    is_counted = isinstance(loop.test, ast.Compare) and any(_word(each.target) in tested for each in steps)
    return reads(loop.test) or (reads(loop) and not is_counted)


def _lock_taken_by(loop: ast.While, kernel: ast.AST) -> str | None:
    """As in `while tl.atomic_cas(lock, 0, 1) == 1`, where the kernel has `tl.atomic_xchg(lock, 0)` too."""
    taken = re.fullmatch(r"(?:\w+\.)*atomic_cas\((\w+), 0, 1(?:, .*)?\) (?:== 1|!= 0)", ast.unparse(loop.test))
    releases = (each.args for each in _calls(kernel) if _word(each.func) == "atomic_xchg")
    return taken[1] if taken and [taken[1], "0"] in [list(map(ast.unparse, each[:2])) for each in releases] else None
